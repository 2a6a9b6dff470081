import { byId } from "../dom.js";
import { Flow } from "../flow.js";
import { Lab } from "../lab.js";
import { cellsAt } from "../tables.js";

const flow = new Flow(byId("flow"), [
  ["Q", "S", "over", "forward"],
  ["K", "S", "along", "forward"],
  ["S", "A", "along", "forward"],
  ["A", "O", "over", "forward"],
  ["V", "O", "along", "forward"],
  ["dO", "dV", "along", "backward"],
  ["dO", "dA", "under", "backward"],
  ["dA", "dS", "along", "backward"],
  ["dS", "dQ", "under", "backward"],
  ["dS", "dK", "along", "backward"],
  ["A", "dV", "across", "saved"],
  ["V", "dA", "across", "saved"],
  ["A", "dS", "across", "saved"],
  ["K", "dQ", "across", "saved"],
  ["Q", "dK", "across", "saved"],
]);

new Lab(({ tiles: { position, count, states } }, lab) => {
  states.forEach((cells, row) =>
    cells.forEach((state, column) => {
      const [cell] = cellsAt("A (rebuilt)", row, column);
      cell.dataset.tile = state;
      if (state !== "live") cell.textContent = { waiting: "", forgotten: "✓", skipped: "skip" }[state];
    }),
  );
  byId("bench").classList.toggle("large", states.flat().length > 25);
  flow.fit();
  byId("previous-tile").onclick = () => lab.set("position", position > 1 ? position - 1 : count);
  byId("next-tile").onclick = () => lab.set("position", position < count ? position + 1 : 1);
});
