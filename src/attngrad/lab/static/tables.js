// Tables as heat maps. Each is one stop for Tab, and the arrow keys move inside it.

import { all, html } from "./dom.js";

const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export const cellsAt = (name, row, column, root = document) =>
  all(`.cell[data-name="${name}"][data-row="${row}"][data-column="${column}"]`, root);

export function drawTable(grid, table) {
  if (!table) return;
  if (grid.dataset.built !== table.shape) build(grid, table);
  const showsText = grid.classList.contains("numbers");
  table.rows.forEach((cells, row) =>
    cells.forEach(({ text, shade }, column) => {
      const cell = grid.children[row].children[column];
      if (showsText) cell.textContent = text;
      else if (!cell.firstChild) cell.ariaLabel = text;
      cell.dataset.sign = shade === null ? "hidden" : shade < 0 ? "negative" : "positive";
      cell.style.setProperty("--shade", Math.abs(shade) ** 0.7); // so that small values still show their sign
    }),
  );
}

function build(grid, { rows, block, shape }) {
  const name = grid.dataset.table;
  const buildCell = (row, column) => {
    const cell = html("div", { class: "cell", role: "gridcell" });
    Object.assign(cell.dataset, { name, row, column });
    if (grid.classList.contains("editable")) {
      const labels = { "aria-label": `${name}, row ${row + 1}, column ${column + 1}`, "aria-describedby": `fault-${name}` };
      cell.append(html("input", { ...labels, autocomplete: "off", autocapitalize: "off", spellcheck: "false" }));
    }
    focusable(cell).tabIndex = row || column ? -1 : 0;
    return cell;
  };
  const buildRow = (cells, row) =>
    html(
      "div",
      { role: "row", class: row && row % block === 0 ? "next-block" : "" },
      ...cells.map((_, column) => buildCell(row, column)),
    );
  grid.replaceChildren(...rows.map(buildRow));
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
