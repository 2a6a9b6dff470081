// A flow diagram: wires between the nodes that CSS has laid out, and tabs that walk through it step by step.

import { all, svg } from "./dom.js";

const ARC_HEIGHT = 26;
const ARROW_LENGTH = 8;

export class Flow {
  #wires = [];
  #step = 0;
  #canvas = svg("svg", { class: "wires", "aria-hidden": "true" });
  #tabs = all("[role=tab]");
  #panels = all("[role=tabpanel]");

  /** A step's panel names the nodes that it `data-makes`, `data-takes` and reads as `data-saved`. */
  constructor(root) {
    this.root = root;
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
    this.resizing = new ResizeObserver(() => this.#drawWires());
    this.resizing.observe(root);
  }

  /** Each wire is [from, to, route, kind]. Routes: "along" the flow, "across" it, or an arc "over" or "under" it. */
  connect(wires) {
    this.#wires = wires;
    for (const node of all("[data-node]", this.root)) this.resizing.observe(node);
    this.select(this.#step);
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
  }

  #partOf(name) {
    const { dataset } = this.#panels[this.#step];
    return ["makes", "takes", "saved"].find((part) => dataset[part]?.split(",").includes(name)) ?? "idle";
  }

  #drawWires() {
    // A narrow window turns the diagram on its side. Wires are routed as if it were wide, with x and y exchanged.
    const turned = getComputedStyle(this.root).getPropertyValue("--turned") === "1";
    const origin = this.root.getBoundingClientRect();
    const box = (name) => {
      const node = this.root.querySelector(`[data-node="${name}"]`);
      if (!node?.offsetParent) return null;
      const { left, right, top, bottom } = node.getBoundingClientRect();
      const spans = [span(left - origin.left, right - origin.left), span(top - origin.top, bottom - origin.top)];
      return turned ? spans.reverse() : spans;
    };
    const drawn = this.#wires.flatMap(([from, to, route, kind]) => {
      const active = this.#partOf(to) === "makes" && this.#partOf(from) !== "idle";
      const ends = [box(from), box(to)];
      if (ends.includes(null) || (kind === "saved" && !active)) return [];
      const points = ROUTES[route](...ends).map((point) => (turned ? point.reverse() : point));
      return [wire(points, `${kind} ${active ? "active" : ""}`)];
    });
    this.#canvas.replaceChildren(...drawn);
  }
}

const span = (start, end) => ({ start, end, middle: (start + end) / 2 });

// Each route takes two boxes, [x span, y span], and gives the four points of a Bézier curve.
function along([fromX, fromY], [toX, toY]) {
  const [start, end] = fromX.middle < toX.middle ? [fromX.end, toX.start] : [fromX.start, toX.end];
  const half = (start + end) / 2;
  return [[start, fromY.middle], [half, fromY.middle], [half, toY.middle], [end, toY.middle]];
}

function arc([fromX, fromY], [toX, toY], edge, height) {
  const outermost = Math[height < 0 ? "min" : "max"](fromY[edge], toY[edge]) + 1.4 * height;
  return [[fromX.middle, fromY[edge]], [fromX.middle, outermost], [toX.middle, outermost], [toX.middle, toY[edge]]];
}

const ROUTES = {
  along,
  across: (from, to) => along(from.toReversed(), to.toReversed()).map((point) => point.reverse()),
  over: (from, to) => arc(from, to, "start", -ARC_HEIGHT),
  under: (from, to) => arc(from, to, "end", ARC_HEIGHT),
};

function wire([start, first, second, tip], kind) {
  const angle = Math.atan2(tip[1] - second[1], tip[0] - second[0]);
  const end = [tip[0] - ARROW_LENGTH * Math.cos(angle), tip[1] - ARROW_LENGTH * Math.sin(angle)];
  const turn = `translate(${end}) rotate(${(angle * 180) / Math.PI})`;
  return svg(
    "g",
    { class: `wire ${kind}` },
    svg("path", { d: `M${start} C${first} ${second} ${end}` }),
    svg("polygon", { points: `0,-4.5 ${ARROW_LENGTH - 1},0 0,4.5`, transform: turn }),
  );
}
