"""Follows a job or a cluster, and its pods."""

import json
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from nodeagent.backends.kuberay.api import BROKEN, Api, lines
from nodeagent.backends.kuberay.manifests import RUN
from nodeagent.backends.kuberay.rules import Json
from nodeagent.backends.kuberay.states import Seen
from nodeagent.errors import NodeagentError, UnavailableError

PATIENCE = 300  # Seconds without the API server. Its upgrade must not end the wait for a long job.
_WATCH_SECONDS = 120  # The server then ends a watch, so that a longer silence means a dead connection.


def changes(api: Api, first: Seen, timeout: float | None = None) -> Generator[Seen]:
    """How it is now and after each change, until it has been deleted. After `timeout` it raises TimeoutError."""
    deadline = None if timeout is None else time.monotonic() + timeout
    changed = threading.Event()
    mirrors = [_Mirror(api, plural, f"{RUN}={first.run}", changed) for plural in (first.plural, "pods")]
    try:
        seen = first
        while True:
            yield seen
            if seen.gone:
                return
            while True:
                if not changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise TimeoutError(f"after {timeout:g} s, {seen.name} is {seen.status.state}: {seen.status.reason}")
                changed.clear()
                resources, pods = (mirror.items() for mirror in mirrors)
                if resources is not None and pods is not None:
                    break
            seen = Seen(resources[0], pods) if resources else Seen(seen.resource, pods, gone=True)
    finally:
        for mirror in mirrors:
            mirror.close()


class _Mirror:
    """A copy of the resources that have a label, which a thread keeps up to date."""

    def __init__(self, api: Api, plural: str, selector: str, changed: threading.Event) -> None:
        self._api, self._plural, self._selector, self._changed = api, plural, selector, changed
        self._items: dict[str, Json] | None = None
        self._version: str | None = None
        self._error: NodeagentError | None = None
        self._reply: Any = None
        self._closed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def items(self) -> list[Json] | None:
        """None until they have been listed."""
        if self._error:
            raise self._error
        return None if self._items is None else list(self._items.values())

    def close(self) -> None:
        self._closed.set()
        with suppress(AttributeError, ValueError, RuntimeError, OSError):  # There is no reply, or it has ended.
            self._reply.shutdown()

    def _run(self) -> None:
        failing_since = None
        while not self._closed.is_set():
            try:
                self._watch()
            except (*BROKEN, ValueError):
                pass  # The server had answered. The next watch goes on from the last event.
            except NodeagentError as error:
                failing_since = failing_since or time.monotonic()
                if not isinstance(error, UnavailableError) or time.monotonic() - failing_since > PATIENCE:
                    self._error = error
                    self._changed.set()
                    return
                continue
            failing_since = None
            self._closed.wait(0.2)

    def _watch(self) -> None:
        if self._version is None:
            listing = self._api.list(self._plural, labelSelector=self._selector)
            self._items = {item["metadata"]["uid"]: item for item in listing["items"]}
            self._version = listing["metadata"]["resourceVersion"]
            self._changed.set()
        query = {"labelSelector": self._selector, "resourceVersion": self._version, "allowWatchBookmarks": "true"}
        query |= {"watch": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        self._reply = self._api.open("GET", self._plural, None, patience=_WATCH_SECONDS + 30, **query)
        if self._closed.is_set():
            self.close()
        for event in map(json.loads, lines(self._reply)):
            if event["type"] == "ERROR":  # As a rule 410: the server no longer knows what has happened since.
                self._version = None
                return
            metadata = event["object"]["metadata"]
            self._version = metadata["resourceVersion"]
            if event["type"] != "BOOKMARK":
                others = {uid: item for uid, item in (self._items or {}).items() if uid != metadata["uid"]}
                self._items = others if event["type"] == "DELETED" else {**others, metadata["uid"]: event["object"]}
                self._changed.set()
