"""What keeps the page live. Each feed's first message is whole, and the others have only what has changed."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from nodeagent.coordinator import views
from nodeagent.coordinator.access import Caller
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.overview import Overviews
from nodeagent.coordinator.readings import STEP
from nodeagent.coordinator.web import job_facts
from nodeagent.model.overview import NodeRow
from nodeagent.model.status import JobStatus

_LOOK_INTERVAL = 2.0  # Seconds. Nothing announces a new reading, or a worker's exit.
_REST = 10  # Times as long as a look took: a very large job is looked at less often.


async def fleet_changes(overviews: Overviews, who: Caller) -> AsyncGenerator[dict[str, Any]]:
    sent: dict[str, Any] = {}
    rows: dict[str, NodeRow] = {}
    async with aclosing(overviews.watch()) as watched:
        async for overview in watched:
            changed = [row for row in overview.nodes if rows.get(row.name) != row]
            rows = {row.name: row for row in overview.nodes}
            state = {"user": who.name, "admin": who.is_admin, "names": list(rows)}
            state |= {"holders": overview.holders, "queue": overview.queue, "queued": overview.queued}
            yield {"time": time.time(), "rows": changed, **_news(state, sent)}


async def job_changes(fleet: Fleet, job_id: str, who: Caller) -> AsyncGenerator[dict[str, Any]]:
    sent: dict[str, Any] = {}
    plotted_at = 0.0
    while True:
        job, now, began = fleet.job(job_id), time.time(), time.monotonic()
        change = None if job.state.ended else fleet.next_change(job_id)
        state = {
            "user": who.name,
            "admin": who.is_admin,
            "own": who.may_enter(job),
            "status": as_shown(job, views.detail(job, fleet.core), who),
            "dashboard": bool(job.attempt and job.attempt.first.dashboard_port),
            "phases": job_facts.phases(job),
            "loads": job_facts.loads(fleet, job, now),
        }
        if now - plotted_at >= STEP / 2 or change is None:
            state["plots"], plotted_at = job_facts.plots(fleet, job, now), now
        cost = time.monotonic() - began
        if news := _news(state, sent):
            yield {"time": now, "done": change is None, **news}
        if change is None:
            return
        await asyncio.sleep(_REST * cost)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_INTERVAL):
                await change.wait()


def as_shown(job: Job, status: JobStatus, who: Caller) -> JobStatus:
    return status if who.may_enter(job) else views.for_others(status)


def _news(state: dict[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
    """What differs from `sent`, which it brings up to date."""
    news = {key: value for key, value in state.items() if key not in sent or sent[key] != value}
    sent.update(news)
    return news
