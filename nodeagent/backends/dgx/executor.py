"""The executor. The HTTP and WebSocket clients are imported only once a tenant is contacted."""

import secrets
import socket
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from nodeagent.backends import jobs_api
from nodeagent.backends.dgx import bodies, chunks
from nodeagent.backends.dgx.bodies import DISTRIBUTED, WORKLOADS, WORKSPACES
from nodeagent.backends.dgx.settings import Settings
from nodeagent.backends.executor import MASK, Executor, RayStatus, needs_extra
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import RefusedError

if TYPE_CHECKING:
    from nodeagent.backends.dgx.runs import Runs

# In a dry run, for what only the server knows and for what is drawn at random.
_UNKNOWN_IDS = {"projectId": "0", "clusterId": "00000000-0000-0000-0000-000000000000"}
_UNKNOWN_RUN = "0" * 12


class DGXCloudExecutor(Settings, Executor):
    """Runs Ray as distributed workloads of a Run:ai project. docs/dgx-cloud.md describes the arguments."""

    def plan(self, work: Work) -> list[dict[str, Any]]:
        if work.cluster:
            bodies.workload_name(Kind.CLUSTER, work.cluster)
            return jobs_api.plan(self._as_guest(work))
        masked = dict.fromkeys([bodies.TOKEN_VARIABLE, *work.secrets], MASK)
        body, tarballs = self._parts(work, _UNKNOWN_RUN, masked)
        turns = () if self.launched_from_cluster else chunks.rounds(self, tarballs, _UNKNOWN_RUN)
        requests = [*((WORKSPACES, mover) for turn in turns for mover in turn), (DISTRIBUTED, body)]
        return [{"method": "POST", "path": f"{WORKLOADS}/{kind}", "body": b | _UNKNOWN_IDS} for kind, b in requests]

    def start(self, work: Work) -> RayStatus:
        if work.cluster:
            return self._runs.start_on(work.cluster, self._as_guest(work))
        run, hidden = secrets.token_hex(6), {bodies.TOKEN_VARIABLE: secrets.token_hex(32), **work.secrets}
        self._runs.hide([*hidden.values(), *(value for value in self.env_vars.values() if len(value) >= 8)])
        body, tarballs = self._parts(work, run, hidden)
        return self._runs.start(work, body, tarballs, run)

    def status(self, kind: Kind, name: str) -> RayStatus:
        return self._runs.find(kind, name).status()

    def watch(self, kind: Kind, name: str, timeout: float | None = None) -> Iterator[RayStatus]:
        return self._runs.find(kind, name).watch(timeout)

    def logs(self, kind: Kind, name: str, follow: bool = False) -> Iterator[str]:
        return self._runs.find(kind, name).logs(follow)

    def stop(self, kind: Kind, name: str) -> None:
        """Suspends a job's workload, which keeps its record, and deletes a cluster's."""
        self._runs.find(kind, name).stop()

    def delete(self, name: str) -> None:
        """Deletes a job's workload, ended or not. Its files stay on the PVC."""
        self._runs.gang(Kind.JOB, name).delete()

    def list_all(self) -> list[RayStatus]:
        return self._runs.list_all()

    def connect(self, kind: Kind, name: str, port: int) -> socket.socket:
        return self._runs.gang(kind, name).connect(port)

    def token(self, kind: Kind, name: str) -> str | None:
        return self._runs.gang(kind, name).token

    def resized(self, *, nodes: int | None = None, gpus_per_node: int | None = None) -> "DGXCloudExecutor":
        sizes: dict[str, Any] = {"nodes": nodes, "gpus_per_node": gpus_per_node}
        return replace(self, **{key: size for key, size in sizes.items() if size is not None})

    def deploy_script_to_pvc(self, script_content: str, dest_path: str) -> None:
        """Writes a file that can be run. `dest_path` is where pods will see it."""
        if not isinstance(script_content, str):
            raise RefusedError(f"script_content must be the script's text, not {type(script_content).__name__}")
        if not isinstance(dest_path, str | PurePath):
            raise RefusedError(f"dest_path must be a path on a PVC, not {type(dest_path).__name__}")
        path = self.on_pvc(dest_path)
        self.on_pvc(str(path.parent))
        tarball = bodies.tarball({path.name: script_content.encode()}, mode=0o755)
        self._runs.upload({str(path.parent): tarball}, secrets.token_hex(6))

    @cached_property
    def _runs(self) -> "Runs":
        with needs_extra("dgx"):
            from nodeagent.backends.dgx.runs import Runs

        return Runs(self)

    def _as_guest(self, work: Work) -> Work:
        """With this executor's variables, which the cluster need not have been started with."""
        return replace(work, env={**self.env_vars, **work.env})

    def _parts(self, work: Work, run: str, hidden: dict[str, str]) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The workload, and the tarballs that it needs. Its folder is new, so no earlier run has left files there."""
        folder = f"{self.root}/{work.name}/{run}"
        code = {f"{folder}/code": work.archive} if work.archive else {}
        return bodies.distributed(self, work, folder, hidden), bodies.program(self, work, folder) | code
