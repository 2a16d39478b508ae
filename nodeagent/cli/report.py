"""A job, in words."""

import shlex
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nodeagent.cli.common import marked, print_table, printable
from nodeagent.model.units import counted, format_duration

if TYPE_CHECKING:
    from nodeagent.model.status import AttemptStatus, Failure, JobStatus


def elapsed(job: "JobStatus | AttemptStatus") -> str | None:
    return None if job.started_at is None else format_duration(max((job.ended_at or time.time()) - job.started_at, 0))


def outcome(job: "JobStatus") -> str:
    """How it ended. A failure comes last, where the eye falls."""
    took = f" after {elapsed(job)}" if job.started_at else ""
    if job.id == job.array_id:
        return f"array {job.id} {job.state}{took}: {job.reason}"
    took += f", in attempt {job.attempt}" if len(job.attempts) > 1 else ""
    if job.failure:
        return f"job {job.id} failed{took}\n{failure(job.failure)}"
    return f"job {job.id} {job.reason if job.state == 'cancelled' else job.state}{took}"


def failure(first: "Failure") -> str:
    gpus = f", {'GPU' if len(first.gpus) == 1 else 'GPUs'} {','.join(map(str, first.gpus))}" if first.gpus else ""
    lines = [f"first failure, on {first.node}{gpus}: {first.message}"]
    lines += [textwrap.indent(first.last_lines, "  | ", lambda line: True)] if first.last_lines else []
    lines += [f"  try: {first.hint}"] if first.hint else []
    return printable("\n".join(lines))


def whereabouts(job: "JobStatus") -> Iterator[str]:
    """Where the job's files are, and how to get them."""
    places: dict[str, list[str]] = {}
    for node in job.nodes:
        if node.output_dir:
            places.setdefault(node.output_dir, []).append(node.name)
    for folder, nodes in list(places.items())[:4]:
        yield printable(f"outputs: {folder}" + (f" on {', '.join(nodes[:4])}" if len(places) > 1 else ""))
    if written := [name for node in job.nodes for name in node.written_files]:
        count = counted(sum(node.written_count for node in job.nodes), "file")
        names = list(dict.fromkeys(written))
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        yield printable(f"the job wrote {count} into its copy of the code: {listed}")
        for top in list(dict.fromkeys(map(_top_folder, names)))[:3]:
            # Not into the project: the folder may also hold the snapshot's files, and the user has gone on editing.
            yield printable(f"  fetch: nodeagent cp {shlex.quote(f'{job.id}:{top}')} {job.id}/")


def details(job: "JobStatus") -> Iterator[str]:
    yield f"{'array' if job.id == job.array_id else 'job'} {job.id} ({job.name}): {job.state}"
    yield failure(job.failure) if job.failure else printable(job.reason)
    facts = {
        "user": job.user,
        "command": printable(shlex.join(job.command)) or "none: a lasting Ray cluster",
        "git commit": job.git_commit and job.git_commit + (", with uncommitted edits" if job.git_dirty else ""),
        "submitted": _moment(job.submitted_at),
        "priority": f"{job.priority}, preemptible" if job.preemptible else job.priority,
        "position": job.position,
        "starts by": job.latest_start and _moment(job.latest_start),
        "array": None if job.array_index is None else f"{job.array_id}, index {job.array_index} of {job.array_size}",
        "run time": elapsed(job),
        "time limit": job.time_limit and format_duration(job.time_limit),
        "attempt": job.attempt,
        "GPUs": f"{job.gpu_count} (simulated)" if job.simulated else job.gpu_count,
        "exit code": job.exit_code,
    }
    yield ""
    yield from (f"{name:<11}{value}" for name, value in facts.items() if value is not None)
    yield from (printable(f"{node.name}: {node.progress}") for node in job.nodes if node.progress)
    yield from whereabouts(job)
    if kept := [node.kept_until for node in job.nodes if node.kept_until]:
        tense = "are" if min(kept) > time.time() else "were"
        yield f"its logs, and files other than outputs, {tense} kept until {_moment(min(kept))}"


def print_jobs(jobs: Sequence["JobStatus"]) -> None:
    """The columns about the queue appear only when a job has something to put there."""
    of_queue: dict[str, list[object]] = {
        "PRIORITY": [job.priority for job in jobs],
        "POSITION": [job.position for job in jobs],
        "STARTS BY": [job.latest_start and _moment(job.latest_start) for job in jobs],
    }
    columns: dict[str, Sequence[object]] = {
        "ID": [job.id for job in jobs],
        "NAME": [job.name for job in jobs],
        "USER": [job.user for job in jobs],
        "STATE": [job.state for job in jobs],
        "GPUS": [job.gpu_count and marked(str(job.gpu_count), job.simulated) for job in jobs],
        "TIME": [elapsed(job) for job in jobs],
        **{title: cells for title, cells in of_queue.items() if any(cells)},
        "REASON": [job.reason for job in jobs],
    }
    print_table(list(columns), zip(*columns.values(), strict=True))


def print_workers(job: "JobStatus") -> None:
    rows = [[w.group, w.rank, w.node, ",".join(map(str, w.gpus)) or None, w.pid, w.exit_code] for w in job.workers]
    first = 0 if len({worker.group for worker in job.workers}) > 1 else 1
    print_table(["GROUP", "RANK", "NODE", "GPUS", "PID", "EXIT"][first:], [row[first:] for row in rows])


def _moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def _top_folder(path: str) -> str:
    parts = path.split("/")
    return "/".join(parts[: parts.count("..") + 1])
