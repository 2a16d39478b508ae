"""The head's output: the command's own, between reports for the executor. It goes to the pod's log and to the PVC."""

from __future__ import annotations

import json
import os
import select
import sys
import threading
from contextlib import suppress
from pathlib import Path

OUTPUT_FILE = "output.log"


def report_mark(run: str) -> str:
    return f"[nodeagent {run}] "


class Output:
    def __init__(self, folder: Path, pipe: Path) -> None:
        self.pipe = pipe
        self._mark = report_mark(folder.name)
        self._file = (folder / OUTPUT_FILE).open("ab", buffering=0)
        self._lock = threading.Lock()
        self._ending = threading.Event()
        os.mkfifo(pipe)
        self._copier = threading.Thread(target=self._copy, args=[os.open(pipe, os.O_RDWR)], daemon=True)
        self._copier.start()

    def report(self, **fields: object) -> None:
        if not self._ending.is_set():
            self._report(fields)

    def close(self, **fields: object) -> None:
        """The last report, after all that the command wrote."""
        self._ending.set()
        self._copier.join(10)
        self._report(fields)

    def _report(self, fields: object) -> None:
        self._write(f"{self._mark}{json.dumps(fields)}\n".encode())

    def _copy(self, pipe: int) -> None:
        while True:
            ending = self._ending.is_set()
            if select.select([pipe], [], [], 0.1)[0]:
                self._write(os.read(pipe, 1 << 16))
            elif ending:
                return

    def _write(self, data: bytes) -> None:
        with self._lock:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            with suppress(OSError):  # A full PVC must not end the job.
                self._file.write(data)
