"""The routes that Ray's JobSubmissionClient calls."""

import json
import secrets
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aiohttp import web

from nodeagent.coordinator.access import caller
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.http import still_admitted
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.ray_jobs import report
from nodeagent.coordinator.ray_jobs.intake import Intake
from nodeagent.coordinator.ray_jobs.packages import Shelves
from nodeagent.coordinator.ray_jobs.request import read_request
from nodeagent.coordinator.store import Store, Submission
from nodeagent.coordinator.submission import submit
from nodeagent.errors import NotFoundError, RefusedError, UnknownCallerError
from nodeagent.wire.channel import CHUNK_BYTES

_PROTOCOL_VERSION = "4"


class RayJobs:
    def __init__(self, fleet: Fleet, store: Store, folder: Path, defaults: Mapping[str, Any]) -> None:
        self._fleet, self._store = fleet, store
        self._packages = Shelves(folder / "packages", fleet.snapshots.max_bytes)
        self._intake = Intake(fleet, defaults, folder / "scratch")

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/version", self._version),
            web.get("/api/packages/gcs/{name}", self._has_package),
            web.put("/api/packages/gcs/{name}", self._upload),
            web.post("/api/jobs/", self._submit),
            web.get("/api/jobs/", self._list),
            web.get("/api/jobs/{id}", self._details),
            web.delete("/api/jobs/{id}", self._delete),
            web.post("/api/jobs/{id}/stop", self._stop),
            web.get("/api/jobs/{id}/logs", self._logs),
            web.get("/api/jobs/{id}/logs/tail", self._tail),
        ]

    async def _version(self, request: web.Request) -> web.Response:
        versions = {"version": _PROTOCOL_VERSION, "ray_version": self._intake.ray_version}
        return web.json_response(versions | {"ray_commit": "", "session_name": "nodeagent"})

    async def _has_package(self, request: web.Request) -> web.Response:
        if not self._packages.of(caller().name).reusable(name := request.match_info["name"]):
            raise NotFoundError(f"the package {name} must be uploaded")
        return web.Response()

    async def _upload(self, request: web.Request) -> web.Response:
        self._fleet.require_space()
        await self._packages.of(caller().name).receive(
            request.match_info["name"], request.content.iter_chunked(CHUNK_BYTES)
        )
        return web.Response()

    async def _submit(self, request: web.Request) -> web.Response:
        body = _json_object(await request.read())
        chosen_id, wanted = read_request(body)
        submission = Submission(
            chosen_id or f"raysubmit_{secrets.token_hex(8)}", secrets.token_hex(16), json.dumps(body)
        )
        self._require_unused(submission.id)
        spec, job_secrets = await self._intake.prepare(wanted, self._packages.of(caller().name))
        # Nothing below awaits, so of two requests with one id only the first gets past this second look.
        self._require_unused(submission.id)
        self._store.announce_submission(replace(submission, request=_without(job_secrets, body)))
        caller().require_own(submit(self._fleet, submission.request_id, caller().name, spec, job_secrets))
        return web.json_response({"job_id": submission.id, "submission_id": submission.id})

    async def _list(self, request: web.Request) -> web.Response:
        found = [(submission, self._fleet.job(job)) for submission, job in self._store.submissions()]
        return web.json_response(
            [report.details(self._fleet, submission, job) for submission, job in found if caller().may_enter(job)]
        )

    async def _details(self, request: web.Request) -> web.Response:
        return web.json_response(report.details(self._fleet, *self._find(request)))

    async def _delete(self, request: web.Request) -> web.Response:
        submission, job = self._find(request)
        if not job.state.ended:
            raise RefusedError(f"{submission.id} cannot be deleted: it is {job.state}", f"ray job stop {submission.id}")
        self._store.delete_submission(submission.id)
        return web.json_response({"deleted": True})

    async def _stop(self, request: web.Request) -> web.Response:
        _, job = self._find(request)
        was_live = not job.state.ended
        self._fleet.cancel(job.id, caller().name)
        return web.json_response({"stopped": was_live})

    async def _logs(self, request: web.Request) -> web.Response:
        _, job = self._find(request)
        return web.json_response({"logs": await report.log_so_far(self._fleet, job)})

    async def _tail(self, request: web.Request) -> web.WebSocketResponse:
        _, job = self._find(request)
        socket, transport = web.WebSocketResponse(compress=False), request.transport
        await socket.prepare(request)
        try:
            with suppress(ConnectionError, UnknownCallerError):
                async with aclosing(report.follow_log(self._fleet, job.id)) as log:
                    async for text in log:
                        still_admitted.get()()
                        await socket.send_str(text)
                await socket.close()
        finally:
            # After a clean close `ray job submit` exits with 0 unless the job has already failed. So only the job's
            # end closes the socket: whatever else ends this handler, our own stopping above all, breaks it.
            if transport is not None and not socket.closed:
                transport.abort()
        return socket

    def _find(self, request: web.Request) -> tuple[Submission, Job]:
        """By the submission's id or, as in Ray, by the job's."""
        name = request.match_info["id"]
        if (found := self._store.submission(name) or self._store.submission_of_job(name)) is None:
            raise NotFoundError(f"there is no submission {name[:140]!r}", hint="ray job list")
        return found[0], caller().require_own(self._fleet.job(found[1]))

    def _require_unused(self, submission_id: str) -> None:
        if self._store.submission(submission_id):
            # Tools that retry a submission look for the words "already exists", as Ray has them.
            raise RefusedError(f"a job with submission_id {submission_id} already exists", "another submission_id")


def _without(job_secrets: Mapping[str, str], body: dict[str, Any]) -> str:
    """The request is kept for good, and a secret only until its job ends."""
    variables = (body.get("runtime_env") or {}).get("env_vars") or {}
    variables.update(dict.fromkeys(variables.keys() & job_secrets.keys(), "(secret)"))
    return json.dumps(body)


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise RefusedError("the request's body must be a JSON object")
    return body
