"""A gRPC server that is closed by default, with standard health and reflection."""

import functools
import hmac
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nodeagent.errors import NodeagentError, RefusedError, UnknownCallerError
from nodeagent.wire.channel import SERVER_OPTIONS, to_status

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(frozen=True)
class Call:
    action: str  # An RPC's name, or a route's method and path.
    token: str = field(repr=False)
    peer: str = ""
    certificate: bytes | None = None


class Guard(Protocol):
    def recognize(self, token: str) -> object:
        """Raises UnknownCallerError before a stranger's request is even read."""

    def admit(self, call: Call) -> AbstractContextManager[Callable[[], None]]:
        """Lasts as long as the call, and gives a check to make before each response and each later request."""


@dataclass(frozen=True)
class OneToken:
    """A guard that lets the token's holder do everything."""

    token: str = field(repr=False)

    def recognize(self, token: str) -> None:
        if not hmac.compare_digest(token.encode(errors="replace"), self.token.encode()):
            raise UnknownCallerError("the token is missing or wrong")

    def admit(self, call: Call) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)


async def serve(
    service: str,
    register: Callable[[grpc.aio.Server], None],
    address: str,
    guard: Guard,
    tls: grpc.ServerCredentials | None = None,
) -> tuple[grpc.aio.Server, str]:
    """Starts serving, and returns the server with the address that it got."""
    server = grpc.aio.server(interceptors=[_Gate(guard)], options=SERVER_OPTIONS)
    register(server)
    checks = health.aio.HealthServicer()
    await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise RefusedError(f"cannot listen on {address}", hint="stop what uses that port, or choose another") from None
    await server.start()
    return server, f"{address.rpartition(':')[0]}:{port}"


class _Gate(grpc.aio.ServerInterceptor):
    """Puts every call to the guard, and turns our errors into statuses. A new RPC gets both unasked."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return handler
        token = str(dict(details.invocation_metadata or ()).get("authorization", "")).removeprefix("Bearer ")
        try:
            self._guard.recognize(token)
        except NodeagentError as error:
            return grpc.stream_stream_rpc_method_handler(functools.partial(_turn_away, error))

        def admit(context: Context) -> AbstractContextManager[Callable[[], None]]:
            certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
            return self._guard.admit(Call(details.method.rpartition("/")[2], token, context.peer(), certificate))

        kind = "_".join("stream" if it else "unary" for it in (handler.request_streaming, handler.response_streaming))
        wrap = _streaming if handler.response_streaming else _unary
        return handler._replace(**{kind: functools.partial(wrap, admit, getattr(handler, kind))})


async def _turn_away(error: NodeagentError, requests: object, context: Context) -> None:
    await context.abort(*to_status(error))


async def _unary(admit: Any, method: Any, request: object, context: Context) -> Any:
    try:
        with admit(context):
            return await method(request, context)
    except NodeagentError as error:
        await context.abort(*to_status(error))


async def _streaming(admit: Any, method: Any, request: object, context: Context) -> AsyncIterator[Any]:
    try:
        with admit(context) as check:
            request = _Checked(request, check) if isinstance(request, AsyncIterable) else request
            async with aclosing(method(request, context)) as responses:
                async for response in responses:
                    check()
                    yield response
    except NodeagentError as error:
        await context.abort(*to_status(error))


class _Checked:
    """A stream's requests. Someone who is revoked must not go on typing into a job, even with nothing coming back."""

    def __init__(self, requests: AsyncIterable[Any], check: Callable[[], None]) -> None:
        self._requests, self._check, self._begun = aiter(requests), check, False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        request = await anext(self._requests)
        if self._begun:
            self._check()
        self._begun = True
        return request
