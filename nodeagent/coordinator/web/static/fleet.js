// The first view: what is free, who has the rest, and who is waiting.

import { now, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { counted, duration, mean, number, percent, share } from "./format.js";
import { Grid, legend } from "./grid.js";
import { countOf, followFleet, heldBy } from "./model.js";
import { card, choice, empty, jobLink, loading, searchBox, setTitle } from "./parts.js";

const DETAILED_UP_TO = 48; // Nodes.
const QUEUE_SHOWN = 6;
const USERS_SHOWN = 10;
const KINDS = {
  free: ["free"],
  allocated: ["allocated", "idle"],
  idle: ["idle"],
  out: ["foreign", "quarantined", "missing", "unavailable"],
};

export function show(signal) {
  const grid = new Grid(signal);
  const [totals, sizes, scale, users, queue, none] = ["div.totals", "div", "span.aside", "div", "div", "div"].map((s) =>
    h(s),
  );
  const search = searchBox("Filter by node, user or job", () => draw());
  let fleet, only, size;

  function draw() {
    if (!fleet) return;
    const shownSize = size ?? (fleet.nodes.length > DETAILED_UP_TO ? "compact" : "detailed");
    const count = grid.show(fleet.nodes, { size: shownSize, query: search.value, kinds: KINDS[only] });
    const simulated = fleet.nodes.filter((node) => node.simulated).length;
    const made = simulated === 0 ? "" : simulated === fleet.nodes.length ? ", simulated" : `, ${simulated} simulated`;
    fill(scale, count < fleet.nodes.length && `${number(count)} of `, counted(fleet.nodes.length, "node"), made);
    fill(none, count === 0 && empty(fleet.nodes.length ? "No node matches." : "No node has joined yet."));
    fill(
      totals,
      figures(fleet, only, (kind) => draw((only = only === kind ? undefined : kind))),
    );
    fill(
      sizes,
      choice("Size", { detailed: "Detailed", compact: "Compact" }, shownSize, (chosen) => draw((size = chosen))),
    );
    fill(users, holdings(fleet));
    fill(queue, waiting(fleet));
  }

  setTitle("Fleet");
  fill(none, loading());
  followFleet(signal, (latest) => draw((fleet = latest)));
  repeat(1, signal, () => fleet && fill(queue, waiting(fleet)));
  return h(
    "div.fleet",
    h("h1.unseen", "Fleet"),
    totals,
    card("GPUs", [scale, search, sizes], legend(), grid.element, none),
    h("div.side", card("Queue", null, queue), card("Users", null, users)),
  );
}

function figures({ nodes, queue, queued }, only, toggle) {
  const gpus = nodes.flatMap((node) => node.gpus);
  const held = gpus.filter((gpu) => gpu.job);
  const whole = nodes.filter((node) => node.gpus.length && node.gpus.every((gpu) => gpu.kind === "free")).length;
  const idlers = new Set(held.filter((gpu) => gpu.kind === "idle").map((gpu) => gpu.job.id)).size;
  const troubled = nodes.filter((node) => countOf(node.gpus, ...KINDS.out)).length;
  const parts = (label, count, note) => [h("span.label", label), h("span.count", count), h("span.note", note)];
  const figure = (kind, label, note, whole) => {
    const count = countOf(gpus, ...KINDS[kind]);
    const attributes = { "aria-pressed": `${only === kind}`, onclick: () => toggle(kind) };
    return h(`button.figure.${kind}${count ? "" : ".zero"}`, attributes, parts(label, [number(count), whole], note));
  };
  const longest = Math.min(...queue.map((job) => job.submitted_at));
  return [
    figure(
      "free",
      "Free",
      whole ? counted(whole, "whole node") : "no whole node",
      h("small", ` of ${number(gpus.length)}`),
    ),
    figure("allocated", "Allocated", `${percent(mean(held.map((gpu) => gpu.utilization)))} utilisation`),
    figure("idle", "Allocated, idle", idlers ? `held by ${counted(idlers, "job")}` : "none wasted"),
    figure("out", "Out of service", troubled ? `on ${counted(troubled, "node")}` : "all healthy"),
    h(
      `a.figure.queued${queued ? "" : ".zero"}`,
      { href: "#/jobs" },
      parts("Queued jobs", number(queued), queued ? `longest ${duration(now() - longest)}` : "no wait"),
    ),
  ];
}

function holdings({ nodes }) {
  const held = [...heldBy(nodes, (job) => job.user)].sort((a, b) => b[1].length - a[1].length);
  if (!held.length) return empty("Nobody holds a GPU.");
  const row = ([user, gpus]) => {
    const idle = countOf(gpus, "idle");
    const part = (kind, count) => count > 0 && h(`i.${kind}`, { style: { width: share(count, held[0][1].length) } });
    return h(
      "li",
      h("div.split", h("bdi.name", user), h("span", counted(gpus.length, "GPU"))),
      h("div.bar", part("allocated", gpus.length - idle), part("idle", idle)),
      h(
        "div.note",
        `${percent(mean(gpus.map((gpu) => gpu.utilization)))} utilisation`,
        idle > 0 && h("b.idling", ` · ${idle} idle`),
      ),
    );
  };
  const others = held.length - USERS_SHOWN;
  return [
    h("ul.list", held.slice(0, USERS_SHOWN).map(row)),
    others > 0 && h("a.more", { href: "#/jobs" }, `and ${others} more`),
  ];
}

function waiting({ queue, queued }) {
  if (!queued) return empty("Nothing is waiting.");
  const row = (job) =>
    h(
      "li",
      h("div.split", jobLink(job), h("span", job.gpu_count === null ? "whole nodes" : counted(job.gpu_count, "GPU"))),
      h(
        "div.note",
        job.position && `#${job.position} · `,
        h("bdi", job.user),
        ` · ${duration(now() - job.submitted_at)}`,
      ),
      h("div.reason", job.reason),
    );
  const others = queued - QUEUE_SHOWN;
  return [
    h("ol.list", queue.slice(0, QUEUE_SHOWN).map(row)),
    others > 0 && h("a.more", { href: "#/jobs" }, `and ${number(others)} more`),
  ];
}
