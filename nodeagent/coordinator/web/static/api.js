// Talking to the coordinator, directly or through `nodeagent web`.

const RETRY = 1000;
const SILENCE = 30_000; // A feed with nothing to say still sends a space every 10 s.
const PASSING = [429, 502, 503, 504];

/** Dispatches "trouble", with a sentence or with "" once it is over, and "user". */
export const connection = new EventTarget();
const tell = (type, detail) => connection.dispatchEvent(new CustomEvent(type, { detail }));

let skew = 0;

/** On the coordinator's clock, in seconds. */
export const now = () => Date.now() / 1000 + skew;

export const isProxied = () => localStorage.session !== undefined;

/** Trades the code in the address for a key. */
export async function signIn() {
  const code = location.hash.match(/^#code=(.*)/)?.[1];
  if (code === undefined) return;
  history.replaceState(null, "", "#/");
  const response = await fetch("session", { method: "POST", body: code });
  if (response.ok) localStorage.session = (await response.json()).key;
}

class Refusal extends Error {
  constructor(status, text) {
    super(text.split("\n")[0]);
    this.status = status;
  }
}

async function ask(path, options) {
  const response = await fetch(path, { ...options, headers: { "X-Nodeagent": localStorage.session ?? "page" } });
  if (response.ok) return response;
  const refusal = new Refusal(response.status, await response.text());
  if (response.status === 401) tell("trouble", `Signed out: ${refusal.message}. To sign in, run: nodeagent web`);
  throw refusal;
}

export const get = async (path, signal) => (await ask(path, { signal })).json();
export const post = async (path) => (await ask(path, { method: "POST" })).json();
export const jobPath = (id, rest = "") => `api/jobs/${encodeURIComponent(id)}${rest}`;

/**
 * Follows a feed until it is done or `signal` aborts, and starts it again whenever it breaks off.
 * `onMessage` is also told whether the message is the first since a start. A hidden tab holds no feed, since a
 * browser has only six connections for all its tabs.
 */
export async function follow(path, signal, onMessage, onError = () => {}) {
  while (!signal.aborted) {
    const hidden = new AbortController();
    const either = AbortSignal.any([signal, hidden.signal]);
    const changed = new Promise((wake) => document.addEventListener("visibilitychange", wake, { signal: either }));
    if (document.hidden) {
      await changed;
      hidden.abort();
      continue;
    }
    changed.then(() => hidden.abort());
    const watchdog = new Watchdog();
    try {
      const response = await ask(path, { signal: AbortSignal.any([either, watchdog.signal]) });
      tell("trouble", "");
      let first = true;
      for await (const message of messages(response, watchdog)) {
        if (message.error) return onError(message.error);
        if (message.time) skew = message.time - Date.now() / 1000;
        if (message.user) tell("user", message);
        onMessage(message, first);
        if (message.done) return;
        first = false;
      }
    } catch (error) {
      if (error instanceof Refusal && !PASSING.includes(error.status))
        return error.status === 401 || onError(error.message);
      if (!either.aborted) tell("trouble", `Not live: ${explain(error)}. Trying again…`);
    } finally {
      hidden.abort();
      watchdog.stop();
    }
    await new Promise((wake) => setTimeout(wake, RETRY));
  }
}

export function explain(error) {
  if (error instanceof Refusal) return error.message;
  return isProxied() ? "`nodeagent web` does not answer" : "the coordinator does not answer";
}

/** Aborts unless it is fed. A network that drops, or a host that loses its power, closes no connection. */
class Watchdog extends AbortController {
  #timer;

  constructor() {
    super();
    this.feed();
  }

  feed() {
    this.stop();
    this.#timer = setTimeout(() => this.abort(new Refusal(504, "the coordinator has gone silent")), SILENCE);
  }

  stop() {
    clearTimeout(this.#timer);
  }
}

async function* messages(response, watchdog) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    watchdog.feed();
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

/** Now, and then every so many seconds while the tab is in view. */
export function repeat(seconds, signal, action) {
  const timer = setInterval(() => document.hidden || action(), seconds * 1000);
  signal.addEventListener("abort", () => clearInterval(timer));
  action();
}
