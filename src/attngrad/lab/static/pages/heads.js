import { all, byId, html } from "../dom.js";
import { Flow } from "../flow.js";
import { Lab } from "../lab.js";

const headNodes = all("[data-node][data-head]").map((node) => node.dataset.node);
const flow = new Flow(
  byId("flow"),
  [
    ["dout", "dconcat"],
    ...headNodes.map((head) => ["dconcat", head]),
    ...["Q", "K", "V"].flatMap((name) => [
      ...headNodes.map((head) => [head, `d${name}`]),
      [`d${name}`, `dX via ${name}`],
      [`dX via ${name}`, "dX"],
    ]),
  ].map((ends) => [...ends, "along", "backward"]),
);

new Lab(({ tables, heads, report }) => {
  for (const node of all("[data-head]")) node.hidden = Number(node.dataset.head) > heads;
  for (const radio of all("[name=silenced]")) radio.parentElement.hidden = Number(radio.value) > heads;
  document.body.style.setProperty("--width", tables.dX.rows[0].length);
  flow.fit();

  byId("verdict").dataset.ok = report.ok;
  for (const node of all("[data-finding]")) node.dataset.ok = !report.wrong.includes(node.dataset.finding);
  byId("unseen").hidden = !(report.planted && report.ok);
  byId("diagnoses").replaceChildren(
    ...report.diagnoses.map(({ title, explanation, formula }) =>
      html(
        "div",
        {},
        html("h3", {}, `Diagnosis: ${title}`),
        html("p", {}, explanation),
        html("p", { class: "rule" }, `Right: ${formula}`),
      ),
    ),
  );
});
