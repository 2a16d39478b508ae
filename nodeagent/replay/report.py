"""What a replay comes to."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nodeagent.scheduler.replay import Run

LARGE_GPUS = 16
_DIGITS = 6  # Beyond them is only the noise of converting units.


@dataclass(frozen=True)
class Waits:
    """In the trace's unit."""

    jobs: int
    mean_wait: float
    p95_wait: float
    max_wait: float
    mean_wait_large: float | None
    gpu_time: float


@dataclass(frozen=True)
class Report(Waits):
    utilization: float  # Of all GPUs, from the first submission to the last end.
    makespan: float  # The length of that time.
    timed_out: int  # Jobs cut short at their limit.
    users: dict[str, Waits]  # The largest GPU time first. Empty if the trace names none.


def summarize(runs: Sequence[Run], capacity: int, unit_seconds: int) -> Report:
    by_user = defaultdict(list)
    for run in runs:
        by_user[run.job.user].append(run)
    users = {user: _waits(own, unit_seconds) for user, own in by_user.items()} if any(by_user) else {}
    makespan = max(run.end for run in runs) - min(run.job.submit for run in runs)
    return Report(
        **vars(_waits(runs, unit_seconds)),
        utilization=round(sum(map(gpu_seconds, runs)) / (capacity * makespan), _DIGITS) if makespan else 0.0,
        makespan=round(makespan / unit_seconds, _DIGITS),
        timed_out=sum(run.job.time_limit is not None and run.job.duration > run.job.time_limit for run in runs),
        users=dict(sorted(users.items(), key=lambda item: (-item[1].gpu_time, item[0]))),
    )


def gpu_seconds(run: Run) -> float:
    return run.job.gpus * (run.end - run.start)


def _waits(runs: Sequence[Run], unit_seconds: int) -> Waits:
    def in_unit(seconds: float) -> float:
        return round(seconds / unit_seconds, _DIGITS)

    waits = sorted(run.start - run.job.submit for run in runs)
    large = [run.start - run.job.submit for run in runs if run.job.gpus >= LARGE_GPUS]
    return Waits(
        jobs=len(waits),
        mean_wait=in_unit(sum(waits) / len(waits)),
        p95_wait=in_unit(waits[math.ceil(len(waits) * 95 / 100) - 1]),
        max_wait=in_unit(waits[-1]),
        mean_wait_large=in_unit(sum(large) / len(large)) if large else None,
        gpu_time=in_unit(sum(map(gpu_seconds, runs))),
    )
