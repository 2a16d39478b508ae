"""What a job's page shows beyond its status."""

from dataclasses import dataclass

from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.readings import STEP, STEPS
from nodeagent.model.overview import UNKNOWN
from nodeagent.model.units import counted

_PLOTTED_GPUS = 64  # Of each attempt, spread evenly over it.

Spread = tuple[int, int, int]  # The least, the mean and the most, in percent.


@dataclass(frozen=True)
class Phase:
    name: str
    start: float
    end: float | None  # None while it lasts.
    note: str = ""


@dataclass(frozen=True)
class Plots:
    """A point for each `step` seconds, of which the last is at `end`."""

    end: float
    step: int
    utilization: list[Spread | None]
    memory: list[Spread | None]
    sampled: int | None  # How many GPUs, if not all.


def phases(job: Job) -> list[Phase]:
    """The latest attempt's way from the queue to its first worker, as far as it has come."""
    attempt = job.attempt
    queued_at = (job.past[-1].ended_at if job.past else None) or job.submitted_at
    if attempt is None:
        return [Phase("queue", queued_at, job.ended_at)]
    if attempt.placed_at is None:  # By a release that did not record it.
        return []
    ends = {"queue": attempt.placed_at, "prepare": attempt.prepared_at}
    ends |= {"ray": attempt.joined_at} if job.spec.ray else {}
    ends |= {} if job.spec.cluster else {"workers": attempt.started_at}
    found, start = [], queued_at
    for name, end in ends.items():
        found.append(Phase(name, start, end or attempt.ended_at, _venvs(job, attempt) if name == "prepare" else ""))
        if end is None:
            break
        start = end
    return found


def _venvs(job: Job, attempt: Attempt) -> str:
    if built := sum(report.venv_built for report in attempt.reports.values()):
        return f"built the venv on {built} of {counted(len(attempt.nodes), 'node')}"
    cached = attempt.launched and any(group.venv.needs_building for group in job.spec.groups)
    return "the venv was cached" if cached else ""


def loads(fleet: Fleet, job: Job, now: float) -> dict[str, dict[int, tuple[int, int, bool]]]:
    """By node and index: the utilisation and memory of each GPU that the job holds, and whether it is idle."""
    found: dict[str, dict[int, tuple[int, int, bool]]] = {}
    if job.attempt and not job.state.ended:
        for (node, uuid), index in _gpus(job.attempt).items():
            idle = fleet.readings.is_idle(node, uuid, job.attempt.started_at or now, now)
            found.setdefault(node, {})[index] = (*fleet.readings.latest(node, uuid, now), idle)
    return found


def plots(fleet: Fleet, job: Job, now: float) -> Plots:
    """Of each GPU, only the time for which the job held it."""
    first, sampled = int(now // STEP) - STEPS + 1, None
    utilization: list[list[int]] = [[] for _ in range(STEPS)]
    memory: list[list[int]] = [[] for _ in range(STEPS)]
    for attempt in job.attempts:
        start, end = attempt.started_at, attempt.ended_at or now
        if start is None or not (steps := range(max(int(start // STEP) - first, 0), int(end // STEP) - first + 1)):
            continue
        if len(gpus := list(_gpus(attempt))) > _PLOTTED_GPUS:
            gpus, sampled = [gpus[n * len(gpus) // _PLOTTED_GPUS] for n in range(_PLOTTED_GPUS)], _PLOTTED_GPUS
        for node, uuid in gpus:
            history = fleet.readings.history(node, uuid, now)
            for step in steps[: STEPS - steps.start]:
                utilization[step].append(history[step][0])
                memory[step].append(history[step][1])
    return Plots(now // STEP * STEP, STEP, list(map(_spread, utilization)), list(map(_spread, memory)), sampled)


def _gpus(attempt: Attempt) -> dict[tuple[str, str], int]:
    return {(b.node, uuid): index for b in attempt.bundles for uuid, index in zip(b.gpu_uuids, b.gpus, strict=True)}


def _spread(readings: list[int]) -> Spread | None:
    known = [each for each in readings if each != UNKNOWN]
    return (min(known), round(sum(known) / len(known)), max(known)) if known else None
