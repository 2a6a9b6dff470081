import { byId, html } from "../dom.js";
import { Lab } from "../lab.js";

new Lab(({ tables, sliders }, lab) => {
  const faders = byId("faders");
  if (faders.children.length !== sliders.length) {
    faders.replaceChildren(...sliders.map((_, column) => fader(lab, column)));
    byId("bars").replaceChildren(...sliders.map(() => html("i")));
  }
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
