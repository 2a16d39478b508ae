"""A job on an existing cluster. It has no workload: only that cluster's Ray knows of it."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from nodeagent.backends.dgx.gang import Gang
from nodeagent.backends.executor import DASHBOARD_PORT, RayStatus
from nodeagent.backends.jobs_api import JobsApi
from nodeagent.errors import UnavailableError
from nodeagent.model.status import JobState

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guest:
    api: JobsApi
    found: RayStatus

    def status(self) -> RayStatus:
        return self.found

    def watch(self, timeout: float | None) -> Iterator[RayStatus]:
        return self.api.watch(self.found, timeout)

    def logs(self, follow: bool) -> Iterator[str]:
        return self.api.logs(self.found, follow)

    def stop(self) -> None:
        self.api.stop(self.found)


def jobs_api_of(cluster: Gang) -> JobsApi:
    return JobsApi(cluster.name, partial(cluster.connect, DASHBOARD_PORT), cluster.token)


def guests_of(clusters: Iterable[Gang]) -> list[Guest]:
    """Oldest first."""
    guests = []
    for api in (jobs_api_of(cluster) for cluster in clusters if cluster.status().state is JobState.RUNNING):
        try:
            guests += [Guest(api, job) for job in api.jobs()]
        except UnavailableError as error:  # One cluster with no dashboard must not block the whole project.
            _log.warning("jobs on the cluster %s are left out: %s", api.cluster, error.message)
    return sorted(guests, key=lambda guest: guest.found.submitted_at or 0)
