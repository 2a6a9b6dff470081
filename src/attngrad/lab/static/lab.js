// What every page does: keep its fields, have the server compute them, and show the answer or the faults.

import { all, byId, setText } from "./dom.js";
import { startQuestions } from "./questions.js";
import { cellsAt, drawTable, grids } from "./tables.js";
import { startWorking } from "./working.js";

// Longer than the server accepts, so a huge paste is still refused beside its field, but is never sent whole.
const MAX_SENT_CHARACTERS = 100;

export class Lab {
  lesson = JSON.parse(byId("lesson").textContent);
  fields = {};
  view = null;
  #main = document.querySelector("main");
  #waiting = false;
  #changed = false;

  /** `draw(view, lab)` draws what is particular to the page. */
  constructor(draw) {
    this.draw = draw;
    this.refreshWorking = startWorking(() => this.view.tables);
    this.#main.addEventListener("input", ({ target }) => this.#read(target));
    for (const button of all("[data-preset]")) button.onclick = () => this.load(button.dataset.preset);
    startQuestions(this.lesson.questions, ({ preset, fields }) => this.load(preset, fields));
    this.load(this.lesson.presets[0].name);
  }

  load(presetName, changes = {}) {
    const preset = this.lesson.presets.find(({ name }) => name === presetName);
    this.fields = structuredClone({ ...this.lesson.fields, ...preset.fields, ...changes });
    this.#update();
  }

  set(field, value) {
    this.fields[field] = value;
    this.#update();
  }

  setCell(field, row, column, text) {
    const rows = this.fields[field];
    while (rows.length <= row) rows.push([]);
    while (rows[row].length <= column) rows[row].push(0);
    rows[row][column] = text;
    this.#update();
  }

  #read(input) {
    const value = input.type === "checkbox" ? input.checked : input.value.slice(0, MAX_SENT_CHARACTERS);
    const cell = input.closest(".cell");
    if (cell) this.setCell(cell.dataset.name, Number(cell.dataset.row), Number(cell.dataset.column), value);
    else if (input.name) this.set(input.name, value);
  }

  // One request at a time: edits made meanwhile go out together, and an old answer never replaces a newer one.
  async #update() {
    this.#showFields();
    this.#changed = true;
    if (this.#waiting) return;
    this.#waiting = true;
    this.#main.ariaBusy = "true";
    try {
      while (this.#changed) {
        this.#changed = false;
        this.#show(await this.#compute());
      }
    } finally {
      this.#waiting = false;
      this.#main.ariaBusy = "false";
    }
  }

  async #compute() {
    try {
      const response = await fetch(`api/${document.body.dataset.page}`, {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(this.fields),
      });
      if (response.ok || response.status === 422) return await response.json();
      return { faults: [], trouble: `The lab could not compute this (error ${response.status}). See its terminal.` };
    } catch {
      return { faults: [], trouble: "The lab is not answering. Start it again with: attngrad lab" };
    }
  }

  #show(answer) {
    this.#main.classList.toggle("stale", "faults" in answer);
    setText(byId("trouble"), answer.trouble ?? "");
    if (!answer.faults) {
      this.view = answer;
      for (const grid of grids) drawTable(grid, answer.tables[grid.dataset.table]);
      for (const node of all("[data-shape]")) setText(node, answer.tables[node.dataset.shape]?.shape ?? "");
      for (const node of all("[data-figure]")) setText(node, answer.figures[node.dataset.figure]);
      this.#showFields();
      this.draw(answer, this);
      this.refreshWorking();
    }
    showFaults(answer.faults ?? []);
    // Bad text that was left in a table when it shrank is not on screen to be corrected when the table grows back.
    for (const { field, cell } of answer.faults ?? []) {
      if (cell && !cellsAt(field, ...cell).length) this.setCell(field, ...cell, 0);
    }
  }

  #showFields() {
    for (const input of all("[name]", this.#main)) {
      const value = this.fields[input.name];
      if (input.type === "checkbox") input.checked = value;
      else if (input.type === "radio") input.checked = input.value === String(value);
      else showTyped(input, value);
    }
    for (const input of all(".cell input")) {
      const { name, row, column } = input.parentElement.dataset;
      showTyped(input, this.fields[name][row]?.[column] ?? 0);
    }
    for (const button of all("[data-preset]")) {
      const { fields } = this.lesson.presets.find(({ name }) => name === button.dataset.preset);
      button.ariaPressed = Object.keys(fields).every((name) => String(fields[name]) === String(this.fields[name]));
    }
  }
}

// Writing the same text again would move the caret of someone who is typing.
function showTyped(input, value) {
  if (input.value !== String(value)) input.value = value;
}

function showFaults(faults) {
  for (const input of all("[aria-invalid]")) input.ariaInvalid = null;
  for (const { field, cell } of faults) {
    const inputs = cell ? cellsAt(field, ...cell).flatMap((node) => all("input", node)) : all(`[name="${field}"]`);
    for (const input of inputs) input.ariaInvalid = "true";
  }
  for (const place of all("[data-fault]")) {
    const fault = faults.find(({ field }) => field === place.dataset.fault);
    const where = fault?.cell ? `Row ${fault.cell[0] + 1}, column ${fault.cell[1] + 1}: ` : "";
    setText(place, fault ? where + fault.message : "");
  }
}
