"""The whole fleet at a glance. One is made for all who are looking, and at most a tenth of the time goes on that."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from itertools import chain, islice

from nodeagent.coordinator import views
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.node import Node
from nodeagent.coordinator.readings import Readings
from nodeagent.model.overview import Holder, NodeRow, Overview
from nodeagent.model.status import JobState, JobStatus
from nodeagent.scheduler.explain import Explainer

QUEUE_SHOWN = 100
_INTERVAL = 1.0
_NODES_PER_BREATH = 100


class Overviews:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._making = fleet, asyncio.Lock()
        self._latest, self._good_until, self._rested_at = Overview(0), 0.0, 0.0

    async def latest(self) -> Overview:
        """The same object for as long as nothing in it has changed."""
        async with self._making:
            if (began := time.monotonic()) >= self._good_until:
                made = await self._make()
                self._latest = self._latest if replace(made, time=self._latest.time) == self._latest else made
                self._rested_at = began + 10 * (time.monotonic() - began)
                self._good_until = max(began + _INTERVAL / 2, self._rested_at)
        return self._latest

    async def catch_up(self) -> None:
        """After this, `latest` shows all that happened before the call."""
        async with self._making:
            self._good_until = self._rested_at
        await asyncio.sleep(self._good_until - time.monotonic())

    async def watch(self) -> AsyncGenerator[Overview]:
        last = None
        while True:
            if (overview := await self.latest()) is not last:
                yield (last := overview)
            await asyncio.sleep(_INTERVAL)

    async def _make(self) -> Overview:
        core, now, rows = self._fleet.core, time.time(), []
        hosts = core.scheduler.floor.hosts
        for count, name in enumerate(sorted(hosts, key=lambda name: hosts[name].order), start=1):
            rows.append(_row(core.nodes[name], self._fleet.readings, now))
            if count % _NODES_PER_BREATH == 0:
                await asyncio.sleep(0)
        holders = tuple(
            Holder(job.id, job.spec.name, job.user, job.state.value, job.attempt.gpu_count, job.attempt.started_at)
            for job in core.jobs.values()
            if job.attempt and not job.state.ended
        )
        queued = sum(job.state is JobState.QUEUED for job in core.jobs.values())
        return Overview(now, tuple(rows), holders, self._front(now), queued)

    def _front(self, now: float) -> tuple[JobStatus, ...]:
        """Those that are in line, and then those that wait for something else."""
        core, explainer = self._fleet.core, Explainer(self._fleet.core.scheduler, now)
        others = (job for job in core.jobs.values() if job.state is JobState.QUEUED and not job.may_start)
        front = islice(chain((core.jobs[request.id] for request in explainer.in_order()), others), QUEUE_SHOWN)
        return tuple(replace(views.for_others(views.summary(job, core, explainer)), command=()) for job in front)


def _row(node: Node, readings: Readings, now: float) -> NodeRow:
    gpus, name = node.gpus(), node.name
    points = [readings.latest(name, gpu.uuid, now) for gpu in gpus]
    running = (job for job in node.jobs.values() if job.state is JobState.RUNNING)
    since = {job.id: job.attempt.started_at or now for job in running if job.attempt}
    return NodeRow(
        name=name,
        state=node.state,
        reason=node.reason,
        model=gpus[0].model if gpus else "",
        simulated=node.inventory.simulated,
        indexes=tuple(gpu.index for gpu in gpus),
        states=tuple(gpu.state for gpu in gpus),
        holders=tuple(gpu.job or gpu.reason or "" for gpu in gpus),
        utilization=tuple(point[0] for point in points),
        memory=tuple(point[1] for point in points),
        idle=tuple(gpu.job in since and readings.is_idle(name, gpu.uuid, since[gpu.job], now) for gpu in gpus),
    )
