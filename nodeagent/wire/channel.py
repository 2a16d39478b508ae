"""What both ends of every connection agree on."""

from dataclasses import dataclass, field
from typing import Any

import grpc

from nodeagent.errors import (
    DeniedError,
    NodeagentError,
    NotFoundError,
    RefusedError,
    ThrottledError,
    UnavailableError,
    UnknownCallerError,
)
from nodeagent.wire.tls import COORDINATOR_NAME

CHUNK_BYTES = 256 * 1024

_SHARED: list[tuple[str, Any]] = [
    # These pings are the heartbeat: a peer that is silent for their sum, 30 s, is unreachable.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_SHARED,
    ("grpc.max_receive_message_length", 32 * 1024 * 1024),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.so_reuseport", 0),  # Or a second daemon would silently share the first one's port.
]
CHANNEL_OPTIONS = [
    *_SHARED,
    ("grpc.max_receive_message_length", -1),  # A node must hear its orders, however many jobs it is given at once.
    ("grpc.enable_http_proxy", 0),  # A site's proxy is for the internet, not for the fleet.
    ("grpc.use_local_subchannel_pool", 1),  # A connection per channel, so that no transfer delays an order.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
]

_CODES = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    UnknownCallerError: grpc.StatusCode.UNAUTHENTICATED,
    DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    ThrottledError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    RefusedError: grpc.StatusCode.INVALID_ARGUMENT,
    UnavailableError: grpc.StatusCode.FAILED_PRECONDITION,  # UNAVAILABLE would mean the coordinator itself.
}


@dataclass(frozen=True)
class Target:
    """A coordinator, and what it takes to call it. The last three are PEM; a node has them all, and no token."""

    address: str
    token: str = field(repr=False)
    ca: str | None = None  # None is no TLS, which is for loopback alone.
    key: str | None = field(default=None, repr=False)
    certificate: str | None = None

    def channel(self, api: Any = grpc) -> Any:
        """`api` is grpc, or grpc.aio."""
        if self.ca is None:
            return api.insecure_channel(self.address, CHANNEL_OPTIONS)
        tls = grpc.ssl_channel_credentials(
            *(pem.encode() if pem else None for pem in (self.ca, self.key, self.certificate))
        )
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", COORDINATOR_NAME)]
        return api.secure_channel(self.address, tls, options)


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


def to_status(error: NodeagentError) -> tuple[grpc.StatusCode, str]:
    # Details travel as a header, and gRPC drops headers past 8 KiB.
    details = str(error).encode(errors="backslashreplace")[:2500].decode(errors="ignore")
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL), details


def from_status(code: grpc.StatusCode, details: str) -> NodeagentError:
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return RefusedError("the coordinator is too old for that", hint="upgrade it")
    message, _, hint = details.partition("\n  try: ")
    return next((kind for kind, known in _CODES.items() if known is code), NodeagentError)(message, hint or None)
