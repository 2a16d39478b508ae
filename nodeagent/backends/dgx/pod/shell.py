"""One bash for everything, so that Ray and the command get all that the pre-Ray commands set, limits included."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from shlex import quote


class Shell:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self._bash = subprocess.Popen(
            ["bash"], cwd=folder, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        self._group: int | None = None

    def run(self, command: str, output: Path) -> int:
        """In the shell itself, which it may end."""
        return self._ask(f"{{ {command}\n}} < /dev/null >> {quote(str(output))} 2>&1; echo $?")

    def run_apart(self, command: str, output: Path) -> int:
        """In a process group of its own, for `interrupt`."""
        self._group = self._ask(f"set -m; {command} < /dev/null >> {quote(str(output))} 2>&1 & set +m; echo $!")
        return self._ask("wait $!; echo $?")

    def interrupt(self, grace: float) -> None:
        if self._group is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGTERM)
                deadline = time.monotonic() + grace
                while time.monotonic() < deadline:
                    time.sleep(0.05)
                    os.killpg(self._group, 0)
                os.killpg(self._group, signal.SIGKILL)

    def descendants(self, names: list[str]) -> dict[Path, str]:
        """The folder in /proc of each process with one of those names that came from this shell."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                name = (process / "comm").read_text(errors="replace").strip()
                if name in names and os.getsid(int(process.name)) == self._bash.pid:
                    found[process] = name
        return found

    def _ask(self, line: str) -> int:
        assert self._bash.stdin and self._bash.stdout
        with suppress(BrokenPipeError):
            self._bash.stdin.write(f"{line}\n".encode())
            self._bash.stdin.flush()
        if answer := self._bash.stdout.readline():
            return int(answer)
        raise ShellEnded(self._bash.wait())


class ShellEnded(Exception):
    def __init__(self, code: int) -> None:
        self.code = code if code >= 0 else 128 - code
