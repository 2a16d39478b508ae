"""Checks what users ask of a job or a node that exists, and passes it to the core."""

import asyncio
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import IO

from nodeagent.coordinator import events
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.node import Drain, Node
from nodeagent.coordinator.store import DATABASE, back_up
from nodeagent.errors import RefusedError
from nodeagent.model.spec import MAX_SECONDS, validate_priority, validate_seconds
from nodeagent.scheduler.limits import check_limits

BACKUP_PREFIX = "backup-in-progress-"
_MAX_NOTE = 200


def update(fleet: Fleet, request: events.UpdateRequested, limited: bool) -> None:
    """Of a job or an array. The owner's limits hold if it is `limited`."""
    validate_seconds(request.time_limit, "--time")
    validate_priority(request.priority or 0)
    if not (jobs := fleet.core.named(request.job_id)):
        raise RefusedError(f"job {request.job_id} has already ended")
    if limited:
        check_limits(
            jobs[0].user, fleet.core.settings.policy.limits(jobs[0].user), request.priority, request.time_limit
        )
    if request.time_limit and all(job.failure and job.failure.code == "time_limit" for job in jobs):
        raise RefusedError(f"job {request.job_id} has already run out of time, and is stopping")
    for job in (job for job in jobs if job.held and request.release):
        if job.attempt:
            raise RefusedError(f"job {job.id} is not in the queue: its nodes have yet to say what became of it")
        if strays := fleet.core.strays_of(job.id):
            raise RefusedError(f"job {job.id} is running on {strays[0][0].name}, where it started after the backup")
    fleet.command(request)


def drain(fleet: Fleet, name: str, gpu: str | None, user: str, note: str, deadline: float | None) -> Node:
    node = fleet.node(name)
    if len(note) > _MAX_NOTE or not note.isprintable():
        raise RefusedError(f"a drain's reason is at most {_MAX_NOTE} printable characters")
    if deadline is not None and not 0 <= deadline <= MAX_SECONDS:
        raise RefusedError("--deadline must be between 0s and 366d")
    reason = f"drained by {user}" + (f": {note}" if note else "")
    uuid, due = None if gpu is None else node.uuid_of(gpu), None if deadline is None else time.time() + deadline
    fleet.command(events.DrainRequested(node.name, Drain(reason, uuid, due)))
    return node


def resume(fleet: Fleet, name: str, gpu: str | None) -> Node:
    node = fleet.node(name)
    fleet.command(events.ResumeRequested(node.name, None if gpu is None else node.uuid_of(gpu)))
    return node


def forget(fleet: Fleet, name: str, user: str) -> None:
    if name in fleet.core.nodes and fleet.core.nodes[name].record.forgotten:
        return  # The call is safe to repeat.
    if fleet.node(name).connected:
        raise RefusedError(f"{name} is connected, so it is not dead", hint=f"nodeagent drain {name} --deadline 0s")
    fleet.command(events.ForgetRequested(name, user))


async def backup(fleet: Fleet) -> IO[bytes]:
    """A copy of the database that has no name on the disk any more."""
    try:
        with tempfile.TemporaryDirectory(prefix=BACKUP_PREFIX, dir=fleet.store.path.parent) as folder:
            await asyncio.to_thread(back_up, fleet.store.path, copy := Path(folder, DATABASE))
            return copy.open("rb")
    except (OSError, sqlite3.Error) as error:
        raise RefusedError(f"the coordinator cannot copy its database: {error}") from None
