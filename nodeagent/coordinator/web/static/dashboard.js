// The way to a job's Ray dashboard: `nodeagent web` forwards a port to it, and this tab goes there.

import { explain, post } from "./api.js";
import { fill, h } from "./dom.js";
import { empty, setTitle } from "./parts.js";

export function show(signal, id) {
  const progress = empty("Connecting…");
  setTitle("Ray dashboard");
  post(`dashboards/${id}`).then(
    ({ url }) => signal.aborted || location.replace(url),
    (error) => fill(progress, explain(error)),
  );
  return h("div", h("h1", "Ray dashboard"), progress);
}
