// Every GPU as a tile. The grid is one stop for the Tab key, and the arrows move within it.

import { h, morph } from "./dom.js";
import { percent } from "./format.js";
import { matcher } from "./model.js";
import { jobAddress } from "./parts.js";

const NODES_PER_TURN = 120; // The top of a large fleet is on the screen before the rest has been made.
const WORDS = {
  free: "free",
  allocated: "allocated",
  idle: "allocated, idle",
  foreign: "foreign",
  quarantined: "quarantined",
  missing: "missing",
  unavailable: "unavailable",
};

export const legend = () =>
  h(
    "ul.legend",
    { "aria-label": "Legend" },
    Object.entries(WORDS).map(([kind, word]) => h("li", h(`span.dot.${kind}`), word)),
  );

export class Grid {
  element = h("div.grid", { role: "grid", "aria-label": "GPUs by node", onkeydown: (event) => this.#move(event) });
  #drawn = new Map(); // By name: the element, and the node and the look that it was drawn for.
  #timer;

  constructor(signal) {
    signal.addEventListener("abort", () => clearTimeout(this.#timer));
    this.element.addEventListener("focusin", (event) => this.#makeStop(event.target));
  }

  /** Returns how many nodes have a GPU that is asked for. */
  show(nodes, { size, query, kinds }) {
    const matches = matcher(query);
    const wanted = (node, gpu) =>
      (!kinds || kinds.includes(gpu?.kind)) &&
      matches(node.name, node.model, gpu?.job?.user, gpu?.job?.name, gpu?.job?.id);
    const shown = nodes.filter((node) => wanted(node) || node.gpus.some((gpu) => wanted(node, gpu)));
    const names = new Set(shown.map((node) => node.name));
    for (const [name, { element }] of this.#drawn) {
      if (names.has(name)) continue;
      element.remove();
      this.#drawn.delete(name);
    }
    this.element.className = `grid ${size}`;
    this.element.style.setProperty("--across", Math.min(Math.max(4, ...nodes.map((node) => node.gpus.length)), 8));
    this.#draw(shown, JSON.stringify([size, query, kinds]), (node) => row(node, size, wanted));
    return shown.length;
  }

  #draw(nodes, look, make) {
    clearTimeout(this.#timer);
    const stop = this.#stop;
    let previous = null;
    let left = NODES_PER_TURN;
    for (const node of nodes) {
      const old = this.#drawn.get(node.name);
      if (old?.node !== node || old.look !== look) {
        if (left-- === 0) {
          this.#timer = setTimeout(() => this.#draw(nodes, look, make), 16);
          break;
        }
        const fresh = make(node);
        if (old) morph(old.element, fresh);
        else if (previous) previous.after(fresh);
        else this.element.prepend(fresh);
        this.#drawn.set(node.name, { node, look, element: old?.element ?? fresh });
      }
      previous = this.#drawn.get(node.name).element;
    }
    this.element.ariaBusy = left < 0;
    this.#makeStop(stop?.isConnected ? stop : this.element.querySelector(".gpu"));
  }

  get #stop() {
    return this.element.querySelector("[tabindex='0']");
  }

  #makeStop(tile) {
    this.#stop?.setAttribute("tabindex", -1);
    tile?.setAttribute("tabindex", 0);
  }

  #move(event) {
    const tiles = [...this.element.querySelectorAll(".gpu")];
    const at = tiles.indexOf(event.target);
    const targets = {
      ArrowLeft: () => tiles[at - 1],
      ArrowRight: () => tiles[at + 1],
      ArrowUp: () => inNextLine(event.target, tiles.slice(0, at).reverse()),
      ArrowDown: () => inNextLine(event.target, tiles.slice(at + 1)),
      Home: () => tiles[0],
      End: () => tiles.at(-1),
    };
    if (!(event.key in targets) || event.altKey || event.metaKey) return;
    event.preventDefault();
    targets[event.key]()?.focus();
  }
}

/** Of the first line of `tiles` that is not that of `from`, the one that is nearest to it. */
function inNextLine(from, tiles) {
  const start = from.getBoundingClientRect();
  let best;
  for (const tile of tiles) {
    const { top, left } = tile.getBoundingClientRect();
    if (Math.abs(top - start.top) < 4) continue;
    if (best && Math.abs(top - best.top) >= 4) break;
    const distance = Math.abs(left - start.left);
    if (!best || distance < best.distance) best = { tile, top, distance };
  }
  return best?.tile;
}

function row(node, size, wanted) {
  const detailed = size === "detailed";
  const about = [node.name, [node.model, node.state].filter(Boolean).join(" · "), node.reason];
  const label = h(
    "div.label",
    { role: "rowheader", "data-tip": about.filter(Boolean).join("\n") },
    h("span.name", node.name),
    detailed && h("span.note", node.model.replace(/^NVIDIA /, "") || "no GPUs"),
    detailed && node.state !== "ready" && h("span.state", node.state),
  );
  return h(
    `div.node.${node.state}`,
    { role: "row" },
    label,
    h(
      "div.gpus",
      { role: "gridcell" },
      node.gpus.map((gpu) => tile(node, gpu, detailed, wanted(node, gpu))),
    ),
    detailed && node.reason && h("div.reason", { role: "gridcell" }, node.reason),
  );
}

function tile(node, gpu, detailed, wanted) {
  const { job, kind, utilization, memory } = gpu;
  const lines = [
    `${node.name}:${gpu.index} is ${WORDS[kind]}`,
    job ? `${job.name} (${job.id}), of ${job.user}` : gpu.reason,
    job && utilization >= 0 && `${percent(utilization)} utilisation, ${percent(memory)} of its memory`,
  ].filter(Boolean);
  const attributes = {
    href: job && jobAddress(job.id),
    role: job ? null : "img",
    tabindex: -1,
    "aria-label": lines.join(". "),
    "data-tip": lines.join("\n"),
    style: { "--load": job ? Math.max(utilization, 0) / 100 : 0 },
  };
  return h(`a.gpu.${kind}${detailed ? "" : ".dot"}${wanted ? "" : ".dimmed"}`, attributes, detailed && face(gpu));
}

function face({ index, job, kind, utilization, memory }) {
  if (!job) return [h("span.index", index), h("span.word", kind)];
  return [
    h("span.index", index),
    h("bdi.owner", job.user),
    h("bdi.job", job.name),
    h(
      "span.load",
      h("b", kind === "idle" ? "idle" : percent(utilization)),
      memory >= 0 && h("span", `mem ${percent(memory)}`),
    ),
  ];
}
