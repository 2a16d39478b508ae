"""Which of a worker's processes get a signal. It is meant for the trainer, which is seldom alone:

bash -c ─┬─ torchrun ── trainer ── DataLoader workers
         └─ tee
"""

import os
import signal
from collections.abc import Collection, Iterator, Sequence

from nodeagent.agent.supervisor import family, torchrun
from nodeagent.agent.supervisor.family import Process

_SHELLS = frozenset({"sh", "ash", "bash", "dash", "fish", "ksh", "zsh"})
_WRAPPERS = frozenset({"flock", "time", "timeout", "uv"})
_DATA_LOADER = "pt_data_worker"  # PyTorch raises an error in the trainer when one is killed.


def warn(roots: Sequence[Process], number: int, *, insist: bool = True) -> None:
    """Signals the topmost processes that handle it. If none does, and we `insist`, the trainer gets it all the same."""
    listeners = [each for root in roots for each in _listeners(root, number)]
    for process in listeners or [each for root in roots if insist for each in _programs(root)]:
        process.send(number)


def terminate(roots: Sequence[Process]) -> set[int]:
    """Sends SIGTERM to all but what a trainer needs for its checkpoint. Returns the process groups to wait for."""
    sessions = {root.session for root in roots}
    groups: dict[int, list[Process]] = {}
    for process in _unattended(roots, sessions):
        groups.setdefault(process.group, []).append(process)
    for group, members in groups.items():
        spared = [each for each in members if _serves_a_trainer(each)]
        if spared and any(map(_shuts_down_by_itself, members)):
            for process in members:
                if process not in spared:
                    process.send(signal.SIGTERM)
        else:
            signal_group(group, signal.SIGTERM)  # Also reaches what has been forked since we looked.
    return set(groups)


def prompts(roots: Sequence[Process]) -> set[int]:
    """The process groups that hold only shells. At a terminal those ignore SIGTERM, and have nothing to save."""
    processes = list(family.walk(roots))
    return {each.group for each in processes} - {each.group for each in processes if not _is_shell(each)}


def signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _listeners(process: Process, number: int) -> list[Process]:
    if process.handles(number) and not _is_wrapper(process) and process.name != _DATA_LOADER:
        return [process]
    below = [each for child in process.children for each in _listeners(child, number)]
    # A shell comes last. With any trap on EXIT it handles every signal, only to die of it.
    return below or ([process] if _is_shell(process) and process.handles(number) else [])


def _programs(process: Process) -> list[Process]:
    return [each for child in process.children for each in _programs(child)] if _is_wrapper(process) else [process]


def _unattended(roots: Sequence[Process], sessions: Collection[int]) -> Iterator[Process]:
    """Leaves out what has a session of its own under a process that will see to it, as torchrun's ranks have."""
    attended: set[int] = set()
    for process in family.walk(roots):
        if process.session in sessions or process.parent not in attended:
            yield process
        if process.parent in attended or _shuts_down_by_itself(process):
            attended.add(process.pid)


def _shuts_down_by_itself(process: Process) -> bool:
    return process.handles(signal.SIGTERM) and not _is_shell(process) and process.name != _DATA_LOADER


def _serves_a_trainer(process: Process) -> bool:
    """These end by themselves when the trainer does. Without its `tee`, its next print() would raise."""
    reads_a_pipe = process.link("fd/0").startswith("pipe:")
    return process.name == _DATA_LOADER or (reads_a_pipe and not process.handles(signal.SIGTERM))


def _is_shell(process: Process) -> bool:
    return os.path.basename(process.link("exe")) in _SHELLS  # Its name may be that of a script.


def _is_wrapper(process: Process) -> bool:
    return _is_shell(process) or process.name in _WRAPPERS or torchrun.is_torchrun(process)
