"""A job, as users are shown it. Secrets, variables and tokens have no way in."""

import time
from dataclasses import replace

from nodeagent.coordinator import ranks
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.core import Core
from nodeagent.coordinator.job import Job
from nodeagent.model.status import AttemptStatus, Failure, JobNode, JobState, JobStatus, Reason


def summary(job: Job, core: Core) -> JobStatus:
    attempt, shape, reason = _shown(job), job.spec.group.shape, _reason(job, core)
    asked = None if shape.gpus is None else shape.gpus * shape.bundles
    return JobStatus(
        id=job.id,
        name=job.spec.name,
        user=job.user,
        state=job.state,
        reason=reason.text,
        reason_code=reason.code,
        command=job.spec.group.command,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        exit_code=job.exit_code,
        attempt=len(job.attempts) or None,
        gpu_count=attempt.gpu_count if attempt else asked,
        simulated=attempt is not None and attempt.simulated,
        git_commit=job.spec.code.git_commit,
        git_dirty=job.spec.code.git_dirty,
        failure=job.failure,
        time_limit=job.spec.time_limit,
    )


def detail(job: Job, core: Core) -> JobStatus:
    status = replace(summary(job, core), attempts=tuple(_attempt(job, attempt) for attempt in job.attempts))
    if (attempt := _shown(job)) is None:
        return status
    silent = set(_silent(job, core))
    nodes = tuple(_node(attempt, name, name in silent) for name in attempt.nodes)
    return replace(status, workers=ranks.workers(job.spec, attempt), nodes=nodes)


def for_others(status: JobStatus) -> JobStatus:
    """Without what comes from the job's output or its files."""

    def bare(failure: Failure | None) -> Failure | None:
        return failure and replace(failure, message=_first_line(failure.message), last_lines="")

    return replace(
        status,
        reason=_first_line(status.reason),
        failure=bare(status.failure),
        nodes=tuple(replace(node, progress=None, written_files=()) for node in status.nodes),
        attempts=tuple(replace(a, reason=_first_line(a.reason), failure=bare(a.failure)) for a in status.attempts),
    )


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _shown(job: Job) -> Attempt | None:
    """A job that waits for a retry holds nothing, and is shown with nothing."""
    return job.attempts[-1] if job.attempts and job.state is not JobState.QUEUED else None


def _silent(job: Job, core: Core) -> list[str]:
    if job.attempt is None or job.state.ended:
        return []
    return [name for name in job.attempt.awaited() if not core.nodes[name].connected]


def _reason(job: Job, core: Core) -> Reason:
    if job.state is JobState.QUEUED and job.held:
        if strays := core.strays_of(job.id):
            return Reason("held", f"held: it started after the backup, and is running on {strays[0][0].name}")
        text = f"held: it was restored from a backup, and may have run since; `update {job.id} --release` starts it"
        return Reason("held", text)
    if job.retry_at is not None and (last := job.past[-1].reason):
        due = time.strftime("%H:%M:%S %Z", time.localtime(job.retry_at))
        return Reason("backing_off", f"waiting until {due} to try again: {last.text}")
    if silent := _silent(job, core):
        return replace(job.reason, text=f"{job.reason.text}; no word from {_listed(silent)}, unreachable")
    if job.state.ended and job.attempt and job.attempt.launched and job.attempt.written_off:
        left = f"whatever was left on {_listed(list(job.attempt.written_off))} is stopped when it returns"
        return replace(job.reason, text=f"{job.reason.text}; {left}")
    return job.reason


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more nodes"


def _attempt(job: Job, attempt: Attempt) -> AttemptStatus:
    reason, nodes = attempt.reason or job.reason, tuple(attempt.nodes)
    return AttemptStatus(
        attempt.number, nodes, reason.text, reason.code, attempt.started_at, attempt.ended_at, attempt.failure
    )


def _node(attempt: Attempt, name: str, unreachable: bool) -> JobNode:
    report = attempt.report_of(name)
    return JobNode(
        name=name,
        gpus=tuple(sorted({index for bundle in attempt.nodes[name] for index in bundle.gpus})),
        progress=report.progress,
        venv_built=report.venv_built,
        output_dir=report.output_dir,
        written_files=report.written_files,
        written_count=report.written_count,
        kept_until=report.kept_until,
        unreachable=unreachable,
    )
