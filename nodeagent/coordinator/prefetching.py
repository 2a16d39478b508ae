"""A user's request to prefetch venvs, for as long as they listen."""

import asyncio
import os
from collections.abc import AsyncGenerator, Mapping, Sequence

from nodeagent.coordinator.events import PrefetchRequested, PrefetchWithdrawn
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.prefetch import Prefetch
from nodeagent.errors import RefusedError
from nodeagent.model.attempt import Phase
from nodeagent.model.spec import MAX_VENVS, JobSpec, validate
from nodeagent.model.status import PrefetchState, PrefetchStatus
from nodeagent.model.units import natural_order

_UNDER_WAY = (PrefetchState.WAITING, PrefetchState.BUILDING)


async def prefetch_venvs(
    fleet: Fleet, specs: Sequence[JobSpec], secrets: Mapping[str, str], chosen: Sequence[str], user: str
) -> AsyncGenerator[PrefetchStatus]:
    if not 0 < len(specs) <= MAX_VENVS:
        raise RefusedError(f"a prefetch builds 1 to {MAX_VENVS} venvs, not {len(specs)}")
    for spec in specs:
        validate(spec, secrets)
        fleet.require_snapshot(spec)
    nodes = _nodes(fleet, chosen)
    prefetches = [Prefetch(os.urandom(8).hex(), spec, nodes, secrets, user) for spec in specs]
    for prefetch in prefetches:
        fleet.handle(PrefetchRequested(prefetch))
    sent: dict[tuple[str, str], PrefetchStatus] = {}
    changes: list[asyncio.Task[object]] = []
    try:
        while True:
            changes = [asyncio.create_task(fleet.next_change(prefetch.id).wait()) for prefetch in prefetches]
            now = {(each.id, node): _status(fleet, each, node) for each in prefetches for node in nodes}
            for key, status in now.items():
                if sent.get(key) != status:
                    yield status
            sent = now
            if not any(status.state in _UNDER_WAY for status in now.values()):
                return
            for waiting in (await asyncio.wait(changes, return_when=asyncio.FIRST_COMPLETED))[1]:
                waiting.cancel()
    finally:
        for prefetch in prefetches:
            fleet.handle(PrefetchWithdrawn(prefetch.id))  # Its announcement ends the last waits too.


def _nodes(fleet: Fleet, chosen: Sequence[str]) -> tuple[str, ...]:
    if not (known := fleet.core.members):
        raise RefusedError("no node has joined the fleet", hint="--here")
    return tuple(sorted({node.name for node in [*map(fleet.node, chosen)] or known}, key=natural_order))


def _status(fleet: Fleet, prefetch: Prefetch, node: str) -> PrefetchStatus:
    report = prefetch.reports.get(node)
    if report and report.phase is Phase.ENDED and report.failure:
        state, reason = PrefetchState.FAILED, str(RefusedError(report.failure.message, report.failure.hint))
    elif report and report.phase is Phase.ENDED:
        state, reason = PrefetchState.BUILT if report.venv_built else PrefetchState.CACHED, None
    elif not fleet.core.nodes[node].connected:
        state, reason = PrefetchState.FAILED, "the node is offline"
    elif report and report.progress:
        state, reason = PrefetchState.BUILDING, report.progress
    else:
        state, reason = PrefetchState.WAITING, None
    return PrefetchStatus(node, str(prefetch.spec.group.venv), state, reason)
