"""The check-up's process: `python -m nodeagent.doctor.child SUBJECT`. It prints each finding as a line of JSON.

Each check runs in a fork of its own, all at once, so a hung mount or a crashing driver costs only that check.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

from nodeagent.doctor import clock, disk, fabric, gpus, limits, network, shm, tools
from nodeagent.doctor.subject import PATIENCE, Check, Subject
from nodeagent.model import codec
from nodeagent.model.status import Finding

Examine = Callable[[Check, Subject], Iterable[Finding]]

_CHECKS: dict[str, Examine] = {
    "driver": gpus.examine,
    "time": clock.examine,
    "limits": limits.examine,
    "shm": shm.examine,
    "disk": disk.examine,
    "uv": tools.examine_uv,
    "python": tools.examine_python,
    "infiniband": fabric.examine,
    "network": network.examine,
}
_IF_STUCK = "look in the kernel log (dmesg) for a stalled driver, device or mount"


class _Fork:
    def __init__(self, check: Check, examine: Examine, subject: Subject) -> None:
        self._check = check
        self._patience = subject.gpu_timeout if examine is gpus.examine else PATIENCE
        self._deadline = time.monotonic() + self._patience
        self._answer, theirs = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(target=self._work, args=(examine, subject, theirs))
        with theirs:
            self._process.start()

    def findings(self) -> list[Finding]:
        try:
            if self._answer.poll(max(self._deadline - time.monotonic(), 0)):
                return list(self._answer.recv())
            return [self._check.failure(f"the check got no answer within {self._patience:g} s", _IF_STUCK)]
        except EOFError:
            return [self._check.failure("the check crashed", _IF_STUCK)]
        finally:
            self._process.kill()

    def _work(self, examine: Examine, subject: Subject, answer: Connection) -> None:
        for stream in (1, 2):  # NVIDIA's library prints warnings
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            answer.send(list(examine(self._check, subject)))
        except Exception as error:
            answer.send([self._check.failure(f"the check failed: {error}", "mend what it names, or report a bug")])


def main(subject: Subject) -> None:
    forks = [_Fork(Check(subject.name, name), examine, subject) for name, examine in _CHECKS.items()]
    for fork in forks:
        for finding in fork.findings():
            print(codec.dumps(finding), flush=True)
    os._exit(0)  # a normal exit would wait for the forks, and one inside a stalled driver outlives SIGKILL


if __name__ == "__main__":
    main(codec.loads(Subject, sys.argv[1]))
