"""Brings files, venv lists and check-ups from the nodes that hold them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.errors import NodeagentError, NotFoundError
from nodeagent.model.node import DoctorQuery, FilesQuery
from nodeagent.model.status import Finding, Severity, VenvStatus
from nodeagent.model.units import natural_order

T = TypeVar("T")

_PEERS = 16
_CHECK_UP_PATIENCE = 60.0


def attempt_of(job: Job, number: int | None) -> Attempt | None:
    """The one with that number, or else the latest."""
    if number is None:
        return job.attempts[-1] if job.attempts else None
    if not 0 < number <= len(job.attempts):
        raise NotFoundError(f"job {job.id} has no attempt {number}; it has had {len(job.attempts)}")
    return job.attempts[number - 1]


async def read_files(
    fleet: Fleet, name: str, path: str, only: str | None, number: int | None
) -> AsyncGenerator[tuple[str, bytes]]:
    """A tar archive from each node that has the path."""
    job = fleet.job(name)
    if (attempt := attempt_of(job, number)) is None:
        raise NotFoundError(f"job {job.id} has not run, so it has no files")
    if only is not None and only not in attempt.nodes:
        raise NotFoundError(f"job {job.id} did not run on {only}", hint=f"--node {attempt.bundles[0].node}")
    found, absent = False, []
    for node in [only] if only else attempt.nodes:
        sent = found and fleet.core.settings.output_root is not None
        query = FilesQuery(attempt.id, path, sent, attempt.report_of(node).output_dir)
        try:
            async with aclosing(fleet.links.ask(node, files=query)) as pieces:
                async for piece in pieces:
                    yield node, piece.data
            found = True
        except NotFoundError as error:
            absent.append(error)
    if not found:
        raise absent[0]


async def list_venvs(
    fleet: Fleet, user: str | None, nodes: Sequence[str] = (), *, prune: bool = False
) -> AsyncGenerator[VenvStatus]:
    """Of those nodes, or of all that are connected. With `prune`, the idle venvs, which are evicted."""
    names = {fleet.node(name).name for name in nodes} or fleet.links.connected

    async def of(node: str) -> AsyncGenerator[VenvStatus]:
        simulated = fleet.core.nodes[node].inventory.simulated
        async with aclosing(fleet.links.ask(node, prune=prune, user=user)) as pieces:
            async for piece in pieces:
                if piece.venv:
                    yield VenvStatus(node=node, simulated=simulated, **vars(piece.venv))

    async with aclosing(merged(map(of, sorted(names, key=natural_order)), at_once=True)) as venvs:
        async for venv in venvs:
            yield venv


async def diagnose(fleet: Fleet) -> AsyncGenerator[Finding]:
    """Each node tries the next few, in a ring: a large fleet's every pair would be a flood."""
    nodes = sorted(fleet.core.members, key=lambda node: natural_order(node.name))
    listening = [(node.name, at) for node in nodes if node.connected and (at := node.inventory.metrics_address)]

    async def of(number: int, name: str) -> AsyncGenerator[Finding]:
        ring = (listening[(number + step) % len(listening)] for step in range(min(len(listening), _PEERS + 1)))
        query = DoctorQuery({peer: at for peer, at in ring if peer != name})
        try:
            async with asyncio.timeout(_CHECK_UP_PATIENCE), aclosing(fleet.links.ask(name, doctor=query)) as pieces:
                findings = [replace(piece.finding, node=name) async for piece in pieces if piece.finding]
        except (NodeagentError, TimeoutError) as error:
            detail = error.message if isinstance(error, NodeagentError) else "its agent did not answer in time"
            findings = [Finding(name, "agent", Severity.FAILURE, detail, "there: journalctl -u nodeagent-agent")]
        too_old = Finding(name, "agent", Severity.WARNING, "it is too old to have the checks", "upgrade it")
        for finding in findings or [too_old]:
            yield finding

    async with aclosing(merged([of(n, node.name) for n, node in enumerate(nodes)], at_once=True)) as findings:
        async for finding in findings:
            yield finding


async def merged(streams: Iterable[AsyncGenerator[T]], *, at_once: bool) -> AsyncGenerator[T]:
    """Items from all streams, as they come or else in turn. An error in one is raised after the others have ended."""
    queue: asyncio.Queue[T | None] = asyncio.Queue(maxsize=8)
    errors: list[Exception] = []

    async def drain(*mine: AsyncGenerator[T]) -> None:
        for stream in mine:
            try:
                async with aclosing(stream):
                    async for item in stream:
                        await queue.put(item)
            except Exception as error:
                errors.append(error)
        await queue.put(None)

    tasks = [asyncio.create_task(work) for work in (map(drain, streams) if at_once else [drain(*streams)])]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                yield item
    finally:
        for task in tasks:
            task.cancel()
    if errors:
        raise errors[0]
