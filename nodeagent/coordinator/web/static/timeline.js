// Who held which GPUs: a band for each node, a lane in it for each GPU, and time from left to right.

import { get, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { counted, duration, moment, number, ranges, runs, share, sum, ticks } from "./format.js";
import { followFleet, matcher } from "./model.js";
import { axis, card, choice, empty, jobAddress, loading, more, searchBox, setTitle } from "./parts.js";

const PERIODS = { 1: "1 hour", 6: "6 hours", 24: "1 day", 168: "7 days" };
const PAGE = 32; // Nodes.
const COLOURS = 8;
const SHORTEST = 30; // Seconds across.

export function show(signal) {
  const [periods, chart] = [h("div"), h("div.timeline", loading())];
  const search = searchBox("Filter by node, user or job", () => draw());
  let hours = "1";
  let limit = PAGE;
  let nodes, history, jobs;

  async function load() {
    const asked = hours;
    fill(
      periods,
      choice("Period", PERIODS, hours, (chosen) => load((hours = chosen))),
    );
    const answer = await get(`api/timeline?hours=${hours}`, signal).catch(() => {}); // The feed tells of any trouble.
    if (answer && asked === hours) draw((history = answer));
  }

  function draw() {
    if (!nodes || !history) return;
    const { spans, end, left_out } = history;
    const earliest = Math.min(end - SHORTEST, ...spans.map((span) => span.start));
    const start = Math.max(history.start, earliest - (end - earliest) * 0.03);
    const matches = matcher(search.value);
    const parts = spans.flatMap((span) => Object.entries(span.gpus).map(([node, gpus]) => ({ ...span, node, gpus })));
    const byNode = Map.groupBy(
      parts.filter((part) => matches(part.node, part.user, part.name, part.job)),
      (part) => part.node,
    );
    const sizes = new Map([
      ...[...byNode.keys()].map((name) => [name, []]),
      ...nodes.map((node) => [node.name, node.gpus]),
    ]);
    const names = [...new Set([...nodes.map((node) => node.name), ...byNode.keys()])].filter(
      (name) => byNode.has(name) || matches(name),
    );
    const users = [...new Set(spans.map((span) => span.user))].sort();
    const scale = {
      start,
      end,
      colourOf: (user) => `var(--user-${users.indexOf(user) % COLOURS})`,
      marks: innerWidth < 700 ? 3 : 8,
    };
    fill(
      chart,
      h(
        "ul.legend",
        { "aria-label": "Users" },
        users.map((user) => key(user, parts, scale)),
      ),
      h("div.band", h("span"), axis(start, end, scale.marks)),
      h(
        "div",
        names.slice(0, limit).map((name) => band(name, sizes.get(name), byNode.get(name) ?? [], scale)),
      ),
      !spans.length && empty("No job has held a GPU in this time."),
      left_out > 0 && empty(`The earliest ${number(left_out)} attempts are left out.`),
      more(names.length - limit, () => draw((limit += PAGE))),
    );
  }

  setTitle("Timeline");
  followFleet(signal, (fleet) => {
    const [first, last] = [!nodes, jobs];
    [nodes, jobs] = [fleet.nodes, [...fleet.jobs.values()].map((job) => `${job.id} ${job.started_at}`).join()];
    if (first) draw();
    else if (jobs !== last && fleet.jobs.size < PAGE) load(); // In a busy fleet some job is always starting.
  });
  repeat(10, signal, load);
  return h("div.stack", h("div.heading", h("h1", "Timeline"), search), card("Who held which GPUs", periods, chart));
}

function key(user, parts, { start, colourOf }) {
  const own = parts.filter((part) => part.user === user);
  const hours = sum(own.map((part) => part.gpus.length * (part.end - Math.max(part.start, start)))) / 3600;
  const amount = hours < 10 ? hours.toFixed(1) : number(Math.round(hours));
  return h("li", h("span.dot.user", { style: { "--colour": colourOf(user) } }), h("b", user), `${amount} GPU hours`);
}

function band(name, gpus, parts, { start, end, colourOf, marks }) {
  const indexes = [...new Set([...gpus.map((gpu) => gpu.index), ...parts.flatMap((part) => part.gpus)])].sort(
    (a, b) => a - b,
  );
  const bar = (part, [first, last]) => {
    const from = Math.max(part.start, start);
    const lines = [
      `${part.name} (${part.job}), of ${part.user}`,
      `${name}, GPU ${ranges(part.gpus)}`,
      `${moment(part.start)} to ${part.end >= end ? "now" : moment(part.end)}, ${duration(part.end - part.start)}`,
    ];
    const style = {
      left: share(from - start, end - start),
      width: share(part.end - from, end - start),
      "--first": first,
      "--held": last - first + 1,
      "--colour": colourOf(part.user),
    };
    const attributes = {
      href: jobAddress(part.job),
      "aria-label": lines.join(". "),
      "data-tip": lines.join("\n"),
      style,
    };
    return h("a.span", attributes, h("span", h("b", part.user), " ", h("bdi", part.name)));
  };
  const rules = ticks(start, end, marks).map(({ fraction }) => h("i.rule", { style: { left: `${100 * fraction}%` } }));
  const bars = parts.flatMap((part) =>
    runs(part.gpus.map((index) => indexes.indexOf(index))).map((run) => bar(part, run)),
  );
  return h(
    "div.band",
    h("div.label", h("span.name", name), h("span.note", counted(indexes.length, "GPU"))),
    h("div.lanes", { style: { "--lanes": indexes.length } }, h("div", rules), h("div", bars)),
  );
}
