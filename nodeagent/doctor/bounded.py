"""Runs a program that may hang, flood its output or leave children behind, at a bounded cost to the caller."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

_PIPE_SIZE = 1 << 20  # the most that a pipe holds, unless root raises that


@dataclass(frozen=True)
class Outcome:
    code: int | None  # negative for a signal; None if the time ran out
    output: str  # the end of stdout and stderr together

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2].strip()


async def run(command: Sequence[str], patience: float, keep: int, env: Mapping[str, str] | None = None) -> Outcome:
    """Return once the program exits or `patience` seconds pass, with the last `keep` bytes of its output.

    Its process group is then killed, and not waited for: a process inside a stalled driver outlives SIGKILL.
    """
    loop, tail = asyncio.get_running_loop(), bytearray()
    reader, writer = os.pipe()
    os.set_blocking(reader, False)

    def read() -> None:
        with suppress(BlockingIOError):
            tail.extend(os.read(reader, _PIPE_SIZE))
            del tail[:-keep]

    loop.add_reader(reader, read)
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=writer, stderr=writer, env=env, start_new_session=True
        )
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await process.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        read()
        return Outcome(process.returncode, tail.decode(errors="replace"))
    finally:
        loop.remove_reader(reader)
        os.close(reader)
        os.close(writer)
