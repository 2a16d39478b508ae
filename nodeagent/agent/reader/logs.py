"""Reads an attempt's logs from given offsets or from near their ends, and follows or searches them."""

import ctypes
import os
import select
import time
from collections.abc import Iterator
from pathlib import Path

from nodeagent.agent.assignment import Workspace
from nodeagent.agent.supervisor.log_files import StoredLog, stored_logs
from nodeagent.model.attempt import SETUP_LOG
from nodeagent.model.node import LogsQuery, Piece

_CHUNK_BYTES = 256 * 1024
_IN_MODIFY = 0x2
# One print() can be several writes. An unfinished line waits this long for its end, so that other ranks' lines do not
# land in the middle of it; then it goes as it is, as a progress bar must.
_LINE_PATIENCE = 0.2
_GAP_NOTICE = b"\n[nodeagent: log truncated: %d bytes were dropped here, to stay within the node's max_log_size]\n"


class _Tail:
    def __init__(self, name: str, offset: int) -> None:
        self.waiting_since: float | None = None  # When an unfinished line was first seen.
        self._name, self._offset = name, offset

    def read(self, log: StoredLog, *, patient: bool) -> Piece | None:
        start, found = log.read(self._offset, _CHUNK_BYTES)
        data = found
        overdue = self.waiting_since is not None and time.monotonic() - self.waiting_since >= _LINE_PATIENCE
        whole_lines = data[: data.rfind(b"\n") + 1]
        if len(data) == _CHUNK_BYTES:
            data = whole_lines or data
        elif patient and (whole_lines or not overdue):
            data = whole_lines
        if len(data) == len(found):
            self.waiting_since = None
        elif data or self.waiting_since is None:
            self.waiting_since = time.monotonic()
        if not data:
            return None
        # The notice stands in for the last bytes of the gap, so the piece still ends where the next one starts.
        notice = _GAP_NOTICE % (start - self._offset) if start > self._offset else b""
        self._offset = start + len(data)
        return Piece(notice + data, self._name, start - len(notice))

    def rest(self, log: StoredLog) -> Iterator[Piece]:
        """Up to the size that it has now, or a fast writer would keep `logs` from ever returning."""
        size = log.size()
        while self._offset < size and (piece := self.read(log, patient=False)):
            yield piece


def read_logs(workspace: Workspace, query: LogsQuery, ended_fd: int, answer_fd: int) -> Iterator[Piece]:
    tails: dict[str, _Tail] = {}

    def current_tails() -> Iterator[tuple[_Tail, StoredLog]]:
        logs = stored_logs(workspace.logs)
        names = [name for name in logs if query.wants(name) and (name == SETUP_LOG or name.isdecimal())]
        for name in sorted(names, key=lambda name: -1 if name == SETUP_LOG else int(name)):
            if name not in tails:
                tails[name] = _Tail(name, query.offsets.get(name) or _start(logs[name], query.tail))
            yield tails[name], logs[name]

    if query.follow:
        changes = _watch(workspace.logs)
        while True:
            pieces = [piece for tail, log in current_tails() if (piece := tail.read(log, patient=not query.eager))]
            yield from pieces
            sleepless = changes is None or any(tail.waiting_since for tail in tails.values())
            timeout = 0 if pieces else _LINE_PATIENCE / 2 if sleepless else None
            ready, _, _ = select.select([ended_fd] if changes is None else [ended_fd, changes], [], [], timeout)
            if ended_fd in ready:
                break
            if changes is not None and ready:
                os.read(changes, 65536)
    for tail, log in current_tails():
        yield from _matching(tail.rest(log), query.containing, answer_fd) if query.containing else tail.rest(log)


def _start(log: StoredLog, tail: int) -> int:
    """Of the first whole line in the last `tail` bytes or, if no line begins there, of those bytes."""
    if tail <= 0 or (size := log.size()) <= tail:
        return 0
    start, data = log.read(size - tail - 1, min(tail, _CHUNK_BYTES))
    return start + max(data.find(b"\n"), 0) + 1


def _matching(pieces: Iterator[Piece], text: str, answer_fd: int) -> Iterator[Piece]:
    sought, asker_gone = text.encode().lower(), select.poll()
    asker_gone.register(answer_fd, select.POLLERR)
    for piece in pieces:
        if asker_gone.poll(0):  # While nothing is found, no write would tell.
            return
        if sought in piece.data.lower():
            lines = (line + b"\n" for line in piece.data.split(b"\n") if sought in line.lower())
            yield Piece(b"".join(lines), piece.name, piece.offset)


def _watch(folder: Path) -> int | None:
    """An inotify descriptor, or None where the user has run out of them, and we must look from time to time."""
    libc = ctypes.CDLL(None)
    descriptor = int(libc.inotify_init1(os.O_CLOEXEC))
    return (
        descriptor if descriptor >= 0 and libc.inotify_add_watch(descriptor, bytes(folder), _IN_MODIFY) >= 0 else None
    )
