// A flow diagram: wires between the nodes that CSS has laid out, and tabs that walk through it step by step.

import { all, svg } from "./dom.js";

const DETOUR = 16; // pixels between a wire and the nodes that it goes around
const CORNER = 8;
const ARROW = 8;
const NARROWEST_NUMBER = 36; // no layout has a narrower column of numbers

export class Flow {
  #wires;
  #fitted;
  #step = 0;
  #canvas = svg("svg", { class: "wires", "aria-hidden": "true" });
  #tabs = all("[role=tab]");
  #panels = all("[role=tabpanel]");

  /**
   * Each wire is [from, to, route, kind]; it runs "along" the flow, "across" it, or "over" or "under" other nodes.
   * A step's panel names the nodes that it `data-makes`, `data-takes` and reads as `data-saved`.
   */
  constructor(root, wires) {
    this.root = root;
    this.#wires = wires;
    root.append(this.#canvas);
    this.#tabs.forEach((tab, index) => {
      tab.onclick = () => this.select(index);
      tab.onkeydown = ({ key }) => {
        const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
        if (!move) return;
        this.select(index + move);
        this.#tabs[this.#step].focus();
      };
    });
    document.querySelector("[data-next-step]").onclick = () => this.select(this.#step + 1);
    const resizing = new ResizeObserver(() => this.#drawWires());
    for (const part of [root, ...all("[data-node]", root)]) resizing.observe(part);
    addEventListener("resize", () => this.fit());
    document.fonts.addEventListener("loadingdone", () => this.fit());
    this.select(0);
  }

  /** Take the first layout that fits the window: wide, compact, or turned on its side. */
  fit() {
    const room = this.root.parentElement;
    const fits = () => room.scrollWidth <= room.clientWidth;
    const columns = all(".lane.backward .cells:not(.small) > :first-child > .cell", this.root).length;
    // Trying a layout is slow with large tables: skip the hopeless, and keep the last choice while it still holds.
    if (columns * NARROWEST_NUMBER > innerWidth) {
      this.#fitted = null;
      this.root.classList.remove("compact");
      this.root.classList.add("turned");
      return;
    }
    const sizes = [innerWidth, ...all("[data-table]", this.root).map((grid) => grid.dataset.built)].join();
    if (sizes === this.#fitted && (this.root.classList.contains("turned") || fits())) return;
    this.#fitted = sizes;
    this.root.classList.remove("compact", "turned");
    if (!fits()) this.root.classList.add("compact");
    if (!fits()) this.root.classList.replace("compact", "turned");
  }

  select(step) {
    this.#step = (step + this.#tabs.length) % this.#tabs.length;
    this.#tabs.forEach((tab, index) => {
      const chosen = index === this.#step;
      Object.assign(tab, { ariaSelected: chosen, tabIndex: chosen ? 0 : -1 });
      this.#panels[index].hidden = !chosen;
    });
    for (const node of all("[data-node]", this.root)) node.dataset.part = this.#partOf(node.dataset.node);
    this.#drawWires();
    for (const wire of this.#canvas.children) wire.classList.add("stepped");
  }

  #partOf(name) {
    const { dataset } = this.#panels[this.#step];
    return ["makes", "takes", "saved"].find((part) => dataset[part]?.split(",").includes(name)) ?? "idle";
  }

  #drawWires() {
    // The wires of a turned diagram are routed as if it were wide, with x and y exchanged.
    const turned = this.root.classList.contains("turned");
    const origin = this.root.getBoundingClientRect();
    const boxes = {};
    for (const node of all("[data-node]:not([hidden])", this.root)) {
      const { left, right, top, bottom } = node.getBoundingClientRect();
      const spans = [span(left - origin.left, right - origin.left), span(top - origin.top, bottom - origin.top)];
      boxes[node.dataset.node] = turned ? spans.reverse() : spans;
    }
    const drawn = this.#wires.flatMap(([from, to, route, kind]) => {
      const active = this.#partOf(to) === "makes" && this.#partOf(from) !== "idle";
      if (!boxes[from] || !boxes[to] || (kind === "saved" && !active)) return [];
      const points = ROUTES[route](boxes[from], boxes[to], Object.values(boxes));
      const isDetour = route === "over" || route === "under";
      return [wire(turned ? points.map(swap) : points, `${kind} ${active ? "active" : ""}`, isDetour)];
    });
    this.#canvas.replaceChildren(...drawn);
  }
}

const span = (start, end) => ({ start, end, middle: (start + end) / 2 });
const swap = ([x, y]) => [y, x];

// A route takes boxes, each [x span, y span], and gives four points of which the last is the arrow's tip.
function along([fromX, fromY], [toX, toY]) {
  const [start, end] = fromX.middle < toX.middle ? [fromX.end, toX.start] : [fromX.start, toX.end];
  const half = (start + end) / 2;
  return [[start, fromY.middle], [half, fromY.middle], [half, toY.middle], [end, toY.middle]];
}

function around([fromX, fromY], [toX, toY], boxes, edge) {
  const [left, right] = [fromX.middle, toX.middle].sort((a, b) => a - b);
  const passed = boxes.filter(([x, y]) => x.end > left && x.start < right && y.start < fromY.end && y.end > fromY.start);
  const edges = passed.map(([, y]) => y[edge]);
  const level = edge === "start" ? Math.min(...edges) - DETOUR : Math.max(...edges) + DETOUR;
  return [[fromX.middle, fromY[edge]], [fromX.middle, level], [toX.middle, level], [toX.middle, toY[edge]]];
}

const ROUTES = {
  along,
  across: (from, to) => along(swap(from), swap(to)).map(swap),
  over: (from, to, boxes) => around(from, to, boxes, "start"),
  under: (from, to, boxes) => around(from, to, boxes, "end"),
};

function toward([x, y], [targetX, targetY], distance) {
  const share = distance / (Math.hypot(targetX - x, targetY - y) || 1);
  return [x + (targetX - x) * share, y + (targetY - y) * share];
}

function wire([start, first, second, tip], kind, isDetour) {
  const end = toward(tip, second, ARROW);
  const corner = (before, at, after) => `L${toward(at, before, CORNER)} Q${at} ${toward(at, after, CORNER)}`;
  const course = isDetour
    ? `${corner(start, first, second)} ${corner(first, second, tip)} L${end}`
    : `C${first} ${second} ${end}`;
  const degrees = (Math.atan2(tip[1] - end[1], tip[0] - end[0]) * 180) / Math.PI;
  return svg(
    "g",
    { class: `wire ${kind}` },
    svg("path", { d: `M${start} ${course}` }),
    svg("polygon", { points: `0,-4.5 ${ARROW - 1},0 0,4.5`, transform: `translate(${end}) rotate(${degrees})` }),
  );
}
