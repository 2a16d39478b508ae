"""A line to the coordinator that carries on across its restarts."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from nodeagent.client.locating import Locate
from nodeagent.errors import NodeagentError, UnavailableError
from nodeagent.wire.channel import bearer, from_status
from nodeagent.wire.v1.coordinator_pb2_grpc import CoordinatorStub

T = TypeVar("T")

_PATIENCE = 10.0  # Seconds that a call waits for a coordinator that is away. Those that follow a job wait for good.
_PAUSE = 0.2
_CLOSE_PATIENCE = 1.0
_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Connection:
    def __init__(self, locate: Locate, progress: Callable[[str], None]) -> None:
        self._locate, self._progress = locate, progress
        self.target = locate()
        self._channel = self.target.channel()
        self._said_away = False  # An array's output is many calls, and one of them says it for all.

    def close(self) -> None:
        """gRPC would wait for ever for a stream that Ctrl-C met before it had a thread to read it."""
        (closer := threading.Thread(target=self._channel.close, daemon=True)).start()
        closer.join(_CLOSE_PATIENCE)

    def another(self) -> "Connection":
        """To the same coordinator. It keeps quiet about any wait."""
        return Connection(self._locate, lambda sentence: None)

    def converse(self, method: str, requests: Callable[[], Iterator[object]]) -> Any:
        """A call in both directions, once its first response has come. `requests` is asked anew at each try."""

        def start() -> Iterator[Any]:
            next(call := self._invoke(method, requests()), None)
            yield call

        return next(self._retried(start, _PATIENCE, resumable=False))

    def explain(self, error: grpc.RpcError) -> NodeagentError:
        if error.code() in _AWAY:
            return UnavailableError(f"the connection to the coordinator at {self.target.address} broke")
        return from_status(error.code(), error.details() or "")

    def call(self, method: str, request: Callable[[], object]) -> Any:
        """Every unary call is safe to repeat."""
        return next(self._retried(lambda: iter([self._invoke(method, request())]), _PATIENCE, resumable=True))

    def stream(self, method: str, request: object) -> Iterator[Any]:
        """A stream that cannot be taken up again once it has begun."""
        return self._retried(lambda: self._responses(method, request), _PATIENCE, resumable=False)

    def resumed(
        self, method: str, request: Callable[[], object], *, for_good: bool, timeout: float | None = None
    ) -> Iterator[Any]:
        """A stream that starts again with a new request. Raises TimeoutError after `timeout` seconds in all."""
        deadline = None if timeout is None else time.monotonic() + timeout

        def start() -> Iterator[Any]:
            return self._responses(method, request(), None if deadline is None else deadline - time.monotonic())

        return self._retried(start, None if for_good else _PATIENCE, resumable=True)

    def _invoke(self, method: str, request: object, timeout: float | None = None) -> Any:
        return getattr(CoordinatorStub(self._channel), method)(request, timeout, metadata=bearer(self.target.token))

    def _responses(self, method: str, request: object, timeout: float | None = None) -> Iterator[Any]:
        call = self._invoke(method, request, timeout)
        try:
            yield from call
        finally:
            call.cancel()

    def _retried(self, start: Callable[[], Iterator[T]], patience: float | None, *, resumable: bool) -> Iterator[T]:
        away_since, begun, waits = None, False, 0
        while True:
            try:
                for response in start():
                    away_since, begun, self._said_away = None, True, False
                    yield response
                return
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise TimeoutError from None
                throttled = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and not begun
                if throttled and (waits := waits + 1) <= _PATIENCE / _PAUSE:
                    time.sleep(_PAUSE)
                    continue
                if error.code() not in _AWAY:
                    raise self.explain(error) from None
            if away_since is None:
                away_since, said, self._said_away = time.monotonic(), self._said_away, True
                if not said:
                    self._progress("waiting for the coordinator; jobs run on without it")
            if (begun and not resumable) or (patience is not None and time.monotonic() - away_since > patience):
                self._said_away = False
                hint = "there: systemctl status nodeagent-coordinator" if self.target.ca else "nodeagent local up"
                raise UnavailableError(f"the coordinator at {self.target.address} cannot be reached", hint)
            time.sleep(_PAUSE)
            if (target := self._locate()) != self.target:
                self.target, self._channel = target, target.channel()
