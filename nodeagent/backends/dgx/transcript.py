"""Reads the head's output, in which its reports lie among the command's lines."""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any


def last_report(tail: bytes, mark: str) -> dict[str, Any]:
    """Only a running command writes anything but reports."""
    if not tail:
        return {"state": "preparing", "reason": "the head's pod is starting"}
    return _split(tail.decode(errors="replace").removesuffix("\n").rpartition("\n")[2], mark)[1] or {"state": "running"}


def without_reports(pieces: Iterable[bytes], mark: str) -> Iterator[str]:
    """The command's output, and that of a failed start, which a report carries."""
    held = ""
    for piece in codecs.iterdecode(pieces, "utf-8", errors="replace"):
        *lines, held = (held + piece).split("\n")
        parts = [_split(f"{line}\n", mark) for line in lines]
        shown = "".join(text + report.get("output", "") for text, report in parts)
        if mark not in held:  # A progress bar may never end its line.
            drawn, carriage_return, held = held.rpartition("\r")
            shown += drawn + carriage_return
        if shown:
            yield shown
    if held:
        yield held


def whole_lines(log: bytes) -> bytes:
    """A pod that was killed may not have ended its last line."""
    return log if log.endswith(b"\n") or not log else log + b"\n"


def _split(line: str, mark: str) -> tuple[str, dict[str, Any]]:
    text, found, report = line.rpartition(mark)
    with suppress(ValueError):
        if found and isinstance(fields := json.loads(report), dict):
            return text, fields
    return line, {}


class Place:
    """How far a pod's log has been read, so that a new stream repeats no line and misses none."""

    def __init__(self) -> None:
        self._time = b""
        self._lines = 0  # How many lines had that time.

    @property
    def query(self) -> dict[str, str]:
        return {"timestamps": "true", **({"sinceTime": f"{self._time[:19].decode()}Z"} if self._time else {})}

    def beyond(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """The new lines of a stream that was opened with `query`, without their times."""
        held, start, repeats = b"", self._time, self._lines
        for piece in pieces:
            *lines, held = (held + piece).split(b"\n")
            fresh = []
            for time, _, text in (line.partition(b" ") for line in lines):
                if time == start and repeats:
                    repeats -= 1
                elif time >= start:  # The kubelet writes them at a fixed width.
                    self._time, self._lines = time, self._lines + 1 if time == self._time else 1
                    fresh.append(text + b"\n")
            yield b"".join(fresh)
