"""The executor. The Kubernetes client is imported only once a cluster is contacted."""

import json
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nodeagent.backends.executor import MASK, Executor, RayStatus
from nodeagent.backends.kuberay.manifests import TOKEN_KEY, Manifests, owned
from nodeagent.backends.kuberay.rules import require
from nodeagent.backends.kuberay.settings import KubeRayWorkerGroup, Settings
from nodeagent.backends.kuberay.states import Seen, container
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import UnavailableError
from nodeagent.model.status import JobState

if TYPE_CHECKING:
    from nodeagent.backends.kuberay.runs import Runs


@dataclass(frozen=True, kw_only=True)
class KubeRayExecutor(Settings, Executor):
    """Runs Ray in a Kubernetes namespace that has the KubeRay operator. docs/kuberay.md describes the arguments."""

    def plan(self, work: Work) -> list[dict[str, Any]]:
        manifests = Manifests(self, work, run="dryrun")
        resources = [manifests.main(), *manifests.dependents(MASK, dict.fromkeys(work.secrets, MASK))]
        return list(json.loads(json.dumps(resources)))

    def start(self, work: Work) -> RayStatus:
        manifests = Manifests(self, work, run=secrets.token_hex(6))
        main = manifests.main()
        if work.cluster:
            host = self._runs.find(Kind.CLUSTER, work.cluster)
            state, reason = host.status.state, host.status.reason
            require(state is JobState.RUNNING, f"the cluster {host.name} is {state}: {reason}")
            # The operator never ends a job whose cluster has gone. It cannot stop one without that cluster's Secret
            # either, so the cluster must not wait for it.
            main = owned(main, host.resource, blocking=False)
        return self._runs.create(work.kind, main, manifests.dependents(secrets.token_hex(32), work.secrets)).status

    def status(self, kind: Kind, name: str) -> RayStatus:
        return self._runs.find(kind, name).status

    def watch(self, kind: Kind, name: str, timeout: float | None = None) -> Iterator[RayStatus]:
        last = None
        for seen in self._runs.follow(self._runs.find(kind, name), timeout):
            if seen.status != last:
                yield (last := seen.status)

    def logs(self, kind: Kind, name: str, follow: bool = False) -> Iterator[str]:
        return filter(None, self._runs.logs(self._runs.find(kind, name), follow))

    def stop(self, kind: Kind, name: str) -> None:
        end = self._runs.cancel if kind is Kind.JOB else self._runs.delete
        end(self._runs.find(kind, name))

    def list_all(self) -> list[RayStatus]:
        return sorted((seen.status for seen in self._runs.find_all()), key=lambda status: status.submitted_at or 0)

    def connect(self, kind: Kind, name: str, port: int) -> socket.socket:
        from nodeagent.backends.kuberay import streams

        seen = self._with_head(kind, name)
        if seen.head is None or "running" not in container(seen.head).get("state", {}):
            raise UnavailableError(f"the {kind} {name} has no head to reach: {seen.status.reason}")
        return streams.connect(self._runs.api, seen.head, port)

    def token(self, kind: Kind, name: str) -> str | None:
        seen = self._with_head(kind, name)
        spec = seen.resource["spec"]
        return self._runs.secret(seen, TOKEN_KEY) if "authOptions" in spec.get("rayClusterSpec", spec) else None

    def resized(self, *, nodes: int | None = None, gpus_per_node: int | None = None) -> "KubeRayExecutor":
        groups = self.groups or [KubeRayWorkerGroup("workers")]
        candidates = [group for group in groups if group.gpus_per_worker] or groups
        message = "--nodes and --gpus-per-node cannot be honoured: this target has several worker groups to resize"
        require(len(candidates) == 1, message, "a target for each size")
        old = new = candidates[0]
        if nodes is not None:
            new = replace(new, replicas=nodes, min_replicas=None, max_replicas=None)
        if gpus_per_node is not None:
            new = replace(new, gpus_per_worker=gpus_per_node)
        return replace(self, worker_groups=[new if group is old else group for group in groups])

    def _with_head(self, kind: Kind, name: str) -> Seen:
        seen = self._runs.find(kind, name)
        return self._runs.find(Kind.CLUSTER, seen.host) if seen.host else seen

    @cached_property
    def _runs(self) -> "Runs":
        from nodeagent.backends.kuberay.api import Api
        from nodeagent.backends.kuberay.runs import Runs

        return Runs(Api(self))
