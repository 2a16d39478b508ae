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

from nodeagent.backends import jobs_api
from nodeagent.backends.executor import DASHBOARD_PORT, MASK, Executor, RayStatus, in_use, not_found
from nodeagent.backends.fleet_job import fleet_job
from nodeagent.backends.jobs_api import JobsApi
from nodeagent.backends.work import Kind, Work
from nodeagent.client.client import Client
from nodeagent.errors import NodeagentError, NotFoundError, RefusedError, UnavailableError
from nodeagent.model import codec
from nodeagent.model.options import read_layer
from nodeagent.model.status import JobState, JobStatus
from nodeagent.wire.v1 import coordinator_pb2 as pb

_NOT_FLAGS = {"name", "ray", "shell", "setup", "array"}  # RayJob and RayCluster decide these.


class FleetExecutor(Executor):
    """The same fleet as the CLI's. The keywords are the job flags: `nodes=2, gpus_per_node=8, retries=1`."""

    def __init__(self, **flags: Any) -> None:
        self._layer = read_layer(flags, lambda key: f"{key} of the FleetExecutor")
        if taken := self._layer.keys() & _NOT_FLAGS:
            raise RefusedError(f"a FleetExecutor takes no {min(taken)}", "the arguments of RayJob and RayCluster")

    def plan(self, work: Work) -> list[dict[str, Any]]:
        if work.cluster:
            return jobs_api.plan(self._as_guest(work))
        with fleet_job(work, self._layer) as job:
            uploads = [{"method": "UploadSnapshot", "files": sorted(job.selection.files)}] if job.selection else []
        spec, secrets = json.loads(codec.dumps(job.spec)), dict.fromkeys(job.secrets, MASK)
        return [*uploads, {"method": "SubmitJob", "spec": spec, "secrets": secrets}]

    def start(self, work: Work) -> RayStatus:
        with Client() as client:
            with suppress(NotFoundError, UnavailableError):  # Some cluster's dashboard must not keep a job out.
                if not self._find(client, work.kind, work.name)[0].state.ended:
                    raise in_use(work.kind, work.name)
            if work.cluster:
                cluster, _ = self._find(client, Kind.CLUSTER, work.cluster)
                if cluster.state is not JobState.RUNNING:
                    raise RefusedError(f"the cluster {cluster.name} is {cluster.state}: {cluster.reason}")
                return self._api(client, cluster).submit(self._as_guest(work))
            with fleet_job(work, self._layer, client) as job:
                return _status(client._submit(job))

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
            found = sorted([*own, *(job for job, _ in self._on_clusters(client, own)[0])], key=_age)
        latest = {(each.kind, each.name): each for each in found}
        return sorted(filter(_exists, latest.values()), key=_age)

    def connect(self, kind: Kind, name: str, port: int) -> socket.socket:
        with Client() as client:
            return _connect(client, self._find(client, kind, name)[0], port)

    def token(self, kind: Kind, name: str) -> str | None:
        with Client() as client:
            return client.ray_env(self._find(client, kind, name)[0].id)["RAY_AUTH_TOKEN"]

    def _as_guest(self, work: Work) -> Work:
        """With this executor's variables."""
        with fleet_job(work, self._layer | {"in_place": True}) as job:
            return replace(work, env=job.spec.env, secrets=job.secrets)

    def _find(self, client: Client, kind: Kind, name: str) -> tuple[RayStatus, JobsApi | None]:
        """With the API of the cluster that it runs on, if it is not a job of the fleet's own."""

        def named(job: RayStatus) -> bool:
            return (job.kind, job.name) == (kind, name)

        live = _own(client, all=False)
        if found := list(filter(named, live)):
            return found[-1], None
        candidates: list[tuple[RayStatus, JobsApi | None]] = [(job, None) for job in _history(client, kind, name)]
        guests, trouble = self._on_clusters(client, live if kind is Kind.JOB else [])
        candidates += [(job, api) for job, api in guests if named(job)]
        latest = max(candidates, key=lambda each: _age(each[0]), default=None)
        if latest is None or not _exists(latest[0]):
            raise trouble or not_found(kind, name)
        return latest

    def _on_clusters(
        self, client: Client, own: list[RayStatus]
    ) -> tuple[list[tuple[RayStatus, JobsApi]], UnavailableError | None]:
        """The jobs on the running clusters among `own`, and why some may be missing."""
        found, trouble = [], None
        for cluster in (each for each in own if each.kind is Kind.CLUSTER and each.state is JobState.RUNNING):
            try:
                api = self._api(client, cluster)
                found += [(replace(job, user=cluster.user), api) for job in api.jobs()]
            except RefusedError:
                continue  # It has just ended, or its head is someone else's.
            except UnavailableError as error:
                trouble = error
        return found, trouble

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
    try:
        return client.open_socket(job.id, port)
    except NodeagentError as error:
        raise UnavailableError(f"port {port} of the head of {job.name} cannot be reached: {error}") from None


def _own(client: Client, *, all: bool) -> list[RayStatus]:
    user = _user(client)
    return [_status(job) for job in client.jobs(all=all, user=user) if job.user == user]


def _history(client: Client, kind: Kind, name: str) -> list[RayStatus]:
    try:
        latest = _status(client.status(name))
    except NotFoundError:
        return []
    is_it = (latest.kind, latest.name, latest.user) == (kind, name, _user(client))
    # Only if need be: the whole history may be long.
    return [latest] if is_it else [job for job in _own(client, all=True) if (job.kind, job.name) == (kind, name)]


def _user(client: Client) -> str:
    return str(client._connection.call("GetFleet", pb.GetFleetRequest).user)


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
