"""Many workers' output on one screen."""

import re
from typing import IO

from nodeagent.model.status import LogChunk

# After a newline, or a carriage return that redraws a progress bar; not within \r\n, nor at the chunk's end.
_LINE_START = re.compile(rb"(?:\n|\r(?!\n))(?=[^\r\n]|\r?\n)")


class Transcript:
    """Puts the rank in front of each line, unless `plain`. Set-up scripts' output goes to `aside`."""

    def __init__(self, out: IO[bytes], aside: IO[bytes], *, plain: bool) -> None:
        self._out, self._aside, self._plain = out, aside, plain
        self._unfinished: bytes | None = None  # The prefix of the line that the cursor is in.
        self._returned = False  # Whether the cursor is back at that line's start.

    def write(self, chunk: LogChunk, job: str = "") -> None:
        """`job` is for where several jobs share the screen."""
        if chunk.rank is None:
            lines = chunk.data.splitlines()
            _send(self._aside, b"".join(_prefix(job, chunk.node, "setup") + line + b"\n" for line in lines))
        elif self._plain:
            _send(self._out, chunk.data)
        else:
            _send(self._out, self._prefixed(_prefix(job, chunk.group, f"rank {chunk.rank}"), chunk.data))

    def finish(self) -> None:
        if self._unfinished is not None:
            _send(self._out, b"\n")

    def _prefixed(self, prefix: bytes, data: bytes) -> bytes:
        start = b"\n" if self._unfinished not in (None, prefix) else b""
        in_line = self._unfinished == prefix and (not self._returned or data.startswith(b"\n"))
        if not in_line and not (data.startswith(b"\r") and not data.startswith(b"\r\n")):
            start += prefix
        self._unfinished, self._returned = None if data.endswith(b"\n") else prefix, data.endswith(b"\r")
        return start + _LINE_START.sub(lambda found: found[0] + prefix, data)


def _prefix(*words: str | None) -> bytes:
    return f"[{' '.join(filter(None, words))}] ".encode()


def _send(stream: IO[bytes], data: bytes) -> None:
    stream.write(data)
    stream.flush()
