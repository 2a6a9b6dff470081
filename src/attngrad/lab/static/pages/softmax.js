import { byId, html, resize } from "../dom.js";
import { Lab } from "../lab.js";

new Lab(({ tables, sliders }, lab) => {
  const faders = byId("faders");
  resize(faders, sliders.length, (column) => fader(lab, column));
  resize(byId("bars"), sliders.length, () => html("i"));
  sliders.forEach((score, column) => {
    // An answer that arrives in the middle of a drag must not pull the slider back.
    if (faders.children[column] !== document.activeElement) faders.children[column].value = score;
    byId("bars").children[column].style.setProperty("--height", tables.p.rows[0][column].shade);
  });
  byId("bench").style.setProperty("--scores", sliders.length);
});

function fader(lab, column) {
  const input = html("input", { type: "range", min: -10, max: 10, step: 0.1, "aria-label": `Score ${column + 1}` });
  input.oninput = () => lab.setCell("z", 0, column, input.value);
  return input;
}
