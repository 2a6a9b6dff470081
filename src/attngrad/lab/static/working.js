// Pointing at a cell, by mouse, touch or keyboard, lights up the cells that it came from and writes out its sum.

import { all, byId, html } from "./dom.js";
import { cellsAt } from "./tables.js";

const REFERENCE = /(\{[^}]*\})/; // {name|row|column}

/** Returns a function that shows the working again, for when the numbers have changed. */
export function startWorking(currentTables) {
  const panel = byId("working");
  let pointed = null;

  function point(cell) {
    pointed = cell?.isConnected ? cell : null;
    for (const lit of all(".pointed, .source, .quoted")) lit.classList.remove("pointed", "source", "quoted");
    panel.replaceChildren();
    if (!pointed) return;

    const tables = currentTables();
    const { name, row, column } = pointed.dataset;
    const { working, remark } = tables[name].rows[row][column];
    const quote = (kind, name, row, column) => {
      for (const cell of cellsAt(name, row, column)) {
        cell.classList.add(kind);
        if (kind === "source") cell.closest(".cells").classList.add("quoted");
      }
      const { rows } = tables[name];
      const place = rows.length === 1 ? [column] : rows[0].length === 1 ? [row] : [row, column];
      const label = `${name} [${place.map((index) => Number(index) + 1).join(", ")}]`;
      const number = html("b", {}, rows[row][column].precise);
      return html("span", { class: `quote of-${kind}` }, number, html("small", {}, label));
    };
    const parts = (working ?? "")
      .split(REFERENCE)
      .map((part, index) => (index % 2 ? quote("source", ...part.slice(1, -1).split("|")) : part));
    const result = quote("pointed", name, row, column);
    if (!working && !remark) return;
    panel.append(result, ...(working ? [" = ", ...parts] : [html("em", {}, remark)]));
    keepClear(panel, pointed);
  }

  const cellOf = (node) => node?.closest?.(".cell") ?? null;
  document.addEventListener("pointermove", ({ target }) => {
    const cell = cellOf(target) ?? cellOf(document.activeElement);
    // The gaps between cells keep the last one, so that the panel does not flicker on the way across a table.
    if (cell !== pointed && (cellOf(target) || !target.closest?.(".cells"))) point(cell);
  });
  document.addEventListener("focusin", ({ target }) => point(cellOf(target)));
  document.addEventListener("focusout", () => point(null));
  document.addEventListener("keydown", ({ key }) => key === "Escape" && point(null));
  return () => point(pointed);
}

// The panel lies at the foot of the window, unless it would cover the table that is being read.
function keepClear(panel, cell) {
  panel.classList.remove("on-top");
  const { top, bottom } = cell.closest(".cells").getBoundingClientRect();
  const { top: panelTop, height } = panel.getBoundingClientRect();
  panel.classList.toggle("on-top", bottom > panelTop && top > height);
}
