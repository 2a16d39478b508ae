"""Turns what a user sends into jobs that are on disk, or refuses it."""

import logging
import secrets
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import replace

from nodeagent.coordinator import arrays, events
from nodeagent.coordinator.arrays import JobArray, Member
from nodeagent.coordinator.chains import let_down
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.gate import check_job
from nodeagent.coordinator.job import Job
from nodeagent.errors import RefusedError
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import JobState

log = logging.getLogger(__name__)

_LETTERS = "abcdefghjkmnpqrstuvwxyz"  # None that reads like a digit.


def draft(fleet: Fleet, user: str, spec: JobSpec, job_secrets: Mapping[str, str]) -> Job:
    """The job that the spec would make, with no id yet. It has already ended if what it is to follow has failed."""
    spec = check_job(fleet.core, user, spec, job_secrets)
    fleet.require_space()
    after, after_any = (
        [fleet.find(name, user) for name in dict.fromkeys(names)] for names in (spec.after, spec.after_any)
    )
    spec = replace(spec, after=tuple(each.id for each in after), after_any=tuple(each.id for each in after_any))
    job = Job("", "", user, spec, time.time())
    job.awaits = tuple(dict.fromkeys(each.id for each in after + after_any if not each.state.ended))
    for member in (member for each in after for member in _members(each)):
        if member.state in (JobState.FAILED, JobState.CANCELLED):
            job.cancel(let_down(member.id, member.state), job.submitted_at)
    return job


def submit(fleet: Fleet, request_id: str, user: str, spec: JobSpec, job_secrets: Mapping[str, str]) -> Job:
    """Returns the job, or an array's first."""
    if earlier := fleet.store.job_by_request(request_id):
        if earlier.user != user:
            raise RefusedError("request_id is another user's")
        return fleet.job(earlier.id)
    job = draft(fleet, user, spec, job_secrets)
    _require_room(fleet, user, spec.array.size if spec.array else 1)
    fleet.require_snapshot(spec)
    job.id, job.request_id = _new_id(fleet), request_id
    batch = [events.Submitted(each, job_secrets) for each in arrays.expand(job)]
    for entry in batch if spec.ray and not (spec.outside_head or job.state.ended) else ():
        entry.job.ray_token = secrets.token_hex(32)
    try:
        fleet.store.save((), batch)
    except (sqlite3.Error, OSError) as error:
        raise RefusedError(f"the coordinator cannot write its database: {error}") from None
    log.info("job %s [%s] submitted by %s", job.id, job.state, user)
    if not job.state.ended:
        fleet.handle(events.ArraySubmitted(tuple(batch)) if spec.array else batch[0])
    return batch[0].job


def _members(found: Job | JobArray) -> list[Member]:
    return found.members if isinstance(found, JobArray) else [arrays.member(found)]


def _require_room(fleet: Fleet, user: str, more: int) -> None:
    have, most = fleet.core.job_counts[user], fleet.core.settings.max_jobs_per_user
    if have + more > most:
        limit = (
            "which is the fleet's limit" if have == most else f"and {more} more are over the fleet's limit of {most}"
        )
        message = f"{user} already has {have} jobs that have not ended, {limit}"
        raise RefusedError(message, hint="a higher max_jobs_per_user under [coordinator]")


def _new_id(fleet: Fleet) -> str:
    """Random, because ids name output folders, which outlive databases and are shared by embedded runs."""
    while True:
        job_id = secrets.choice(_LETTERS) + "".join(secrets.choice(_LETTERS + "23456789") for _ in range(7))
        if not (fleet.store.job_by_id(job_id) or fleet.store.job_by_id(f"{job_id}_0")):
            return job_id
