"""GPU time by user and period."""

import asyncio
import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise

from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.readings import QUARTER
from nodeagent.coordinator.store import Tenure
from nodeagent.errors import RefusedError
from nodeagent.model.overview import Usage

MAX_PERIODS = 4000
_BREATH = 2000


@dataclass
class _Sum:
    allocated: float = 0.0
    busy: float = 0.0
    jobs: set[str] = field(default_factory=set)


async def usage(fleet: Fleet, bounds: Sequence[float]) -> list[Usage]:
    ascending = all(map(math.isfinite, bounds)) and all(0 <= start < end for start, end in pairwise(bounds))
    if not (ascending and 1 < len(bounds) <= MAX_PERIODS + 1):
        raise RefusedError(f"usage takes 1 to {MAX_PERIODS} periods, one after another", hint="a later --since")
    sums: defaultdict[tuple[int, str], _Sum] = defaultdict(_Sum)
    for count, tenure in enumerate(tenures(fleet, bounds[0], bounds[-1]), start=1):
        for period, seconds in _overlaps(bounds, tenure.started_at, tenure.ended_at) if tenure.gpus else ():
            sums[period, tenure.user].allocated += tenure.gpus * seconds
            sums[period, tenure.user].jobs.add(tenure.job_id)
        if count % _BREATH == 0:
            await asyncio.sleep(0)
    now, unsaved = time.time(), [(*key, millis / 1000) for key, millis in fleet.readings.busy.items()]
    for user, quarter, busy in chain(unsaved, fleet.store.busy(int(bounds[0] // QUARTER))):
        start, end = quarter * QUARTER, min((quarter + 1) * QUARTER, max(now, quarter * QUARTER + 1))
        for period, seconds in _overlaps(bounds, start, end):
            if (period, user) in sums:
                sums[period, user].busy += busy * seconds / (end - start)
    return [
        Usage(
            user, bounds[n], bounds[n + 1], each.allocated / 3600, min(each.busy, each.allocated) / 3600, len(each.jobs)
        )
        for (n, user), each in sorted(sums.items())
    ]


def tenures(fleet: Fleet, start: float, end: float) -> Iterator[Tenure]:
    """The attempts that ran at some time between the two. Those that still do are given as ending now."""
    now, attempts = time.time(), [(job, job.attempt) for job in fleet.core.jobs.values() if job.attempt]
    running = {
        each.id: Tenure(each.id, job.id, job.user, each.gpu_count, each.started_at, now)
        for job, each in attempts
        if each.started_at and not each.ended_at
    }
    ended = (each for each in fleet.store.tenures(since=start) if each.attempt_id not in running)
    return (each for each in chain(running.values(), ended) if each.started_at < end)


def _overlaps(bounds: Sequence[float], start: float, end: float) -> Iterator[tuple[int, float]]:
    """Each period that has a part of the time, and how many seconds."""
    for period in range(max(bisect_right(bounds, start) - 1, 0), min(bisect_right(bounds, end), len(bounds) - 1)):
        if (seconds := min(end, bounds[period + 1]) - max(start, bounds[period])) > 0:
            yield period, seconds
