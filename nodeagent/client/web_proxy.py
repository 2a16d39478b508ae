"""Brings the coordinator's page to a port on loopback. It holds the login and the CA, so the browser needs neither.

Whoever shows a code, which is good once, gets a key. The page keeps that itself and sends it in a header: a cookie
would go with other sites' requests too, and to every other port of this host.
"""

import asyncio
import secrets
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from yarl import URL

from nodeagent.client.client import Client
from nodeagent.client.locating import default_fleet
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.wire.tls import COORDINATOR_NAME

_OWN_NAMES = ("127.0.0.1", "localhost")
_NOT_PASSED_ON = {"connection", "content-length", "transfer-encoding", "www-authenticate"}
_DASHBOARD_PORT = 8265
_RAY_COOKIE = "ray-authentication-token"
_CONNECT_PATIENCE = 10.0


class WebProxy:
    def __init__(self, client: Client, announce: Callable[[str], None]) -> None:
        """`announce` is given an address that signs a browser in, and a new one whenever that has been used."""
        self._client, self._announce = client, announce
        self._target = default_fleet()()
        # By the name that the login has, which may be a tunnel's or an alias.
        served_at = urlsplit(client.ray_env()["RAY_ADDRESS"])
        self._origin = f"{served_at.scheme}://{self._target.address.rpartition(':')[0]}:{served_at.port}"
        self._key, self._code, self._port = secrets.token_urlsafe(32), "", 0
        self._dashboards: dict[str, int] = {}  # The local port for each job.
        self._stack = AsyncExitStack()

    @asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator[None]:
        tls = ssl.create_default_context(cadata=self._target.ca) if self._target.ca else True
        async with self._stack:
            self._session = await self._stack.enter_async_context(
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(ssl=tls, limit=0),
                    timeout=aiohttp.ClientTimeout(connect=_CONNECT_PATIENCE),
                )
            )
            await self._check_coordinator()
            await self._listen(port)
            self._renew_code()
            yield

    async def _check_coordinator(self) -> None:
        try:
            async with await self._ask("GET", "/web/", {}) as answer:
                if answer.status != 200:
                    raise RefusedError(f"the coordinator at {self._origin} serves no page", hint="upgrade it")
        except (aiohttp.ClientError, TimeoutError):
            raise NodeagentError(f"{self._origin} cannot be reached", hint="open that port in the firewall") from None

    async def _listen(self, port: int) -> None:
        app = web.Application(middlewares=[_only_from_here], client_max_size=1024)
        app.add_routes(
            [
                web.get("/", _to_page),
                web.get("/web/", self._pass_on),
                web.get(r"/web/{name:[a-z]+\.[a-z]+}", self._pass_on),
                web.route("*", "/web/api/{rest:.+}", self._pass_on_with_key),
                web.post("/web/session", self._sign_in),
                web.post("/web/dashboards/{id}", self._open_dashboard),
            ]
        )
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        except OSError:
            raise RefusedError(f"cannot listen on port {port}", hint="another --port, or none") from None
        self._port = runner.addresses[0][1]

    def _renew_code(self) -> None:
        self._code = secrets.token_urlsafe(24)
        self._announce(f"http://127.0.0.1:{self._port}/web/#code={self._code}")

    async def _sign_in(self, request: web.Request) -> web.Response:
        if not secrets.compare_digest(await request.read(), self._code.encode()):
            raise web.HTTPUnauthorized(text="that address has been used; `nodeagent web` has printed a new one")
        self._renew_code()
        return web.json_response({"key": self._key})

    def _require_key(self, request: web.Request) -> None:
        if not secrets.compare_digest(
            request.headers.get("X-Nodeagent", "").encode(errors="replace"), self._key.encode()
        ):
            raise web.HTTPUnauthorized(text="this browser is not signed in")

    async def _pass_on_with_key(self, request: web.Request) -> web.StreamResponse:
        self._require_key(request)
        return await self._pass_on(request)

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        cached = {name: request.headers[name] for name in ["If-None-Match"] if name in request.headers}
        try:
            answer = await self._ask(request.method, request.rel_url.raw_path_qs, cached)
        except (aiohttp.ClientError, TimeoutError):
            raise web.HTTPBadGateway(text="the coordinator cannot be reached; jobs run on without it") from None
        async with answer:
            headers = {name: value for name, value in answer.headers.items() if name.lower() not in _NOT_PASSED_ON}
            response = web.StreamResponse(status=answer.status, headers=headers)
            with suppress(aiohttp.ClientError, ConnectionError):  # The page dials again when a feed breaks off.
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
        return response

    async def _ask(self, method: str, path: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        return await self._session.request(
            method,
            URL(self._origin + path, encoded=True),
            headers=headers | {"Authorization": f"Bearer {self._target.token}"},
            server_hostname=COORDINATOR_NAME if self._target.ca else None,
            allow_redirects=False,
        )

    async def _open_dashboard(self, request: web.Request) -> web.Response:
        """Forwards a port to it, and sets the cookie that the dashboard itself would set once given its token."""
        self._require_key(request)
        job = request.match_info["id"]
        try:
            token = (await asyncio.to_thread(self._client.ray_env, job))["RAY_AUTH_TOKEN"]
            if job not in self._dashboards:
                forward = await asyncio.to_thread(self._client.forward, job, _DASHBOARD_PORT, local_port=0)
                self._dashboards[job] = self._stack.enter_context(forward).port
        except NodeagentError as error:
            raise web.HTTPBadRequest(text=error.message) from None
        response = web.json_response({"url": f"http://{request.url.host}:{self._dashboards[job]}/"})
        response.set_cookie(_RAY_COOKIE, token, httponly=True, samesite="Strict")
        return response


@web.middleware
async def _only_from_here(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """A site that has pointed its own name at loopback still sends that name. The port may be a tunnel's."""
    own = f"http://{request.host}"
    if request.host.partition(":")[0] not in _OWN_NAMES or request.headers.get("Origin", own) != own:
        raise web.HTTPForbidden(text="only the page at 127.0.0.1 may ask")
    return await handler(request)


async def _to_page(request: web.Request) -> web.Response:
    raise web.HTTPFound("/web/")
