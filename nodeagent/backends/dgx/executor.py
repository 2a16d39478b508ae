"""The executor: it finds what a name stands for, and starts new workloads."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from nodeagent.backends import jobs_api
from nodeagent.backends.dgx import bodies, movers
from nodeagent.backends.dgx.api import ConflictError
from nodeagent.backends.dgx.bodies import DISTRIBUTED, WORKSPACES
from nodeagent.backends.dgx.gang import Gang
from nodeagent.backends.dgx.guest import Guest, guests_of, jobs_api_of
from nodeagent.backends.dgx.project import WORKLOADS, Project
from nodeagent.backends.dgx.settings import Settings
from nodeagent.backends.executor import MASK, Executor, RayStatus, in_use, not_found
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.model.status import JobState

# In a dry run, for what only the server knows and for what is drawn at random.
_UNKNOWN_IDS = {"projectId": "0", "clusterId": "00000000-0000-0000-0000-000000000000"}
_UNKNOWN_RUN = "0" * 12


class DGXCloudExecutor(Settings, Executor):
    """Runs Ray as distributed workloads of a Run:ai project. docs/dgx-cloud.md describes the arguments."""

    def plan(self, work: Work) -> list[dict[str, Any]]:
        if work.cluster:
            bodies.workload_name(Kind.CLUSTER, work.cluster)
            return jobs_api.plan(work)
        masked = dict.fromkeys([bodies.TOKEN_VARIABLE, *work.secrets], MASK)
        body, tarballs = self._parts(work, _UNKNOWN_RUN, masked)
        turns = () if self.launched_from_cluster else movers.rounds(self, tarballs, _UNKNOWN_RUN)
        requests = [*((WORKSPACES, mover) for turn in turns for mover in turn), (DISTRIBUTED, body)]
        return [{"method": "POST", "path": f"{WORKLOADS}/{kind}", "body": b | _UNKNOWN_IDS} for kind, b in requests]

    def start(self, work: Work) -> RayStatus:
        if work.cluster:
            return self._start_on(self._gang(Kind.CLUSTER, work.cluster), work)
        run, hidden = secrets.token_hex(6), {bodies.TOKEN_VARIABLE: secrets.token_hex(32), **work.secrets}
        self._project.api.hide(*hidden.values(), *(value for value in self.env_vars.values() if len(value) >= 8))
        body, tarballs = self._parts(work, run, hidden)
        earlier = self._ended_namesake(work)
        movers.upload(self._project, tarballs, run)
        if earlier:
            earlier.delete()
        try:
            workload_id = self._project.create(DISTRIBUTED, body, unique=bodies.FOLDER_VARIABLE)
        except ConflictError:
            raise in_use(work.kind, work.name) from None
        return RayStatus(workload_id, work.name, work.kind, JobState.QUEUED, "the workload has been sent")

    def status(self, kind: Kind, name: str) -> RayStatus:
        return self._find(kind, name).status()

    def watch(self, kind: Kind, name: str, timeout: float | None = None) -> Iterator[RayStatus]:
        return self._find(kind, name).watch(timeout)

    def logs(self, kind: Kind, name: str, follow: bool = False) -> Iterator[str]:
        return self._find(kind, name).logs(follow)

    def stop(self, kind: Kind, name: str) -> None:
        """Suspends a job's workload, which keeps its record, and deletes a cluster's."""
        self._find(kind, name).stop()

    def delete(self, name: str) -> None:
        """Deletes a job's workload, ended or not. Its files stay on the PVC."""
        self._gang(Kind.JOB, name).delete()

    def list_all(self) -> list[RayStatus]:
        gangs = list(self._gangs(*Kind))
        guests = guests_of(gang for gang in gangs if gang.kind is Kind.CLUSTER)
        statuses = [guest.status() for guest in guests] + [gang.status() for gang in gangs]
        latest = {(status.kind, status.name): status for status in statuses}
        return sorted(latest.values(), key=lambda status: status.submitted_at or 0)

    def connect(self, kind: Kind, name: str, port: int) -> socket.socket:
        return self._gang(kind, name).connect(port)

    def token(self, kind: Kind, name: str) -> str | None:
        return self._gang(kind, name).token

    def resized(self, *, nodes: int | None = None, gpus_per_node: int | None = None) -> "DGXCloudExecutor":
        sizes: dict[str, Any] = {"nodes": nodes, "gpus_per_node": gpus_per_node}
        return replace(self, **{key: size for key, size in sizes.items() if size is not None})

    def deploy_script_to_pvc(self, script_content: str, dest_path: str) -> None:
        """Writes a file that can be run. `dest_path` is where pods will see it."""
        if not isinstance(script_content, str):
            raise RefusedError(f"script_content must be the script's text, not {type(script_content).__name__}")
        path = self.on_pvc(dest_path)
        self.on_pvc(str(path.parent))
        tarball = bodies.tarball({path.name: script_content.encode()}, mode=0o755)
        movers.upload(self._project, {str(path.parent): tarball}, secrets.token_hex(6))

    @cached_property
    def _project(self) -> Project:
        return Project(self)

    def _parts(self, work: Work, run: str, hidden: dict[str, str]) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The workload, and the tarballs that it needs. Its folder is new, so no earlier run has left files there."""
        folder = f"{self.root}/{work.name}/{run}"
        code = {f"{folder}/code": work.archive} if work.archive else {}
        return bodies.distributed(self, work, folder, hidden), {folder: bodies.program(self, work), **code}

    def _start_on(self, cluster: Gang, work: Work) -> RayStatus:
        if (status := cluster.status()).state is not JobState.RUNNING:
            raise RefusedError(f"the cluster {cluster.name} is {status.state}, not running: {status.reason}")
        if earlier := self._ended_namesake(work):
            earlier.delete()
        return jobs_api_of(cluster).submit(work)

    def _ended_namesake(self, work: Work) -> Gang | None:
        """The workload that must make way. A name's workload is therefore always the latest to have had it."""
        try:
            earlier = self._find(work.kind, work.name)
        except NotFoundError:
            return None
        if not earlier.status().state.ended:
            raise in_use(work.kind, work.name)
        return earlier if isinstance(earlier, Gang) else None

    def _find(self, kind: Kind, name: str) -> Gang | Guest:
        with suppress(NotFoundError):
            return self._gang(kind, name)
        guests = guests_of(self._gangs(Kind.CLUSTER)) if kind is Kind.JOB else []
        if named := [guest for guest in guests if guest.status().name == name]:
            return named[-1]
        raise not_found(kind, name)

    def _gang(self, kind: Kind, name: str) -> Gang:
        if workload := self._project.named(bodies.PREFIXES[kind] + name):
            return Gang(self._project, kind, workload)
        raise not_found(kind, name)

    def _gangs(self, *kinds: Kind) -> Iterator[Gang]:
        for workload in self._project.workloads():
            for kind in kinds:
                if workload["name"].startswith(bodies.PREFIXES[kind]) and workload["type"].lower() == DISTRIBUTED:
                    yield Gang(self._project, kind, workload)
