"""An attempt's cgroup, from the inside: putting the job's processes under its limits, and telling when they hit one."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nodeagent.agent.assignment import Assignment
from nodeagent.model.status import Failure
from nodeagent.model.units import format_size

SUPERVISOR, JOB = "supervisor", "job"  # The two cgroups within an attempt's.

_DEATHS = ("worker_failed", "setup_failed", "preparer_died", "ray_failed", "head_died", "node_died")
_UNLIMITED = 1 << 62  # Version 1 has no word for it.


class Confinement:
    def __init__(self, folders: Sequence[str]) -> None:
        """Moves this process in, while it is root. The kernel judges a later move by who opened the file."""
        for folder in folders:
            Path(folder, SUPERVISOR, "cgroup.procs").write_text("0")
        self._entrances = [os.open(Path(folder, JOB, "cgroup.procs"), os.O_WRONLY) for folder in folders]

    def __bool__(self) -> bool:
        return bool(self._entrances)

    def enter(self) -> None:
        """Puts the calling process, and all that it starts, under the job's limits."""
        for entrance in self._entrances:
            os.write(entrance, b"0")


def explained(failure: Failure, assignment: Assignment) -> Failure:
    """The same failure, as an out-of-memory kill if there has been one."""
    if failure.code not in _DEATHS:
        return failure
    if not re.search(r"^oom_kill [1-9]", _read(assignment, "memory.events", "memory.oom_control"), re.MULTILINE):
        return failure
    limit = _read(assignment, "memory.max", "memory.limit_in_bytes").strip()
    if limit.isdecimal() and int(limit) < _UNLIMITED:
        cause = f"the job ran out of memory (its limit on this node is {format_size(int(limit))})"
        hint = "a larger --memory, which is per bundle; /dev/shm and Ray's object store count too"
    else:
        cause, hint = "the node ran out of memory", None
    return replace(failure, code="out_of_memory", message=f"{cause}, and {failure.message}", hint=hint)


def _read(assignment: Assignment, *names: str) -> str:
    """A file of the job's cgroup, by its names in both versions."""
    for file in (Path(folder, JOB, name) for folder in assignment.cgroups for name in names):
        with suppress(OSError):
            return file.read_text()
    return ""
