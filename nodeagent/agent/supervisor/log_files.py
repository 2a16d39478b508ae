"""How a log lies on disk: in parts, each named by the position of its first byte in the whole output.

    0.log    0.log.262144 ... 0.log.19791872    0.log.19922944
    kept     dropped, oldest first, at the cap  being written

Parts are only ever appended to or removed whole, so readers need no lock.
"""

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MIN_CAP = 4096  # Leaves room before a gap for the notice that readers put there.


class CappedFile:
    """Keeps everything up to `cap` bytes. Beyond that, a quarter of `cap` from the start and the rest from the end."""

    def __init__(self, path: Path, cap: int) -> None:
        self._path, self._cap = path, max(cap, _MIN_CAP)
        self._head = self._cap // 4
        self._file = _create(path)
        self._size, self._part_end = 0, self._head
        self._later_parts: deque[int] = deque()

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._size == self._part_end:
                self._start_part()
            chunk = rest[: self._part_end - self._size]
            while self._later_parts and self._head + self._size + len(chunk) - self._later_parts[0] > self._cap:
                _part(self._path, self._later_parts.popleft()).unlink(missing_ok=True)
            count = os.write(self._file, chunk)
            self._size, rest = self._size + count, rest[count:]

    def _start_part(self) -> None:
        full, self._file = self._file, _create(_part(self._path, self._size))
        os.close(full)
        self._later_parts.append(self._size)
        self._part_end += self._cap // 8


@dataclass
class StoredLog:
    path: Path
    starts: list[int] = field(default_factory=list)  # Of the parts that were there when it was listed, ascending.

    def size(self) -> int:
        """Of the whole output, with what has been dropped."""
        while True:
            try:
                return self.starts[-1] + _part(self.path, self.starts[-1]).lstat().st_size
            except FileNotFoundError:
                if not self._list_again():
                    return 0

    def read(self, offset: int, count: int) -> tuple[int, bytes]:
        """Up to `count` bytes in a row, and their position: `offset`, or the first after it that has been kept."""
        while True:
            holder = max((start for start in self.starts if start <= offset), default=0)
            for start in [holder, *(start for start in self.starts if start > offset)]:
                if data := self._read_from(start, max(start, offset), count):
                    return max(start, offset), data
            if _part(self.path, self.starts[-1]).exists() or not self._list_again():
                return offset, b""

    def end(self, count: int) -> tuple[int, bytes]:
        """The last `count` bytes or, after a gap, fewer; and their position."""
        size = self.size()
        offset, data = self.read(max(size - count, 0), count)
        return self.read(offset + len(data), count) if offset + len(data) < size else (offset, data)

    def _read_from(self, start: int, offset: int, count: int) -> bytes:
        data = b""
        with suppress(FileNotFoundError):
            while len(data) < count:
                descriptor = os.open(_part(self.path, start), os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    data += os.pread(descriptor, count - len(data), offset + len(data) - start)
                finally:
                    os.close(descriptor)
                if start == offset + len(data):
                    break
                start = offset + len(data)  # If there is a next part, this is its name.
        return data

    def _list_again(self) -> bool:
        """For when the writer has gone past every part that was listed. False if the log itself is gone."""
        if found := stored_logs(self.path.parent).get(self.path.stem):
            self.starts = found.starts
        return found is not None


def stored_logs(folder: Path) -> dict[str, StoredLog]:
    """By name."""
    logs: dict[str, StoredLog] = {}
    with suppress(FileNotFoundError):
        for entry in os.listdir(folder):
            name, is_log, start = entry.partition(".log")
            if is_log and (not start or start[1:].isdecimal()):
                logs.setdefault(name, StoredLog(folder / f"{name}.log")).starts.append(int(start[1:] or 0))
    for log in logs.values():
        log.starts.sort()
    return logs


def _part(path: Path, start: int) -> Path:
    return path.with_name(f"{path.name}.{start}") if start else path


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
