// The fleet, as its feed has told it so far.

import { follow } from "./api.js";

/** Calls `onChange` with {nodes, jobs, queue, queued}. A node is the same object until something of it changes. */
export function followFleet(signal, onChange) {
  const told = {};
  const nodes = new Map();
  follow("api/fleet", signal, (message) => {
    Object.assign(told, message);
    const jobs = new Map(told.holders.map((job) => [job.id, job]));
    for (const row of message.rows) nodes.set(row.name, withGpus(row, jobs));
    onChange({ nodes: told.names.map((name) => nodes.get(name)), jobs, queue: told.queue, queued: told.queued });
  });
}

function withGpus(row, jobs) {
  const gpus = row.indexes.map((index, n) => {
    const holder = row.holders[n];
    const job = jobs.get(holder) ?? (row.states[n] === "allocated" ? { id: holder, name: holder, user: "" } : null);
    const kind = kindOf(row, n);
    const reason = job ? "" : kind === "unavailable" ? row.reason : holder;
    return { index, kind, job, reason, utilization: row.utilization[n], memory: row.memory[n] };
  });
  return { name: row.name, state: row.state, reason: row.reason, model: row.model, simulated: row.simulated, gpus };
}

/** A GPU's state, but that one which no job could be given is not free, and that idle ones are a kind of their own. */
function kindOf(row, n) {
  if (row.idle[n]) return "idle";
  return row.states[n] === "free" && row.state !== "ready" ? "unavailable" : row.states[n];
}

/** The GPUs that jobs hold, by what `keyOf` makes of the job. */
export function heldBy(nodes, keyOf) {
  const held = nodes.flatMap((node) => node.gpus).filter((gpu) => gpu.job);
  return Map.groupBy(held, (gpu) => keyOf(gpu.job));
}

export const countOf = (gpus, ...kinds) => gpus.filter((gpu) => kinds.includes(gpu.kind)).length;

/** Whether each word of `query` is in one of the texts. */
export function matcher(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return (...texts) => words.every((word) => texts.some((text) => text?.toLowerCase().includes(word)));
}
