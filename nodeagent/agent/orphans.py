"""Kills what is left of an attempt whose supervisor did not."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import psutil

from nodeagent.agent import pipes
from nodeagent.agent.assignment import OWNER_VARIABLE
from nodeagent.agent.supervisor.family import describe_survivors

_SEARCH_PATIENCE = 10.0
_AT_ONCE = 256  # Each takes a descriptor.


async def kill_orphans(attempt_id: str, timeout: float) -> str | None:
    """The last resort, for when both of a supervisor's processes were killed and its descendants fell to init.

    They are known by the attempt's random id in their environment, or by descent from one that has it.
    """
    return await kill_all(lambda: _marked(attempt_id), timeout)


async def kill_all(find: Callable[[], dict[psutil.Process, str]], timeout: float) -> str | None:
    """`find` gives processes with their names. Returns a sentence about those that outlive SIGKILL by `timeout`."""
    while True:
        try:  # Reading the environment of a process that is stuck in a driver can block.
            async with asyncio.timeout(max(timeout, _SEARCH_PATIENCE)):
                found = await asyncio.to_thread(find)
        except TimeoutError:
            return "a process on the node is stuck in the kernel, and hides what is left of the attempt"
        if not found:
            return None
        batch = list(islice(found, _AT_ONCE))
        died = await asyncio.gather(*(_kill(process, timeout) for process in batch))
        if names := {each.pid: found[each] for each, dead in zip(batch, died, strict=True) if not dead}:
            return describe_survivors(names, timeout)


async def _kill(process: psutil.Process, timeout: float) -> bool:
    """Says whether it died in time."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return True
    try:
        if process.is_running():  # By its start time: the pidfd is of that process, not of a later one.
            with suppress(ProcessLookupError, PermissionError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            async with asyncio.timeout(timeout):
                await pipes.exit_of(pidfd)
    except TimeoutError:
        return False
    finally:
        os.close(pidfd)
    return True


def _marked(attempt_id: str) -> dict[psutil.Process, str]:
    """With their names."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in found and process.environ().get(OWNER_VARIABLE) == attempt_id:
                for each in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        found[each] = each.name()
    return found
