// Numbers and times, as people read them.

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (value) => (value >= 0 ? `${Math.round(value)}%` : "–");
export const share = (part, whole) => `${whole > 0 ? (100 * part) / whole : 0}%`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Of those that are known, or -1. */
export function mean(values) {
  const known = values.filter((value) => value >= 0);
  return known.length ? sum(known) / known.length : -1;
}

export function duration(seconds) {
  const whole = Math.floor(Math.max(seconds, 0));
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return first < 0 ? "0s" : shown.map(([count, unit]) => `${Math.floor(count)}${unit}`).join("\u00a0");
}

export function preciseDuration(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)}ms`;
  return seconds < 60 ? `${seconds.toFixed(1)}s` : duration(seconds);
}

const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const [MINUTE, SECOND, DAY] = [TIME, { ...TIME, second: "2-digit" }, { ...TIME, month: "short", day: "numeric" }].map(
  (options) => new Intl.DateTimeFormat(undefined, options),
);

/** With the day, unless it is today. */
export function moment(when, { seconds = false } = {}) {
  const date = new Date(when * 1000);
  return (date.toDateString() !== new Date().toDateString() ? DAY : seconds ? SECOND : MINUTE).format(date);
}

const TICK_STEPS = [5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 345600];

/** At most `most` round times between the two, each with a label and its place along the way. */
export function ticks(start, end, most) {
  const step = TICK_STEPS.find((each) => (end - start) / each <= most) ?? TICK_STEPS.at(-1);
  const zone = new Date().getTimezoneOffset() * 60;
  const found = [];
  for (let at = Math.ceil((start - zone) / step) * step + zone; at <= end; at += step) {
    found.push({ label: moment(at, { seconds: step < 60 }), fraction: (at - start) / (end - start) });
  }
  return found;
}

/** [0, 1, 2, 5] is [[0, 2], [5, 5]]. */
export function runs(ascending) {
  const found = [];
  for (const value of ascending) {
    if (found.at(-1)?.[1] === value - 1) found.at(-1)[1] = value;
    else found.push([value, value]);
  }
  return found;
}

export const ranges = (ascending) =>
  runs(ascending)
    .map(([a, b]) => (a === b ? a : `${a}–${b}`))
    .join(", ");

/** As a shell would take it. */
export const commandLine = (words) =>
  words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))/g;
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** A job's output without its colours, with each progress bar as it was left, and with nothing hidden or reordered. */
export function plain(text) {
  const lines = text.replace(ESCAPES, "").split("\n");
  const shown = lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
  return shown.replace(UNSEEN, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);
}
