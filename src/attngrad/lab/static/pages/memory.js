import { all, byId, html, svg } from "../dom.js";
import { Lab } from "../lab.js";

const MARGIN = { left: 62, right: 28, top: 12, bottom: 42 };
const chart = byId("chart");
const sliders = all("[data-slides]").map((input) => [input, input.dataset.slides, JSON.parse(input.dataset.stops)]);

const lab = new Lab((view) => {
  byId("fit").dataset.verdict = view.figures.verdict;
  byId("layer").replaceChildren(...view.layer.map(ledgerRow));
  for (const [input, field, stops] of sliders) {
    const value = Number(String(lab.fields[field]).replaceAll(",", ""));
    input.value = stops.findIndex((stop) => stop >= value);
    input.ariaValueText = value;
  }
  drawChart(view);
});

for (const [input, field, stops] of sliders) input.oninput = () => lab.set(field, stops[input.value]);
new ResizeObserver(() => lab.view && drawChart(lab.view)).observe(chart);

function ledgerRow({ texts, share, band }) {
  const bar = html("i", { "data-band": band });
  bar.style.width = `${100 * share}%`;
  return html("tr", {}, ...texts.map((text) => html("td", {}, text)), html("td", {}, bar));
}

// The server gives every place as a fraction of its axis.
function drawChart({ chart: { lengths, bands, other, x_ticks, y_ticks, capacity, now }, figures }) {
  const width = Math.max(1, chart.clientWidth - MARGIN.left - MARGIN.right);
  const height = chart.clientHeight - MARGIN.top - MARGIN.bottom;
  const x = (fraction) => MARGIN.left + fraction * width;
  const y = (fraction) => MARGIN.top + (1 - fraction) * height;
  const curve = (fractions) => fractions.map((fraction, index) => [x(index / (lengths.length - 1)), y(fraction)]).join(" ");
  const level = (kind, at) => svg("line", { class: kind, x1: x(0), x2: x(1), y1: y(at), y2: y(at) });
  const label = (kind, left, top, text) => svg("text", { class: kind, x: left, y: top }, text);

  const box = { x: x(0), y: y(1), width, height };
  const plot = svg(
    "svg", // nested, so that it clips what runs off the top
    { ...box, viewBox: Object.values(box).join(" ") },
    ...bands
      .toReversed()
      .map(([band, tops]) => svg("polygon", { "data-band": band, points: `${x(0)},${y(0)} ${curve(tops)} ${x(1)},${y(0)}` })),
    svg("polyline", { class: "other", points: curve(other) }),
  );
  chart.replaceChildren(
    ...y_ticks.flatMap(([at, text]) => [level("grid", at), label("y-tick", x(0) - 8, y(at) + 4, text)]),
    ...x_ticks.map(([at, text]) => label("x-tick", x(at), y(0) + 18, text)),
    label("x-tick", x(0.5), y(0) + 37, "Length, in tokens"),
    plot,
    level("capacity", capacity[0]),
    label("note", x(0) + 8, y(capacity[0]) - 8, capacity[1]),
    svg("line", { class: "now", x1: x(now[0]), x2: x(now[0]), y1: y(0), y2: y(now[1]) }),
    svg("circle", { cx: x(now[0]), cy: y(now[1]), r: 6 }),
    label("note x-tick", x(now[0]), y(now[1]) - 13, figures.peak),
  );
  chart.onclick = ({ clientX }) => {
    const fraction = (clientX - chart.getBoundingClientRect().left - x(0)) / width;
    const length = lengths[Math.round(fraction * (lengths.length - 1))];
    if (length) lab.set("length", length);
  };
}
