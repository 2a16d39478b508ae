"""A job, as users are shown it. Secrets, variables and tokens have no way in."""

import time
from dataclasses import replace

from nodeagent.coordinator import ranks
from nodeagent.coordinator.arrays import index_of
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.core import Core
from nodeagent.coordinator.job import Job
from nodeagent.model.status import AttemptStatus, Failure, Forecast, JobNode, JobState, JobStatus, Reason
from nodeagent.model.units import listed
from nodeagent.scheduler.explain import Explainer, Waiting


def summary(job: Job, core: Core, explainer: Explainer | None = None) -> JobStatus:
    """A listing passes one explainer for all its jobs."""
    attempt, request = _shown(job), core.scheduler.queue.requests.get(job.id)
    waiting = request and (explainer or Explainer(core.scheduler, time.time())).waiting(request)
    reason = _in_line(job, waiting) if waiting else _reason(job, core)
    shapes = [group.shape for group in job.spec.groups if group.colocate is None]
    asked = None if any(s.gpus is None for s in shapes) else sum((s.gpus or 0) * s.bundles for s in shapes)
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
        priority=job.spec.priority,
        preemptible=job.spec.preemptible,
        position=waiting.position if waiting else None,
        latest_start=waiting.latest_start if waiting else None,
        array_id=job.array_id,
        array_index=index_of(job),
        array_size=job.spec.array.size if job.spec.array else None,
    )


def forecast(job: Job, core: Core) -> Forecast:
    if job.state.ended or job.awaits:
        return Forecast(f"it would be {_reason(job, core).text}")
    reason, bundles = Explainer(core.scheduler, time.time()).forecast(core.line.request(job))
    gpus: dict[str, set[int]] = {}
    for bundle in bundles:
        gpus.setdefault(bundle.node, set()).update(bundle.gpus)
    return Forecast(reason, tuple(JobNode(node, tuple(sorted(indexes))) for node, indexes in gpus.items()))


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


def _in_line(job: Job, waiting: Waiting) -> Reason:
    text = waiting.reason.text
    text += f"; it starts by {_moment(waiting.latest_start)}" if waiting.latest_start else ""
    text += f"; it was {last.text}" if job.past and job.past[-1].preempted and (last := job.past[-1].reason) else ""
    return replace(waiting.reason, text=text)


def _moment(when: float) -> str:
    return time.strftime("%H:%M:%S %Z" if when < time.time() + 43_200 else "%Y-%m-%d %H:%M %Z", time.localtime(when))


def _reason(job: Job, core: Core) -> Reason:
    if job.state is JobState.QUEUED and job.held:
        if strays := core.strays_of(job.id):
            return Reason("held", f"held: it started after the backup, and is running on {strays[0][0].name}")
        text = f"held: it was restored from a backup, and may have run since; `update {job.id} --release` starts it"
        return Reason("held", text)
    if job.retry_at is not None and (last := job.past[-1].reason):
        return Reason("backing_off", f"waiting until {_moment(job.retry_at)} to try again: {last.text}")
    if job.state is JobState.QUEUED and job.awaits:
        events = [f"{name} to {'succeed' if name in job.spec.after else 'end'}" for name in job.awaits]
        return Reason("dependency", f"waiting for {listed(events)}")
    if silent := _silent(job, core):
        return replace(job.reason, text=f"{job.reason.text}; no word from {listed(silent)}, unreachable")
    if job.state.ended and job.attempt and job.attempt.launched and job.attempt.written_off:
        left = f"whatever was left on {listed(job.attempt.written_off)} is stopped when it returns"
        return replace(job.reason, text=f"{job.reason.text}; {left}")
    return job.reason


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
