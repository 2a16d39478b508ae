"""A job, as Ray's client is shown it: its details and its log."""

import codecs
import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from nodeagent.coordinator import logs, views
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.store import Submission
from nodeagent.errors import NodeagentError
from nodeagent.model.status import JobState

_MAX_LOG_CHARACTERS = 32_000_000  # Ray's protocol has the whole log in one string, and so in our memory.
_ENDINGS = {JobState.SUCCEEDED: "SUCCEEDED", JobState.FAILED: "FAILED", JobState.CANCELLED: "STOPPED"}


def details(fleet: Fleet, submission: Submission, job: Job) -> dict[str, Any]:
    """Ray's JobDetails. This is the one place where the runtime_env, with its variables, is given back."""
    request = json.loads(submission.request)
    driver_failure = job.failure if job.failure and job.failure.rank is not None else None
    if job.state is not JobState.FAILED:
        error_type, exit_code = None, 0 if job.state is JobState.SUCCEEDED else None
    elif driver_failure:
        error_type, exit_code = "JOB_ENTRYPOINT_COMMAND_ERROR", driver_failure.exit_code
    else:
        error_type, exit_code = "JOB_SUPERVISOR_ACTOR_DIED" if job.started_at else "RUNTIME_ENV_SETUP_FAILURE", None
    return {
        "type": "SUBMISSION",
        "job_id": job.id,
        "submission_id": submission.id,
        "status": _ENDINGS.get(job.state, "RUNNING" if _has_started(job) else "PENDING"),
        "entrypoint": request["entrypoint"],
        "message": _message(fleet, job) + (f"\n{driver_failure.last_lines}".rstrip() if driver_failure else ""),
        "error_type": error_type,
        "start_time": round(job.submitted_at * 1000),
        "end_time": None if job.ended_at is None else round(job.ended_at * 1000),
        "metadata": request.get("metadata") or {},
        "runtime_env": request.get("runtime_env") or {},
        "driver_exit_code": exit_code,
    }


async def log_so_far(fleet: Fleet, job: Job) -> str:
    """Raises if a node is offline, as its silence would pass for an empty log."""
    text, dropped = "", False
    async with aclosing(_output(fleet, job, follow=False)) as output:
        async for piece in output:
            text += piece
            if len(text) > 2 * _MAX_LOG_CHARACTERS:
                text, dropped = text[-_MAX_LOG_CHARACTERS:], True
    if dropped or len(text) > _MAX_LOG_CHARACTERS:
        text = (
            _note(f"only the end of the log follows; `nodeagent logs {job.id}` has all") + text[-_MAX_LOG_CHARACTERS:]
        )
    return text + (_note(_message(fleet, job), after=text) if _needs_explaining(job) else "")


async def follow_log(fleet: Fleet, job_id: str) -> AsyncGenerator[str]:
    """Why the job waits, and then its output. This returns only once the job has ended."""
    said: list[str] = []
    async for job in fleet.watch(job_id):
        if _has_started(job) or job.state.ended:
            break
        news = [
            _message(fleet, job),
            *(f"{node.name}: {node.progress}" for node in views.detail(job, fleet.core).nodes if node.progress),
        ]
        for sentence in news:
            if sentence not in said:
                yield _note(sentence)
        said = news

    last = ""
    try:
        async with aclosing(_output(fleet, job, follow=True)) as output:
            async for last in output:
                yield last
    except NodeagentError as error:
        yield (last := _note(f"the log is incomplete: {error}", after=last))

    # The output ends before the nodes are clean. A client that asked now would see RUNNING, and take it for success.
    async for _ in fleet.watch(job_id):
        pass
    if _needs_explaining(job := fleet.job(job_id)):
        yield _note(_message(fleet, job), after=last)


async def _output(fleet: Fleet, job: Job, *, follow: bool) -> AsyncGenerator[str]:
    # One for each file, as a chunk can end in the middle of a character.
    decoders: dict[object, codecs.IncrementalDecoder] = defaultdict(
        lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )
    async with aclosing(logs.follow_retries(fleet, job) if follow else logs.read_logs(fleet, job.id)) as chunks:
        async for chunk in chunks:
            if text := decoders[chunk.node, chunk.rank].decode(chunk.data):
                yield text


def _has_started(job: Job) -> bool:
    return job.started_at is not None or job.state is JobState.RUNNING


def _needs_explaining(job: Job) -> bool:
    """Whether the driver's own output cannot tell what became of the job."""
    if job.failure:
        return job.failure.rank is None
    return not _has_started(job) and job.state is not JobState.SUCCEEDED


def _message(fleet: Fleet, job: Job) -> str:
    lines = [f"job {job.id} [{job.state}] {views.summary(job, fleet.core).reason}"]
    if job.failure and job.failure.rank is None:
        lines += [job.failure.last_lines.rstrip(), f"  try: {job.failure.hint}" if job.failure.hint else ""]
    return "\n".join(filter(None, lines))


def _note(sentence: str, after: str = "") -> str:
    """A line of ours among the job's."""
    line = f"nodeagent: {sentence}\n".encode(errors="replace").decode()
    return line if not after or after.endswith("\n") else f"\n{line}"
