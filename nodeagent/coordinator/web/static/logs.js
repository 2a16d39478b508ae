// A job's logs: the end of one rank's or of all, live. Typing filters what is here, and Enter searches the whole log.

import { follow, jobPath } from "./api.js";
import { fill, h } from "./dom.js";
import { counted, plain } from "./format.js";
import { card, searchBox } from "./parts.js";
import { hasGroups } from "./ranks.js";

const [FIRST_TAIL, LONGEST_TAIL] = [1 << 15, 1 << 20]; // Bytes.
const MAX_LINES = 20_000;
const MAX_LINE = 10_000; // Characters.
const ALL_UP_TO = 16; // Ranks that are shown together unasked.
const BLOCK = 100; // Lines. The browser lays out only the blocks that are in view.

export class Logs {
  element = h("div");
  #attempts = h("select", {
    "aria-label": "Attempt",
    onchange: () => this.#choose({ attempt: +this.#attempts.value }),
  });
  #sources = h("select", { "aria-label": "Rank", onchange: () => this.#choose(JSON.parse(this.#sources.value)) });
  #search = searchBox("Search the log", () => (this.#sought ? this.#load() : this.#drawAll()));
  #earlier = h("button.button", { hidden: true, onclick: () => this.#load({ tail: this.#tail * 4 }) }, "Show earlier");
  #view = h("div.log", { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" });
  #status = h("span.note", { role: "status" });
  #pageSignal;
  #job;
  #chosen; // The group and the rank, and the attempt unless it is whichever is the latest.
  #attempt;
  #reading = new AbortController();
  #tail;
  #sought;
  #lines = []; // Each with its source's label, its text, and its element while it is shown.
  #unfinished = new Map(); // By label.
  #ending = "";

  constructor(signal) {
    this.#pageSignal = signal;
    this.#search.onkeydown = (event) => event.key === "Enter" && this.#load({ sought: this.#search.value });
  }

  update({ status, own }) {
    if (!own)
      return fill(this.element, card("Logs", null, h("p.empty", `Only ${status.user} and admins can read them.`)));
    if (!status.attempts.length) return void (this.#attempt = undefined); // One that a node declined does not count.
    if (!this.#job) {
      const footer = h("div.split.footer", this.#status, this.#earlier);
      this.element.append(card("Logs", [this.#attempts, this.#sources, this.#search], this.#view, footer));
      const rank = status.failure ? status.failure.rank : status.workers.length > ALL_UP_TO ? 0 : null;
      this.#chosen = { group: status.failure?.group ?? null, rank };
    }
    this.#job = status.workers.length || !this.#job ? status : { ...status, workers: this.#job.workers };
    this.#offer();
    if (this.#attempt !== this.#wantedAttempt) this.#load();
  }

  turnTo(source) {
    this.#choose(source);
    this.#view.focus();
  }

  get #wantedAttempt() {
    return this.#chosen.attempt ?? this.#job.attempts.length;
  }

  #choose(source) {
    Object.assign(this.#chosen, source);
    if (this.#chosen.attempt === this.#job.attempts.length) delete this.#chosen.attempt;
    this.#offer();
    this.#load();
  }

  #offer() {
    const grouped = hasGroups(this.#job);
    const value = (group, rank) =>
      JSON.stringify({ group: grouped && rank !== null ? (group ?? this.#job.workers[0].group) : null, rank });
    const option = ({ group, rank }) =>
      h("option", { value: value(group, rank) }, `${grouped ? `${group}, rank` : "Rank"} ${rank}`);
    fill(this.#sources, h("option", { value: value(null, null) }, "All ranks"), this.#job.workers.map(option));
    fill(
      this.#attempts,
      this.#job.attempts.map(({ number }) => h("option", { value: number }, `Attempt ${number}`)),
    );
    this.#sources.value = value(this.#chosen.group, this.#chosen.rank);
    this.#attempts.value = this.#wantedAttempt;
    this.#attempts.hidden = this.#job.attempts.length < 2;
  }

  #load({ tail = FIRST_TAIL, sought = "" } = {}) {
    this.#reading.abort();
    this.#reading = new AbortController();
    [this.#attempt, this.#tail, this.#sought] = [this.#wantedAttempt, Math.min(tail, LONGEST_TAIL), sought];
    const query = { ...this.#chosen, attempt: this.#attempt, tail: this.#tail, find: sought || null };
    const path = jobPath(
      this.#job.id,
      `/logs?${new URLSearchParams(Object.entries(query).filter(([, each]) => each !== null))}`,
    );
    this.#clear();
    const signal = AbortSignal.any([this.#pageSignal, this.#reading.signal]);
    follow(
      path,
      signal,
      (message, first) => this.#take(message, first),
      (problem) => this.#tell(problem),
    );
  }

  #clear() {
    [this.#lines, this.#earlier.hidden] = [[], true];
    this.#unfinished.clear();
    this.#view.replaceChildren();
    this.#tell(this.#sought ? "searching…" : "live");
  }

  #take({ node, group, rank, offset, text, done, cut }, first) {
    if (first) this.#clear();
    if (text === undefined)
      return this.#tell(!done ? "skipping ahead" : cut ? "there are more: narrow the search" : "");
    const label = rank === null ? node : group ? `${group} ${rank}` : `${rank}`;
    const open = this.#unfinished.get(label);
    if (!open && offset > 0 && !this.#sought && this.#tail < LONGEST_TAIL) this.#earlier.hidden = false;
    const texts = ((open?.raw ?? "") + text).split("\n");
    const fresh = texts.map((raw) => ({ label, text: shortened(plain(raw)) }));
    // A progress bar is redrawn in one line for hours, of which only the end matters.
    this.#unfinished.set(label, Object.assign(fresh.at(-1), { raw: texts.at(-1).slice(-2 * MAX_LINE) }));
    if (!texts.at(-1)) fresh.pop();
    this.#keepingPlace(() => {
      if (open?.raw) this.#drop(this.#lines.lastIndexOf(open), 1);
      for (const line of fresh.slice(-MAX_LINES)) this.#draw(this.#lines[this.#lines.push(line) - 1]);
      this.#drop(0, this.#lines.length - MAX_LINES);
    });
  }

  #drop(start, count) {
    for (const { element } of start < 0 ? [] : this.#lines.splice(start, count)) {
      (element?.parentElement.childElementCount === 1 ? element.parentElement : element)?.remove();
    }
  }

  #draw(line) {
    const sought = this.#search.value;
    const pieces = sought
      ? line.text.split(new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"))
      : [line.text];
    line.element = null;
    if (sought && pieces.length === 1) return;
    const text = h(
      "span",
      pieces.map((piece, n) => (n % 2 ? h("mark", piece) : piece)),
    );
    line.element = h("div.line", this.#chosen.rank === null && h("span.source", line.label), text);
    if ((this.#view.lastChild?.childElementCount ?? BLOCK) >= BLOCK) this.#view.append(h("div.block"));
    this.#view.lastChild.append(line.element);
  }

  #drawAll() {
    this.#view.replaceChildren();
    this.#keepingPlace(() => this.#lines.forEach((line) => this.#draw(line)));
  }

  /** Stays at the end, unless the reader has scrolled away from it. */
  #keepingPlace(change) {
    const view = this.#view;
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
    change();
    if (atEnd) view.scrollTop = view.scrollHeight;
    this.#tell(this.#ending);
  }

  #tell(ending) {
    this.#ending = ending;
    const [shown, all] = [this.#lines.filter((line) => line.element).length, counted(this.#lines.length, "line")];
    const filtered = `${shown} of the last ${all} · Enter searches the whole log`;
    const count = this.#sought
      ? `${counted(shown, "line")} found in the whole log`
      : this.#search.value
        ? filtered
        : all;
    this.#status.ariaLive = this.#search.value ? "polite" : "off";
    fill(this.#status, count, ending && ` · ${ending}`);
  }
}

const shortened = (text) => (text.length > MAX_LINE ? `${text.slice(0, MAX_LINE)}… [cut short]` : text);
