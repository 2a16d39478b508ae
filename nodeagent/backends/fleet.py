"""The backend of our own agents. A job is a `--ray` job, and a cluster a lasting one."""

import codecs
import json
import re
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from nodeagent.backends import jobs_api
from nodeagent.backends.describe import folder_or_empty
from nodeagent.backends.executor import DASHBOARD_PORT, MASK, Executor, RayStatus, in_use, not_found
from nodeagent.backends.jobs_api import JobsApi
from nodeagent.backends.work import Kind, Work
from nodeagent.client.client import Client
from nodeagent.client.draft import Draft, draft
from nodeagent.errors import NotFoundError, RefusedError, UnavailableError
from nodeagent.model import codec
from nodeagent.model.options import read_layer
from nodeagent.model.spec import LastingCluster, Setup
from nodeagent.model.status import JobState, JobStatus
from nodeagent.wire.v1 import coordinator_pb2 as pb

_GCS_PORT = 6379
_NOT_FLAGS = {"name", "ray", "shell", "setup"}  # RayJob and RayCluster decide these.


class FleetExecutor(Executor):
    """The same fleet as the CLI's. The keywords are the job flags: `nodes=2, gpus_per_node=8, retries=1`."""

    def __init__(self, **flags: Any) -> None:
        self._layer = read_layer(flags, lambda key: f"{key} of the FleetExecutor")
        if taken := self._layer.keys() & _NOT_FLAGS:
            raise RefusedError(f"a FleetExecutor takes no {min(taken)}", "give it to RayJob or RayCluster")

    def plan(self, work: Work) -> list[dict[str, Any]]:
        if work.cluster:
            return jobs_api.plan(work)
        with folder_or_empty(work.folder) as cwd:
            job = _fitted(draft(_command(work), cwd, self._flags(work), {}, _lasting(work)), work)
        uploads = [{"method": "UploadSnapshot", "files": sorted(job.selection.files)}] if job.selection else []
        spec, secrets = json.loads(codec.dumps(job.spec)), dict.fromkeys(job.secrets, MASK)
        return [*uploads, {"method": "SubmitJob", "spec": spec, "secrets": secrets}]

    def start(self, work: Work) -> RayStatus:
        with Client() as client:
            with suppress(NotFoundError):
                if not self._find(client, work.kind, work.name)[0].state.ended:
                    raise in_use(work.kind, work.name)
            if work.cluster:
                cluster, _ = self._find(client, Kind.CLUSTER, work.cluster)
                if cluster.state is not JobState.RUNNING:
                    raise RefusedError(f"the cluster {cluster.name} is {cluster.state}: {cluster.reason}")
                env, secrets = self._variables(work)
                return self._api(client, cluster).submit(replace(work, env=env, secrets=secrets))
            with folder_or_empty(work.folder) as cwd:
                job = client._sender.draft(_command(work), cwd, self._flags(work), _lasting(work))
                return _status(client._submit(_fitted(job, work)))

    def status(self, kind: Kind, name: str) -> RayStatus:
        with Client() as client:
            return self._find(client, kind, name)[0]

    def watch(self, kind: Kind, name: str, timeout: float | None = None) -> Iterator[RayStatus]:
        with Client() as client:
            found, api = self._find(client, kind, name)
            yield from api.watch(found, timeout) if api else map(_status, client.watch(found.id, timeout=timeout))

    def logs(self, kind: Kind, name: str, follow: bool = False) -> Iterator[str]:
        with Client() as client:
            found, api = self._find(client, kind, name)
            if api:
                yield from api.logs(found, follow)
                return
            decoders: dict[object, Any] = defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("replace"))
            for chunk in client.logs(found.id, follow=follow):
                yield decoders[chunk.node, chunk.rank].decode(chunk.data)

    def stop(self, kind: Kind, name: str) -> None:
        with Client() as client:
            found, api = self._find(client, kind, name)
            if api:
                api.stop(found)
            else:
                client.wait(client.cancel(found.id))

    def list_all(self) -> list[RayStatus]:
        with Client() as client:
            own = _own(client, all=True)
            found = sorted([*own, *(job for job, _ in self._on_clusters(client, own))], key=_age)
        latest = {(each.kind, each.name): each for each in found}
        return sorted(filter(_exists, latest.values()), key=_age)

    def connect(self, kind: Kind, name: str, port: int) -> socket.socket:
        with Client() as client:
            return _connect(client, self._find(client, kind, name)[0], port)

    def token(self, kind: Kind, name: str) -> str | None:
        with Client() as client:
            return client.ray_env(self._find(client, kind, name)[0].id)["RAY_AUTH_TOKEN"]

    def _flags(self, work: Work) -> dict[str, Any]:
        return self._layer | {"name": work.name, "ray": True, "shell": True}

    def _variables(self, work: Work) -> tuple[dict[str, str], dict[str, str]]:
        with folder_or_empty(work.folder) as cwd:
            job = draft(_command(work), cwd, self._flags(work) | {"in_place": True}, {})
        return dict(job.spec.env), dict(job.secrets)

    def _find(self, client: Client, kind: Kind, name: str) -> tuple[RayStatus, JobsApi | None]:
        """With the API of the cluster that it runs on, if it is not a job of the fleet's own."""

        def named(job: RayStatus) -> bool:
            return (job.kind, job.name) == (kind, name)

        live = _own(client, all=False)
        if found := list(filter(named, live)):
            return found[-1], None
        candidates: list[tuple[RayStatus, JobsApi | None]] = [(job, None) for job in _own(client, all=True)]
        candidates += self._on_clusters(client, live) if kind is Kind.JOB else []
        latest = max((each for each in candidates if named(each[0])), key=lambda each: _age(each[0]), default=None)
        if latest is None or not _exists(latest[0]):
            raise not_found(kind, name)
        return latest

    def _on_clusters(self, client: Client, own: list[RayStatus]) -> Iterator[tuple[RayStatus, JobsApi]]:
        for cluster in own:
            if cluster.kind is Kind.CLUSTER and cluster.state is JobState.RUNNING:
                with suppress(RefusedError):  # It has just ended, or its head is someone else's.
                    api = self._api(client, cluster)
                    yield from ((replace(job, user=cluster.user), api) for job in api.jobs())

    def _api(self, client: Client, cluster: RayStatus) -> JobsApi:
        def connect() -> socket.socket:
            try:
                return _connect(client, cluster, DASHBOARD_PORT)
            except UnavailableError:
                if client.status(cluster.id).state.ended:
                    raise not_found(Kind.CLUSTER, cluster.name) from None
                raise

        return JobsApi(cluster.name, connect, client.ray_env(cluster.id)["RAY_AUTH_TOKEN"])


def _connect(client: Client, job: RayStatus, port: int) -> socket.socket:
    """Ray's usual ports stand for the ones that this cluster has leased."""
    try:
        variables = client.ray_env(job.id)
        head, dashboard = urlsplit(f"//{variables['RAY_ADDRESS']}"), urlsplit(variables["RAY_API_SERVER_ADDRESS"])
        leased = {_GCS_PORT: head.port, DASHBOARD_PORT: dashboard.port}.get(port) or port
        stream = socket.create_connection((head.hostname, leased), timeout=10)
    except (RefusedError, OSError) as error:
        raise UnavailableError(f"port {port} of the head of {job.name} cannot be reached: {error}") from None
    stream.settimeout(None)
    return stream


def _command(work: Work) -> list[str]:
    return [work.command] if work.kind is Kind.JOB else []


def _lasting(work: Work) -> LastingCluster | None:
    return LastingCluster() if work.kind is Kind.CLUSTER else None


def _fitted(job: Draft, work: Work) -> Draft:
    """With what no job flag can say."""
    spec = replace(job.spec, setup=Setup(work.setup)) if work.setup else job.spec
    if work.runtime_env:
        spec = replace(spec, groups=(replace(spec.group, command=("bash", "-c", work.script)),))
    if job.selection and work.selection:  # Less what the runtime environment excludes.
        forced = {name: size for name, size in job.selection.files.items() if name in job.selection.forced}
        job = replace(job, selection=replace(job.selection, files=work.selection.files | forced))
    return replace(job, spec=spec)


def _own(client: Client, *, all: bool) -> list[RayStatus]:
    user = client._connection.call("GetFleet", pb.GetFleetRequest).user
    return [_status(job) for job in client.jobs(all=all) if job.user == user]


def _status(job: JobStatus) -> RayStatus:
    in_setup = job.failure and re.match(r"the set-up script ended with code (\d+)", job.failure.message)
    return RayStatus(
        job.id,
        job.name,
        Kind.JOB if job.command else Kind.CLUSTER,
        job.state,
        job.reason,
        int(in_setup[1]) if in_setup and job.state.ended else job.exit_code,
        job.user,
        job.attempt,
        job.submitted_at,
    )


def _exists(status: RayStatus) -> bool:
    return not (status.kind is Kind.CLUSTER and status.state is JobState.CANCELLED)


def _age(status: RayStatus) -> float:
    return status.submitted_at or 0
