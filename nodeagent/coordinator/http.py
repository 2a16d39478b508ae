"""An HTTP server that is closed by default."""

import hmac
from collections.abc import Awaitable, Callable, Iterable

from aiohttp import web

from nodeagent.errors import NodeagentError, NotFoundError, RefusedError, UnavailableError
from nodeagent.model.net import join_address

_OPEN_PATHS = {"/healthz", "/metrics"}
_MAX_BODY_BYTES = 4 << 20  # For bodies that are read whole. Uploads are streamed, under a limit of their own.
_STOP_PATIENCE = 0.1  # Seconds. A followed log lasts as long as its job, so there is no point in waiting for requests.
_STATUSES = ((NotFoundError, 404), (RefusedError, 400), (UnavailableError, 503), (NodeagentError, 500))


async def serve(routes: Iterable[web.RouteDef], address: str, token: str) -> tuple[web.AppRunner, str]:
    """Starts serving, and returns the server with the address that it got."""
    expected = f"Bearer {token}".encode()

    @web.middleware
    async def gate(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Lets in only callers with the token, and turns our errors into statuses. A new route gets both unasked."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(given, expected):
            refusal = RefusedError("the token is missing or wrong", hint='eval "$(nodeagent ray env)"')
            return web.Response(status=403 if given else 401, text=str(refusal), headers={"WWW-Authenticate": "Bearer"})
        try:
            return await handler(request)
        except NodeagentError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            return web.Response(status=status, text=str(error).encode(errors="replace").decode())

    app = web.Application(middlewares=[gate], client_max_size=_MAX_BODY_BYTES)
    app.add_routes([web.get("/healthz", _healthy), *routes])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_STOP_PATIENCE)
    await runner.setup()
    host, _, port = address.rpartition(":")
    try:
        await web.TCPSite(runner, host.strip("[]"), int(port)).start()
    except OSError:
        await runner.cleanup()
        raise RefusedError(f"cannot listen on {address}", hint="stop what uses that port, or choose another") from None
    return runner, join_address(*runner.addresses[0][:2])


async def _healthy(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")
