"""Nodes' certificates: issuing them, and knowing a node by one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from nodeagent.coordinator.keyring import Keyring
from nodeagent.errors import RefusedError, UnknownCallerError
from nodeagent.model.net import node_name
from nodeagent.wire.server import Call

if TYPE_CHECKING:
    from nodeagent.coordinator.authority import Authority

_calling: ContextVar[tuple[str, bytes] | None] = ContextVar("calling", default=None)


def calling_node() -> str | None:
    """None in a fleet without TLS, whose agents share one token."""
    return found[0] if (found := _calling.get()) else None


class Enrolment:
    """It is also the guard of the server for agents. It imports `authority` late, as only a fleet with TLS needs it."""

    def __init__(self, keyring: Keyring, authority: "Authority") -> None:
        self._keyring, self._authority = keyring, authority
        self.port = 0  # Of that server, once it listens.

    def join(self, name: str, certificate_request: str) -> str:
        from nodeagent.coordinator.authority import requested_key

        try:
            node_name(name)
        except ValueError as error:
            raise RefusedError(f"a node must have {error}, not {name[:80]!r}") from None
        key, fingerprint = requested_key(certificate_request)
        self._keyring.add_node(name, fingerprint)
        return self._authority.certify(name, key)

    def renew(self) -> str:
        from nodeagent.coordinator.authority import certified_key

        calling = _calling.get()
        assert calling is not None
        return self._authority.certify(calling[0], certified_key(calling[1])[0])

    def recognize(self, token: str) -> None:
        """The handshake has already turned strangers away."""

    @contextmanager
    def admit(self, call: Call) -> Iterator[Callable[[], None]]:
        from nodeagent.coordinator.authority import certified_key

        if call.certificate is None:
            raise UnknownCallerError("a node's certificate is missing")
        _, fingerprint = certified_key(call.certificate)
        _calling.set((self._keyring.holder_of_key(fingerprint).name, call.certificate))

        def check() -> None:
            self._keyring.holder_of_key(fingerprint)

        yield check
