// The jobs: those that hold GPUs, the queue, and the latest to have ended.

import { get, now, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { duration, mean, moment, number } from "./format.js";
import { countOf, followFleet, heldBy, matcher } from "./model.js";
import { badge, card, empty, jobLink, loading, meter, more, searchBox, setTitle, table } from "./parts.js";

const PAGE = 50;

export function show(signal) {
  const lists = h("div.stack", loading());
  const search = searchBox("Filter by name, user or id", () => draw());
  const limits = { Running: PAGE, Queue: PAGE, Ended: PAGE };
  let fleet, held;
  let ended = [];

  function list(title, jobs, total, columns, cells) {
    const matches = matcher(search.value);
    const found = jobs.filter((job) => matches(job.name, job.user, job.id, job.state));
    const rows = found
      .slice(0, limits[title])
      .map((job) => [[jobLink(job), h("code.id", job.id)], job.user, ...cells(job)]);
    return card(
      title,
      h("span.aside", total > jobs.length ? `the first ${jobs.length} of ${number(total)}` : number(jobs.length)),
      rows.length ? table(["Job", "User", ...columns], rows) : empty(jobs.length ? "No job matches." : "None."),
      more(found.length - rows.length, () => draw((limits[title] += PAGE))),
    );
  }

  function running(job) {
    const gpus = held.get(job.id) ?? [];
    const idle = countOf(gpus, "idle");
    return [
      badge(job.state),
      [job.gpus, idle > 0 && h("b.idling", ` · ${idle} idle`)],
      meter(mean(gpus.map((gpu) => gpu.utilization))),
      meter(mean(gpus.map((gpu) => gpu.memory))),
      job.started_at ? duration(now() - job.started_at) : "–",
    ];
  }

  const reason = (job) => h("span.reason", job.reason.split("\n")[0]);
  const queued = (job) => [
    job.position ?? "–",
    job.gpu_count ?? "whole nodes",
    duration(now() - job.submitted_at),
    reason(job),
  ];
  const over = (job) => [
    badge(job.state),
    moment(job.ended_at),
    job.started_at ? duration(job.ended_at - job.started_at) : "–",
    reason(job),
  ];

  function draw() {
    if (!fleet) return;
    const holders = [...fleet.jobs.values()].sort((a, b) => b.gpus - a.gpus);
    fill(
      lists,
      list("Running", holders, 0, ["State", "GPUs", "Utilisation", "Memory", "Time"], running),
      list("Queue", fleet.queue, fleet.queued, ["Place", "GPUs", "Waited", "Reason"], queued),
      list("Ended", ended, 0, ["State", "Ended", "Ran for", "Reason"], over),
    );
  }

  setTitle("Jobs");
  followFleet(signal, (latest) => {
    [fleet, held] = [latest, heldBy(latest.nodes, (job) => job.id)];
    draw();
  });
  repeat(1, signal, draw);
  // The feed tells of any trouble.
  repeat(3, signal, () =>
    get("api/ended", signal).then(
      (jobs) => draw((ended = jobs)),
      () => {},
    ),
  );
  return h("div.stack.jobs", h("div.heading", h("h1", "Jobs"), search), lists);
}
