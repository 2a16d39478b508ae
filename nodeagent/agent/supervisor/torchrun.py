"""torchrun passes SIGTERM on to its ranks, and kills them 30 s later. A longer grace must not end there."""

import math
import os
import re
import select
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nodeagent.agent.supervisor.family import Process

TIMER = 30.0
_TIMER_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"  # Only recent releases read it.
_RANKS_VARIABLE = "TORCHELASTIC_RUN_ID"


def patience(grace: float) -> dict[str, str]:
    return {_TIMER_VARIABLE: str(math.ceil(grace) + 1)} if grace > TIMER else {}


def is_torchrun(process: Process) -> bool:
    """Also what has torchrun inside it, as `accelerate launch` does."""
    if process.name in ("torchrun", "pt_elastic"):
        return True
    return not process.variable(_RANKS_VARIABLE) and any(each.variable(_RANKS_VARIABLE) for each in process.children)


def hold_back(processes: Iterable[Process]) -> None:
    """Suspends each torchrun that has a fixed timer, until the ranks have exited.

    This is left to the last moment, since torchrun also serves the store that new process groups meet at.
    """
    held = [each for each in processes if is_torchrun(each) and not _reads_the_variable(each)]
    for launcher in held:
        launcher.send(signal.SIGSTOP)
    for launcher in held:
        for rank in launcher.children:
            if rank.session != launcher.session:  # Its helpers, which wait for it, are in its own.
                with suppress(ProcessLookupError):
                    exited = select.poll()
                    exited.register(os.pidfd_open(rank.pid), select.POLLIN)
                    exited.poll()
        launcher.send(signal.SIGCONT)


def _reads_the_variable(launcher: Process) -> bool:
    with suppress(OSError):
        if torch := re.search(rb" (/.*/torch)/_C\.[^/\n]*\.so", launcher.read("maps")):
            return _TIMER_VARIABLE.encode() in Path(os.fsdecode(torch[1]), "distributed/launcher/api.py").read_bytes()
    return False
