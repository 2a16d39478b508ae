// The last hour of a job's GPUs: their mean as a line, and from the least to the most as a band.

import { h } from "./dom.js";
import { mean, moment, percent, runs } from "./format.js";
import { axis, card, empty } from "./parts.js";

const FEWEST = 12; // Points across.

export function plots({ status, plots: data }) {
  if (!status.started_at || !status.gpu_count) return null;
  return h("div.pair", plot("Utilisation", data.utilization, data), plot("Memory", data.memory, data));
}

function plot(title, points, { end, step, sampled }) {
  const known = points.flatMap((point, n) => (point ? [n] : []));
  if (!known.length) return card(title, null, empty("There are no readings from the last hour."));
  const last = known.at(-1);
  const first = Math.min(known[0], last - FEWEST);
  const timeOf = (n) => end - (points.length - 1 - n) * step;
  const x = (n) => (100 * (n - first)) / (last - first);
  const trace = (steps, which) => steps.map((n) => `${x(n).toFixed(2)},${100 - points[n][which]}`).join("L");
  const pieces = runs(known).map(([from, to]) => known.filter((n) => n >= from && n <= to));
  const path = (name, draw) => h(`path.${name}`, { d: pieces.map(draw).join("") });
  const values = known.map((n) => points[n][1]);
  const summary = `latest ${percent(values.at(-1))} · mean ${percent(mean(values))}`;
  const slice = (n) => {
    const [least, middle, most] = points[n];
    const tip = `${percent(middle)} at ${moment(timeOf(n), { seconds: true })}\nits GPUs: ${least}% to ${most}%`;
    return h("i", { "data-tip": tip, style: { left: `${x(n)}%`, width: `${x(first + 1)}%` } });
  };
  const picture = h(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${summary}` },
    [0, 50, 100].map((y) => h("line", { x1: 0, x2: 100, y1: y, y2: y })),
    path("under", (steps) => `M${x(steps[0])},100L${trace(steps, 1)}V100Z`),
    path("range", (steps) => `M${trace(steps, 2)}L${trace(steps.toReversed(), 0)}Z`),
    path("mean", (steps) => `M${trace(steps, 1)}h0`),
  );
  return card(
    title,
    h("span.aside", summary, sampled && ` · of ${sampled} GPUs`),
    h(
      `div.plot.${title.toLowerCase()}`,
      h(
        "div.scale",
        { "aria-hidden": "true" },
        ["100%", "50%", "0"].map((label) => h("span", label)),
      ),
      h("div.area", picture, h("div.slices", known.map(slice))),
      axis(timeOf(first), timeOf(last), 4),
    ),
  );
}
