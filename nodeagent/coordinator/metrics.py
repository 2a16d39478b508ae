"""The coordinator's metrics, and the list of agents for Prometheus to scrape. Neither touches the database."""

import time
from collections import Counter
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import Metric

from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.node import Node
from nodeagent.coordinator.start_ups import StartUps, queued_at
from nodeagent.metrics import CONTENT_TYPE, Series, gauge, render
from nodeagent.model.status import GpuState, JobState, NodeState


def routes(fleet: Fleet) -> list[web.RouteDef]:
    """Call it once, at the start: it counts from then on."""
    start_ups = StartUps(fleet.core.jobs.values())
    fleet.on_job_saved.append(lambda job: start_ups.observe(job, time.time()))

    async def metrics(request: web.Request) -> web.Response:
        families = [*_families(fleet, time.time()), *start_ups.families(node.name for node in fleet.core.members)]
        return web.Response(body=render(families), headers={"Content-Type": CONTENT_TYPE})

    async def discovery(request: web.Request) -> web.Response:
        """An unreachable agent stays listed, so that `up` reads 0 for it. It is the same instance on any port."""
        addresses = {node.name: node.inventory.metrics_address for node in fleet.core.members}
        groups = [{"targets": [at], "labels": {"instance": name}} for name, at in addresses.items() if at]
        return web.json_response(groups)

    return [web.get("/metrics", metrics), web.get("/discovery", discovery)]


def _families(fleet: Fleet, now: float) -> Iterator[Metric]:
    nodes, jobs = fleet.core.members, fleet.core.jobs.values()
    yield gauge(
        "nodeagent_node_state",
        "1 for the state that the node is in, and 0 for the others.",
        (({"node": node.name, "state": state}, node.state is state) for node in nodes for state in NodeState),
    )
    yield gauge(
        "nodeagent_node_gpus",
        "The node's GPUs in each state.",
        (series for node in nodes for series in _gpus_by_state(node)),
    )
    states = Counter(job.state for job in jobs)
    yield gauge(
        "nodeagent_jobs",
        "The jobs in each state that comes before their end.",
        (({"state": state}, states[state]) for state in JobState if not state.ended),
    )
    oldest = min((queued_at(job) for job in jobs if job.state is JobState.QUEUED), default=now)
    yield gauge(
        "nodeagent_queue_oldest_wait_seconds",
        "The longest that a job now queued has waited, or 0 if there is none.",
        [({}, max(now - oldest, 0.0))],
    )
    yield gauge(
        "nodeagent_coordinator_database_writable",
        "0 while decisions cannot be saved, and nothing new starts.",
        [({}, fleet.unsaved is None)],
    )


def _gpus_by_state(node: Node) -> Series:
    states = Counter(gpu.state for gpu in node.gpus())
    return (({"node": node.name, "state": state}, states[state]) for state in GpuState)
