"""The page's routes. Only the page calls them, and it comes from the same server, so they may change with it."""

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from aiohttp import web

from nodeagent.coordinator import views
from nodeagent.coordinator.access import caller
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.http import PAGE, still_admitted
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.overview import Overviews
from nodeagent.coordinator.web import feeds, log_feed
from nodeagent.coordinator.web.timeline import Timeline
from nodeagent.errors import NodeagentError, NotFoundError, RefusedError, UnknownCallerError
from nodeagent.model import codec

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'", "connect-src 'self'"),
    *("base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"),
    *("require-trusted-types-for 'script'", "trusted-types 'none'"),  # No string can become markup, even by mistake.
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
PULSE = 10.0  # Seconds. The page takes three times as much silence for a lost connection.
_ENDED_SHOWN = 100
_MAX_HOURS = 7 * 24
_MAX_SOUGHT = 200


class Page:
    def __init__(self, fleet: Fleet, overviews: Overviews) -> None:
        self._fleet, self._overviews, self._timeline = fleet, overviews, Timeline(fleet)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(PAGE, _file),
            web.get(PAGE + "{name}", _file),
            web.get(PAGE + "api/fleet", self._watch_fleet),
            web.get(PAGE + "api/timeline", self._spans),
            web.get(PAGE + "api/ended", self._ended),
            web.get(PAGE + "api/jobs/{id}", self._watch_job),
            web.get(PAGE + "api/jobs/{id}/logs", self._logs),
            web.post(PAGE + "api/jobs/{id}/cancel", self._cancel),
        ]

    async def _watch_fleet(self, request: web.Request) -> web.StreamResponse:
        return await _stream(request, feeds.fleet_changes(self._overviews, caller()))

    async def _spans(self, request: web.Request) -> web.Response:
        return _json(await self._timeline.of_last(3600 * (_number(request, "hours", 1, _MAX_HOURS) or 1)))

    async def _ended(self, request: web.Request) -> web.Response:
        jobs = self._fleet.store.latest_ended(_ENDED_SHOWN)
        return _json([feeds.as_shown(job, views.summary(job, self._fleet.core), caller()) for job in jobs])

    async def _watch_job(self, request: web.Request) -> web.StreamResponse:
        return await _stream(request, feeds.job_changes(self._fleet, self._job(request).id, caller()))

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        job = caller().require_own(self._job(request))
        if len(sought := request.query.get("find", "")) > _MAX_SOUGHT or not sought.isprintable():
            raise RefusedError(f"a search is for at most {_MAX_SOUGHT} printable characters")
        wanted = log_feed.Wanted(
            attempt=_number(request, "attempt", 1, 10**6),
            group=request.query.get("group"),
            rank=_number(request, "rank", 0, 10**6),
            tail=_number(request, "tail", 1, log_feed.MAX_TAIL) or log_feed.MAX_TAIL,
            containing=sought,
        )
        return await _stream(request, log_feed.texts(self._fleet, job, wanted))

    async def _cancel(self, request: web.Request) -> web.Response:
        self._fleet.cancel(caller().require_own(self._job(request)).id, caller().name)
        return _json({})

    def _job(self, request: web.Request) -> Job:
        return self._fleet.job(request.match_info["id"], caller().name)


async def _file(request: web.Request) -> web.Response:
    if (name := request.match_info.get("name", "index.html")) not in _files():
        raise NotFoundError(f"the page has no file {name[:80]!r}")
    body = _files()[name]
    headers = _HEADERS | {"Cache-Control": "no-cache", "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type=_TYPES[Path(name).suffix], charset="utf-8", headers=headers)


@cache
def _files() -> dict[str, bytes]:
    return {
        path.name: path.read_bytes() for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES
    }


def _json(value: object) -> web.Response:
    return web.Response(text=codec.dumps(value), content_type="application/json", headers=_HEADERS)


async def _stream(request: web.Request, messages: AsyncGenerator[dict[str, Any]]) -> web.StreamResponse:
    """A line of JSON for each message. An error that comes once the status has been sent is the last of them."""
    response = web.StreamResponse(headers=_HEADERS | {"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    pulse = asyncio.create_task(_pulse(response))
    with suppress(ConnectionError, UnknownCallerError):
        try:
            async with aclosing(messages):
                async for message in messages:
                    still_admitted.get()()
                    await response.write(codec.dumps(message).encode() + b"\n")
        except NodeagentError as error:
            still_admitted.get()()
            await response.write(codec.dumps({"error": error.message}).encode() + b"\n")
        finally:
            pulse.cancel()
    return response


async def _pulse(response: web.StreamResponse) -> None:
    """Tells a quiet feed from a dead one. JSON may begin with spaces."""
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(PULSE)
            await response.write(b" ")


def _number(request: web.Request, name: str, least: int, most: int) -> int | None:
    if (text := request.query.get(name)) is None:
        return None
    if not (re.fullmatch("[0-9]{1,9}", text) and least <= int(text) <= most):
        raise RefusedError(f"{name} must be a whole number from {least} to {most}, not {text[:40]!r}")
    return int(text)
