"""Who held which GPUs, and when."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache

from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.store import Tenure
from nodeagent.coordinator.usage import tenures

_MAX_ENDED = 2000  # Attempts.
_BREATH = 100


@dataclass(frozen=True)
class Span:
    job: str
    name: str
    user: str
    gpus: dict[str, list[int]]  # By node.
    start: float = 0.0
    end: float = 0.0


@dataclass(frozen=True)
class Spans:
    start: float
    end: float
    spans: list[Span]
    left_out: int  # The earliest to end.


class Timeline:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._placement = lru_cache(maxsize=8 * _MAX_ENDED)(self._look_up)  # Reading a job takes long.

    async def of_last(self, seconds: float) -> Spans:
        now, count = time.time(), 0
        running: list[Tenure] = []
        ended: deque[Tenure] = deque(maxlen=_MAX_ENDED)
        for tenure in (each for each in tenures(self._fleet, now - seconds, now) if each.gpus):
            (running if tenure.ended_at >= now else ended).append(tenure)
            if (count := count + 1) % _BREATH == 0:
                await asyncio.sleep(0)
        spans: list[Span] = []
        for tenure in (*ended, *running):
            placement = self._placement(tenure.job_id, tenure.attempt_id)
            spans.append(replace(placement, start=tenure.started_at, end=min(tenure.ended_at, now)))
            if len(spans) % _BREATH == 0:
                await asyncio.sleep(0)
        return Spans(now - seconds, now, spans, count - len(spans))

    def _look_up(self, job_id: str, attempt_id: str) -> Span:
        job = self._fleet.job(job_id)
        nodes = next((attempt.nodes for attempt in job.attempts if attempt.id == attempt_id), {})
        gpus = {node: sorted({index for b in bundles for index in b.gpus}) for node, bundles in nodes.items()}
        return Span(job.id, job.spec.name, job.user, gpus)
