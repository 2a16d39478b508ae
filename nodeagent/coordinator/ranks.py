"""An attempt's workers, by group and rank. Nodes number them through the whole job; users, within each group."""

from dataclasses import replace

from nodeagent.coordinator.attempt import Attempt
from nodeagent.model.attempt import WorkerReport
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import Failure, WorkerStatus


def workers(spec: JobSpec, attempt: Attempt) -> tuple[WorkerStatus, ...]:
    seen = {worker.rank: worker for report in attempt.reports.values() for worker in report.workers}
    return tuple(
        WorkerStatus(
            spec.groups[bundle.group].name,
            worker.rank - attempt.spans[bundle.group].first_rank,
            bundle.node,
            bundle.gpus,
            worker.pid,
            worker.exit_code,
        )
        for bundle in attempt.bundles
        for worker in (seen.get(rank) or WorkerReport(rank) for rank in bundle.ranks)
    )


def of_group(spec: JobSpec, attempt: Attempt, name: str | None) -> range:
    """The nodes' numbers for a group's workers. None is the first group, and one that the job lacks has none."""
    spans = zip(spec.groups, attempt.spans, strict=True)
    return next((span.ranks for group, span in spans if name in (None, group.name)), range(0))


def within_group(spec: JobSpec, attempt: Attempt, rank: int | None) -> tuple[str | None, int | None]:
    """The group and the rank that users know a node's number by. A job's only group goes unnamed."""
    if rank is not None and len(spec.groups) > 1:
        for group, span in zip(spec.groups, attempt.spans, strict=True):
            if rank in span.ranks:
                return group.name, rank - span.first_rank
    return None, rank


def for_users(spec: JobSpec, attempt: Attempt, failure: Failure) -> Failure:
    group, rank = within_group(spec, attempt, failure.rank)
    return replace(failure, group=group, rank=rank)
