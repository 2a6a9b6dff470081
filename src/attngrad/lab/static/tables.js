// Tables as heat maps. Each is one stop for Tab, and the arrow keys move inside it.

import { all, html, resize, setText } from "./dom.js";

const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const shades = new WeakMap();

export const grids = all("[data-table]");

/** A table may be on the page more than once. */
export const cellsAt = (name, row, column) =>
  grids.flatMap((grid) => (grid.dataset.table === name && grid.children[row]?.children[column]) || []);

export function drawTable(grid, table) {
  if (!table) return;
  if (grid.dataset.built !== table.shape) build(grid, table);
  const showsText = grid.classList.contains("numbers");
  table.rows.forEach((cells, row) =>
    cells.forEach(({ text, shade }, column) => {
      const cell = grid.children[row].children[column];
      if (showsText) setText(cell, text);
      else if (!cell.firstChild && cell.ariaLabel !== text) cell.ariaLabel = text;
      if (shades.get(cell) === shade) return;
      shades.set(cell, shade);
      cell.classList.toggle("hatched", shade === null);
      cell.style.backgroundColor = colour(shade);
    }),
  );
}

const palette = getComputedStyle(document.documentElement);
const [NEGATIVE, ZERO, POSITIVE] = ["--negative", "--zero", "--positive"].map((name) => palette.getPropertyValue(name));

// The power lets small values still show their sign.
const colour = (shade) =>
  `color-mix(in oklab, ${shade < 0 ? NEGATIVE : POSITIVE} ${Math.round(100 * Math.abs(shade) ** 0.7)}%, ${ZERO})`;

function build(grid, { rows, block, shape }) {
  const name = grid.dataset.table;
  const buildCell = (row, column) => {
    const cell = html("div", { class: "cell", role: "gridcell" });
    Object.assign(cell.dataset, { name, row, column });
    if (grid.classList.contains("editable")) {
      const labels = { "aria-label": `${name}, row ${row + 1}, column ${column + 1}`, "aria-describedby": `fault-${name}` };
      cell.append(html("input", { ...labels, autocomplete: "off", autocapitalize: "off", spellcheck: "false" }));
    }
    focusable(cell).tabIndex = -1;
    return cell;
  };
  resize(grid, rows.length, () => html("div", { role: "row" }));
  [...grid.children].forEach((line, row) => {
    resize(line, rows[row].length, (column) => buildCell(row, column));
    line.classList.toggle("next-block", row > 0 && row % block === 0);
  });
  if (!grid.querySelector('[tabindex="0"]')) focusable(grid.firstChild.firstChild).tabIndex = 0;
  grid.style.setProperty("--columns", rows[0].length);
  grid.dataset.built = shape;
  Object.assign(grid, { role: "grid", ariaLabel: name, onkeydown: move });
}

const focusable = (cell) => cell.querySelector("input") ?? cell;

function move(event) {
  const { key, target, currentTarget: grid } = event;
  if (!(key in MOVES) || event.shiftKey || event.altKey || event.metaKey || movesCaret(target, key)) return;
  event.preventDefault();
  const { row, column } = target.closest(".cell").dataset;
  const cell = grid.children[Number(row) + MOVES[key][0]]?.children[Number(column) + MOVES[key][1]];
  if (!cell) return;
  for (const stop of all('[tabindex="0"]', grid)) stop.tabIndex = -1;
  const next = focusable(cell);
  next.tabIndex = 0;
  next.focus();
  next.select?.();
}

// Inside a cell's text, left and right move the caret; at its ends, or with all of it selected, they change cell.
function movesCaret({ selectionStart: start, selectionEnd: end, value }, key) {
  if (value === undefined) return false;
  return (key === "ArrowLeft" && start > 0) || (key === "ArrowRight" && end < value.length);
}
