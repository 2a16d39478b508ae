"""An attempt's workers, by group and rank."""

from nodeagent.coordinator.attempt import Attempt
from nodeagent.model.attempt import WorkerReport
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import WorkerStatus


def workers(spec: JobSpec, attempt: Attempt) -> tuple[WorkerStatus, ...]:
    seen = {worker.rank: worker for report in attempt.reports.values() for worker in report.workers}
    return tuple(
        WorkerStatus(spec.group.name, worker.rank, bundle.node, bundle.gpus, worker.pid, worker.exit_code)
        for bundle in attempt.bundles
        for worker in (seen.get(rank) or WorkerReport(rank) for rank in bundle.ranks)
    )
