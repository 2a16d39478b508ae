"""An HTTP server that is closed by default."""

import ssl
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar

from aiohttp import web

from nodeagent import errors
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.model.net import join_address
from nodeagent.wire.server import Call, Guard

# For a handler that streams, to call before each piece: it raises once the caller's token is revoked.
still_admitted: ContextVar[Callable[[], None]] = ContextVar("still_admitted")

PAGE = "/web/"
_OPEN_PATHS = {"/healthz", "/metrics"}
_MAX_BODY_BYTES = 4 << 20  # For bodies that are read whole. Uploads are streamed, under a limit of their own.
_STOP_PATIENCE = 0.1  # Seconds. A followed log lasts as long as its job, so there is no point in waiting for requests.
_STATUSES = {
    errors.DeniedError: 403,
    errors.NotFoundError: 404,
    errors.ThrottledError: 429,
    errors.RefusedError: 400,
    errors.UnavailableError: 503,
}


async def serve(
    routes: Iterable[web.RouteDef], address: str, guard: Guard, tls: ssl.SSLContext | None
) -> tuple[web.AppRunner, str]:
    """Starts serving, and returns the server with the address that it got."""

    @web.middleware
    async def gate(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Puts every request to the guard, and turns our errors into statuses. A new route gets both unasked."""
        if request.path in _OPEN_PATHS:
            return await handler(request)
        token, for_page = "", request.path.startswith(PAGE)
        try:
            token = _token(request, for_page)
            if (resource := request.match_info.route.resource) is None:
                guard.recognize(token)
                return await handler(request)  # There is no such route, which is all that it says.
            with guard.admit(Call(f"{request.method} {resource.canonical}", token, request.remote or "")) as check:
                still_admitted.set(check)
                return await handler(request)
        except errors.UnknownCallerError as error:
            if for_page:
                text = f"{error.message}\n  try: nodeagent web, or your token as the password"
                return web.Response(status=401, text=text, headers={"WWW-Authenticate": 'Basic realm="nodeagent"'})
            refusal = RefusedError(error.message, hint='eval "$(nodeagent ray env)"')
            return web.Response(status=403 if token else 401, text=str(refusal), headers={"WWW-Authenticate": "Bearer"})
        except NodeagentError as error:
            return web.Response(
                status=_STATUSES.get(type(error), 500), text=str(error).encode(errors="replace").decode()
            )

    app = web.Application(middlewares=[gate], client_max_size=_MAX_BODY_BYTES)
    app.add_routes([web.get("/healthz", _healthy), *routes])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_STOP_PATIENCE)
    await runner.setup()
    host, _, port = address.rpartition(":")
    try:
        await web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=tls).start()
    except OSError:
        await runner.cleanup()
        raise RefusedError(f"cannot listen on {address}", hint="stop what uses that port, or choose another") from None
    return runner, join_address(*runner.addresses[0][:2])


def _token(request: web.Request, for_page: bool) -> str:
    """A browser gives it as a password, and then sends that with whatever another site has it ask for.

    So that counts for the page alone, and for the page's data only with a header that no other site can set.
    """
    scheme, _, value = (header := request.headers.get("Authorization", "")).partition(" ")
    if not (for_page and scheme == "Basic"):
        return header.removeprefix("Bearer ")
    if request.path.startswith(f"{PAGE}api/") and "X-Nodeagent" not in request.headers:
        raise errors.DeniedError("that request did not come from the page")
    try:
        return b64decode(value).decode().partition(":")[2].strip()
    except ValueError:
        return ""


async def _healthy(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")
