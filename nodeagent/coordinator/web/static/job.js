// One job.

import { explain, follow, isProxied, jobPath, now, post, repeat } from "./api.js";
import { fill, h } from "./dom.js";
import { commandLine, counted, duration, moment, plain, preciseDuration, ranges, sum } from "./format.js";
import { Logs } from "./logs.js";
import { badge, card, empty, jobAddress, loading, setTitle } from "./parts.js";
import { plots } from "./plots.js";
import { NODES_PER_PAGE, ranks } from "./ranks.js";

const PHASES = { queue: "Queue", prepare: "Code and venv", ray: "Starting Ray", workers: "Starting workers" };

export function show(signal, id) {
  const [head, failure, graphs, course, placement, dialog] = ["div", "div", "div", "div.pair", "div", "dialog"].map(
    (s) => h(s),
  );
  const logs = new Logs(signal);
  const readLog = (source) => logs.turnTo(source);
  const job = {};
  let limit = NODES_PER_PAGE;

  function draw() {
    if (!job.status) return;
    fill(
      head,
      heading(job, () => confirmCancel(dialog, job.status)),
    );
    fill(failure, firstFailure(job.status, job.own && readLog));
    fill(course, startUp(job), attempts(job.status));
  }

  function drawRanks() {
    fill(
      placement,
      ranks(job, job.own && readLog, limit, () => drawRanks((limit += NODES_PER_PAGE))),
    );
  }

  function update(message) {
    Object.assign(job, message);
    setTitle(job.status.name);
    draw();
    drawRanks();
    if (message.status || message.plots) fill(graphs, plots(job));
    if (message.status) logs.update(job);
  }

  setTitle(id);
  fill(head, loading());
  follow(jobPath(id), signal, update, (problem) => fill(head, h("h1", "That job cannot be shown"), empty(problem)));
  repeat(1, signal, draw);
  return h("div.stack.job-page", head, failure, graphs, course, placement, logs.element, dialog);
}

function heading({ status, own, dashboard }, cancel) {
  const live = ["queued", "preparing", "running"].includes(status.state);
  const ran = status.started_at && duration((status.ended_at ?? now()) - status.started_at);
  const facts = {
    Id: h("code", status.id),
    User: status.user,
    GPUs: status.gpu_count !== null && `${status.gpu_count}${status.simulated ? ", simulated" : ""}`,
    Submitted: moment(status.submitted_at),
    [status.ended_at ? "Ran for" : "Running for"]:
      ran && (status.time_limit ? `${ran} of ${duration(status.time_limit)}` : ran),
    "Exit code": status.exit_code !== null && `${status.exit_code}`,
    Priority: status.priority,
    Commit: status.git_commit && h("code", status.git_commit.slice(0, 8), status.git_dirty && " with changes"),
  };
  const hasDashboard = own && dashboard && status.state === "running";
  const link = h("a.button", { href: `${jobAddress(status.id)}/ray`, target: "_blank" }, "Ray dashboard ↗");
  return h(
    "div.about",
    h(
      "div.heading",
      h("h1", h("bdi", status.name), badge(status.state)),
      h(
        "div.actions",
        hasDashboard && isProxied() && link,
        own && live && h("button.button.danger", { onclick: cancel }, "Cancel job"),
      ),
    ),
    h("p.reason", status.reason.split("\n")[0]),
    h(
      "dl",
      Object.entries(facts).map(([name, value]) => (value ? h("div", h("dt", name), h("dd", value)) : null)),
    ),
    status.command.length > 0 &&
      h("pre.command", { tabindex: 0, "aria-label": "Command" }, plain(commandLine(status.command))),
    hasDashboard &&
      !isProxied() &&
      h("p.note", "For its Ray dashboard: ", h("code", `nodeagent forward ${status.id} 8265`)),
  );
}

function confirmCancel(dialog, status) {
  const problem = h("p.problem", { role: "alert" });
  const cancel = () =>
    post(jobPath(status.id, "/cancel")).then(
      () => dialog.close(),
      (error) => fill(problem, explain(error)),
    );
  dialog.ariaLabel = "Cancel the job";
  dialog.replaceChildren(
    h("h2", "Cancel ", h("bdi", status.name), "?"),
    h("p", `Job ${status.id}, of ${status.user}, will be stopped, and will not be tried again.`),
    problem,
    h(
      "div.actions",
      h("button.button", { autofocus: true, onclick: () => dialog.close() }, "Keep it"),
      h("button.button.danger.solid", { onclick: cancel }, "Cancel it"),
    ),
  );
  dialog.showModal();
}

/** Of the latest attempt that had one: a job that is being retried has none of its own. */
function firstFailure(status, readLog) {
  const attempt = status.attempts.findLast((each) => each.failure);
  const failure = status.failure ?? attempt?.failure;
  if (!failure) return null;
  const where = [
    failure.node,
    failure.gpus.length && `GPU ${ranges(failure.gpus)}`,
    attempt && `attempt ${attempt.number}`,
  ];
  const source = { attempt: attempt?.number, group: failure.group, rank: failure.rank };
  const section = card(
    "First failure",
    [
      h("span.aside", where.filter(Boolean).join(" · ")),
      readLog && attempt && h("button.button", { onclick: () => readLog(source) }, "Read its log"),
    ],
    h("p.message", plain(failure.message)),
    failure.last_lines && h("pre", { tabindex: 0 }, h("span", plain(failure.last_lines).trimEnd())),
    failure.hint && h("p.note", "Try: ", h("code", failure.hint)),
  );
  section.classList.add("failure");
  return section;
}

function startUp({ phases }) {
  if (!phases.length) return card("Start-up", null, empty("It was not recorded."));
  const lengths = phases.map(({ start, end }) => Math.max((end ?? now()) - start, 0));
  const row = ({ name, end, note }, n) =>
    h(
      "li.split",
      h("span", h(`span.dot.${name}`), PHASES[name], note && h("span.note", ` · ${note}`)),
      h("span", preciseDuration(lengths[n]), end === null && " so far"),
    );
  return card(
    "Start-up",
    h("span.aside", preciseDuration(sum(lengths))),
    h(
      "div.bar.phases",
      phases.map(({ name }, n) => h(`i.${name}`, { style: { "flex-grow": lengths[n] / sum(lengths) || 0 } })),
    ),
    h("ol.phases", phases.map(row)),
  );
}

function attempts(status) {
  const row = ({ number, nodes, reason, started_at, ended_at }) => {
    const time = started_at
      ? `${moment(started_at)}, for ${duration((ended_at ?? now()) - started_at)}`
      : "not started";
    const where = nodes.length > 3 ? counted(nodes.length, "node") : nodes.join(", ");
    return h(
      "li",
      h("div.split", h("span", h("b", `Attempt ${number}`), h("span.note", ` · ${where}`)), h("span", time)),
      h("div.reason", reason.split("\n")[0]),
    );
  };
  const list = status.attempts.length ? h("ol.list", status.attempts.toReversed().map(row)) : empty("None yet.");
  return card("Attempts", null, list);
}
