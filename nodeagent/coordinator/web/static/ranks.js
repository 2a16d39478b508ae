// A job's ranks, on their nodes.

import { h } from "./dom.js";
import { counted, mean, ranges } from "./format.js";
import { card, meter, more, table } from "./parts.js";

export const NODES_PER_PAGE = 16;

export const hasGroups = (status) => status.workers.some((worker) => worker.group !== status.workers[0].group);

/** `readLog` is false for another's job. */
export function ranks({ status, loads }, readLog, limit, showMore) {
  if (!status.nodes.length) return null;
  const byNode = Map.groupBy(status.workers, (worker) => worker.node);
  const grouped = hasGroups(status);
  const holds = Object.keys(loads).length > 0;

  function chip({ group, rank, gpus, pid, exit_code }) {
    const blamed = status.failure?.rank === rank && (!grouped || status.failure.group === group);
    const [kind, mark] = blamed
      ? ["failed", " ✕"]
      : exit_code === 0
        ? ["succeeded", " ✓"]
        : exit_code
          ? ["cancelled", " –"]
          : ["running", ""];
    const state = exit_code !== null ? `exited with ${exit_code}` : pid ? `pid ${pid}` : "not started";
    const lines = [
      `${grouped ? `${group}, rank` : "Rank"} ${rank}`,
      gpus.length ? `GPU ${ranges(gpus)}` : "no GPU",
      state,
    ];
    const onclick = readLog ? () => readLog({ attempt: status.attempt, group: grouped ? group : null, rank }) : null;
    const attributes = {
      "aria-label": lines.join(", "),
      "data-tip": lines.join("\n"),
      "aria-disabled": `${!readLog}`,
      onclick,
    };
    return h(`button.rank.${kind}`, attributes, grouped && `${group} `, rank, mark);
  }

  function row(node) {
    const own = Object.values(loads[node.name] ?? {});
    const idle = own.filter(([, , isIdle]) => isIdle).length;
    const note = node.unreachable ? "unreachable" : status.state === "preparing" && node.progress;
    return [
      [h("span.name", node.name), note && h("div.note", note)],
      h("div.ranks", (byNode.get(node.name) ?? []).map(chip)),
      [ranges(node.gpus) || "none", idle > 0 && h("b.idling", ` · ${idle} idle`)],
      ...(holds ? [0, 1].map((which) => meter(mean(own.map((load) => load[which])))) : []),
    ];
  }

  return card(
    "Ranks",
    h("span.aside", `${counted(status.workers.length, "rank")} on ${counted(status.nodes.length, "node")}`),
    table(
      ["Node", "Ranks", "GPUs", ...(holds ? ["Utilisation", "Memory"] : [])],
      status.nodes.slice(0, limit).map(row),
    ),
    more(status.nodes.length - limit, showMore),
  );
}
