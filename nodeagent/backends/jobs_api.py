"""Jobs on an existing cluster, through Ray's own Jobs API."""

import hashlib
import http.client
import io
import json
import os
import shlex
import socket
import stat
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from nodeagent.backends.executor import EXIT_CANCELLED, MASK, RayStatus
from nodeagent.backends.work import Kind, Work
from nodeagent.errors import NotFoundError, RefusedError, UnavailableError
from nodeagent.model.status import JobState

_NAME = "nodeagent/name"  # In a submission's metadata. Ray never frees an id, so the id cannot be the name.
_TIMEOUT = 60.0
_PAUSE = 0.3  # The API has no way to wait for a change.
_STATES = {
    "PENDING": JobState.PREPARING,
    "RUNNING": JobState.RUNNING,
    "SUCCEEDED": JobState.SUCCEEDED,
    "FAILED": JobState.FAILED,
    "STOPPED": JobState.CANCELLED,
}


def plan(work: Work) -> list[dict[str, Any]]:
    package = _package(work)
    uploads = [{"method": "PUT", "path": _path_of(package), "bytes": len(package)}] if package else []
    body = _submission(work, package, dict.fromkeys(work.secrets, MASK))
    return [*uploads, {"method": "POST", "path": "/api/jobs/", "body": body}]


@dataclass(frozen=True)
class JobsApi:
    cluster: str
    connect: Callable[[], socket.socket]  # To the dashboard.
    token: str | None = field(repr=False)

    def submit(self, work: Work) -> RayStatus:
        if package := _package(work):
            self._request("PUT", _path_of(package), package)
        body = _submission(work, package, work.secrets) | {"submission_id": f"{work.name}-{os.urandom(4).hex()}"}
        self._request("POST", "/api/jobs/", json.dumps(body).encode())
        return self._status(self._request("GET", f"/api/jobs/{body['submission_id']}"))

    def jobs(self) -> list[RayStatus]:
        """Those that `submit` sent, from any process."""
        return [self._status(job) for job in self._request("GET", "/api/jobs/") if _NAME in (job["metadata"] or {})]

    def watch(self, job: RayStatus, timeout: float | None = None) -> Iterator[RayStatus]:
        started = time.monotonic()
        yield job
        while not job.state.ended:
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError
            time.sleep(_PAUSE)
            if (now := self._refreshed(job)) != job:
                yield (job := now)

    def logs(self, job: RayStatus, follow: bool) -> Iterator[str]:
        seen = 0
        while True:
            started = time.monotonic()
            try:
                text = self._request("GET", f"{_url(job)}/logs")["logs"]
            except NotFoundError:
                return
            if len(text) > seen:
                yield text[seen:]
                seen = len(text)
            if job.state.ended or not follow:
                return
            time.sleep(max(_PAUSE, 5 * (time.monotonic() - started)))  # Each answer holds the whole log.
            job = self._refreshed(job)

    def stop(self, job: RayStatus) -> None:
        self._request("POST", f"{_url(job)}/stop")
        for _ in self.watch(job):
            pass

    def _refreshed(self, job: RayStatus) -> RayStatus:
        deadline = time.monotonic() + _TIMEOUT
        while True:
            try:
                return self._status(self._request("GET", _url(job)))
            except NotFoundError:
                reason = f"the cluster {self.cluster} is gone"
                return replace(job, state=JobState.CANCELLED, reason=reason, exit_code=EXIT_CANCELLED)
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_PAUSE)

    def _status(self, job: Mapping[str, Any]) -> RayStatus:
        state, code = _STATES[job["status"]], job.get("driver_exit_code") or 1
        code = 128 - code if code < 0 else code  # For a signal.
        codes = {JobState.SUCCEEDED: 0, JobState.CANCELLED: EXIT_CANCELLED, JobState.FAILED: code}
        message = (job.get("message") or "").partition(", last available logs")[0]
        return RayStatus(
            job["submission_id"],
            job["metadata"][_NAME],
            Kind.JOB,
            state,
            f"{state} on the cluster {self.cluster}" + (f": {message}" if state is JobState.FAILED else ""),
            codes.get(state),
            attempt=1,
            submitted_at=job["start_time"] / 1000,
        )

    def _request(self, method: str, path: str, body: bytes | None = None) -> Any:
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
                connection.sock = self.connect()
                connection.sock.settimeout(_TIMEOUT)
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"the dashboard of the cluster {self.cluster} cannot be reached: {error}") from None
        if response.status != 200:
            kind = {400: RefusedError, 404: NotFoundError}.get(response.status, UnavailableError)
            last_line = answer.decode(errors="replace").strip().rpartition("\n")[2]
            raise kind(f"the cluster {self.cluster} answered {response.status}: {last_line:.500}")
        return json.loads(answer) if answer and method != "PUT" else None


def _submission(work: Work, package: bytes | None, secrets: Mapping[str, str]) -> dict[str, Any]:
    runtime_env = {**work.runtime_env, "env_vars": {**work.env, **work.runtime_env.get("env_vars", {}), **secrets}}
    runtime_env |= {"working_dir": f"gcs://{_name_of(package)}"} if package else {}
    entrypoint = f"bash -c {shlex.quote(work.script)}"
    return {"entrypoint": entrypoint, "runtime_env": runtime_env, "metadata": {_NAME: work.name}}


def _package(work: Work) -> bytes | None:
    """The code as a zip, which has no symlinks: one to a file of the code becomes a copy, and any other is left out."""
    if work.archive is None:
        return None
    result = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(work.archive)) as archive, zipfile.ZipFile(result, "w") as package:
        for member in archive.getmembers():
            try:
                content = archive.extractfile(member)
            except (KeyError, RecursionError):
                continue
            if content is not None:
                entry = zipfile.ZipInfo(member.name)
                entry.external_attr = (stat.S_IFREG | member.mode) << 16
                package.writestr(entry, content.read(), zipfile.ZIP_DEFLATED)
    return result.getvalue()


def _name_of(package: bytes) -> str:
    return f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:32]}.zip"


def _path_of(package: bytes) -> str:
    return f"/api/packages/gcs/{_name_of(package)}"


def _url(job: RayStatus) -> str:
    return f"/api/jobs/{quote(job.id, safe='')}"
