"""The jobs and clusters of a project: it finds what a name stands for, and starts new ones."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from nodeagent.backends.dgx import bodies, movers
from nodeagent.backends.dgx.api import ConflictError
from nodeagent.backends.dgx.bodies import DISTRIBUTED
from nodeagent.backends.dgx.gang import Gang
from nodeagent.backends.dgx.guest import Guest, guests_of, jobs_api_of
from nodeagent.backends.dgx.project import Project
from nodeagent.backends.dgx.settings import Settings
from nodeagent.backends.executor import RayStatus, in_use, not_found
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.model.status import JobState


class Runs:
    def __init__(self, settings: Settings) -> None:
        self._project = Project(settings)

    def hide(self, secrets: Iterable[str]) -> None:
        self._project.api.hide(*secrets)

    def upload(self, tarballs: Mapping[str, bytes], run: str) -> None:
        movers.upload(self._project, tarballs, run)

    def start(self, work: Work, body: Mapping[str, Any], tarballs: Mapping[str, bytes], run: str) -> RayStatus:
        earlier = self._ended_namesake(work)
        self.upload(tarballs, run)
        if earlier:
            earlier.delete()
        try:
            workload_id = self._project.create(DISTRIBUTED, body, unique=bodies.FOLDER_VARIABLE)
        except ConflictError:
            raise in_use(work.kind, work.name) from None
        return RayStatus(workload_id, work.name, work.kind, JobState.QUEUED, "the workload has been sent")

    def start_on(self, name: str, work: Work) -> RayStatus:
        cluster = self.gang(Kind.CLUSTER, name)
        if (status := cluster.status()).state is not JobState.RUNNING:
            raise RefusedError(f"the cluster {cluster.name} is {status.state}, not running: {status.reason}")
        if earlier := self._ended_namesake(work):
            earlier.delete()
        return jobs_api_of(cluster).submit(work)

    def list_all(self) -> list[RayStatus]:
        gangs = list(self._gangs(*Kind))
        guests = guests_of(gang for gang in gangs if gang.kind is Kind.CLUSTER)
        statuses = [guest.status() for guest in guests] + [gang.status() for gang in gangs]
        latest = {(status.kind, status.name): status for status in statuses}
        return sorted(latest.values(), key=lambda status: status.submitted_at or 0)

    def find(self, kind: Kind, name: str) -> Gang | Guest:
        with suppress(NotFoundError):
            return self.gang(kind, name)
        guests = guests_of(self._gangs(Kind.CLUSTER)) if kind is Kind.JOB else []
        if named := [guest for guest in guests if guest.status().name == name]:
            return named[-1]
        raise not_found(kind, name)

    def gang(self, kind: Kind, name: str) -> Gang:
        if workload := self._project.named(bodies.PREFIXES[kind] + name):
            return Gang(self._project, kind, workload)
        raise not_found(kind, name)

    def _gangs(self, *kinds: Kind) -> Iterator[Gang]:
        """By name alone: the API does not say which words a workload's `type` may hold."""
        for workload in self._project.workloads():
            for kind in kinds:
                if workload["name"].startswith(bodies.PREFIXES[kind]):
                    yield Gang(self._project, kind, workload)

    def _ended_namesake(self, work: Work) -> Gang | None:
        """The workload that must make way. A name's workload is therefore always the latest to have had it."""
        try:
            earlier = self.find(work.kind, work.name)
        except NotFoundError:
            return None
        if not earlier.status().state.ended:
            raise in_use(work.kind, work.name)
        return earlier if isinstance(earlier, Gang) else None
