// Pieces that several views have.

import { h } from "./dom.js";
import { percent, ticks } from "./format.js";

const MARKS = { queued: "○", preparing: "◔", running: "●", stopping: "◕", succeeded: "✓", failed: "✕", cancelled: "–" };

export const badge = (state) => h(`span.badge.${state}`, h("span", { "aria-hidden": "true" }, MARKS[state]), state);
export const jobAddress = (id) => `#/jobs/${id}`;
export const jobLink = (job) => h("a.name", { href: jobAddress(job.id) }, h("bdi", job.name));
export const empty = (sentence) => h("p.empty", sentence);
export const loading = () => empty("Loading…");
export const setTitle = (name) => (document.title = `${name} · nodeagent`);

export const card = (title, beside, ...content) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), beside), content);

export const searchBox = (label, oninput) =>
  h("input", { type: "search", placeholder: label, "aria-label": label, spellcheck: "false", oninput });

export const meter = (value) =>
  h("span.meter", h("span.track", h("i", { style: { width: `${Math.max(value, 0)}%` } })), percent(value));

/** On a narrow screen each row becomes a block, in which a cell is labelled by its column. */
export const table = (columns, rows) =>
  h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map((column) => h("th", { scope: "col" }, column)),
      ),
    ),
    h(
      "tbody",
      rows.map((cells) =>
        h(
          "tr",
          cells.map((cell, n) => h("td", { "data-column": columns[n] }, cell)),
        ),
      ),
    ),
  );

export const more = (hidden, onclick) => hidden > 0 && h("button.more", { onclick }, `Show more (${hidden} left)`);

/** Buttons of which one is pressed. `labels` is by value. */
export function choice(label, labels, chosen, choose) {
  const button = ([value, text]) =>
    h("button", { "aria-pressed": `${value === chosen}`, onclick: () => choose(value) }, text);
  return h("div.choice", { role: "group", "aria-label": label }, Object.entries(labels).map(button));
}

/** Without the labels that would stick out at its ends. */
export function axis(start, end, most) {
  const inside = ticks(start, end, most).filter(({ fraction }) => fraction > 0.06 && fraction < 0.94);
  const labels = inside.map(({ label, fraction }) => h("span", { style: { left: `${100 * fraction}%` } }, label));
  return h("div.axis", { "aria-hidden": "true" }, labels);
}
