"""The Python stacks of a job's processes, and which of them are alike."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from nodeagent.model.units import natural_order

RANK, ACTOR, DRIVER, CHILD, LAUNCHER = _ROLES = ("rank", "actor", "driver", "child", "launcher")


@dataclass(frozen=True)
class Frame:
    file: str  # Relative to the job's code, or to site-packages, where it lies there.
    line: int
    function: str


@dataclass(frozen=True)
class Thread:
    frames: tuple[Frame, ...] = ()  # The innermost first.


@dataclass(frozen=True)
class Stack:
    """What one process of a job is doing."""

    node: str
    role: str
    group: str | None = None  # The one that `rank` counts within: in a job of several, or for a WorkerGroup's actor.
    rank: int | None = None
    actor: str | None = None  # An actor's class, or a task's function.
    pid: int | None = None
    threads: tuple[Thread, ...] = ()  # The main one first.
    problem: str | None = None  # Why there are none.

    @property
    def at_work(self) -> tuple[Thread, ...]:
        """The main thread, unless it waits in Ray's loop: an async or a threaded actor does its work in the others."""
        main, others = self.threads[:1], {thread for thread in self.threads[1:] if not _is_rays_own(thread)}
        waits = self.role == ACTOR and main and main[0].frames and main[0].frames[0].function == "main_loop"
        return tuple(sorted(others, key=repr)) if waits and others else main


@dataclass(frozen=True)
class StackGroup:
    """Peers that are doing the same. Peers are the ranks of one worker group, or the actors of one class."""

    odd: bool  # More of their peers are doing some other one thing.
    ranks: tuple[int, ...]
    threads: tuple[Thread, ...]  # Those that were compared, as the first of the processes has them.
    problem: str | None
    processes: tuple[Stack, ...]


def group_alike(stacks: Iterable[Stack]) -> list[StackGroup]:
    """The odd ones first, and the smallest of those before the others."""
    ordered = sorted(stacks, key=lambda each: (each.rank or 0, natural_order(each.node), each.pid or 0))
    groups = []
    for peers in _split(ordered, lambda each: (each.role, each.group, each.actor)):
        # The innermost line changes all the time in a process that is busy. It counts only where nothing else differs.
        if len(alike := _split(peers, _whereabouts)) == 1:
            alike = _split(peers, lambda each: each.at_work)
        usual = max(map(len, alike))
        for same in alike:
            odd = len(same) < usual and same[0].role in (RANK, ACTOR)
            ranks = tuple(dict.fromkeys(each.rank for each in same if each.rank is not None))
            groups.append(StackGroup(odd, ranks, same[0].at_work, same[0].problem, tuple(same)))
    return sorted(groups, key=_turn)


def _is_rays_own(thread: Thread) -> bool:
    return all(frame.file.startswith(("ray/", "threading.py")) for frame in thread.frames)


def _split(stacks: Sequence[Stack], key: Callable[[Stack], Hashable]) -> list[list[Stack]]:
    parts = defaultdict(list)
    for stack in stacks:
        parts[key(stack)].append(stack)
    return list(parts.values())


def _whereabouts(stack: Stack) -> Hashable:
    calls = [thread.frames for thread in stack.at_work if thread.frames]
    return stack.problem, frozenset((replace(frames[0], line=0), *frames[1:]) for frames in calls)


def _turn(group: StackGroup) -> tuple[bool, int, int]:
    role = group.processes[0].role
    return not group.odd, _ROLES.index(role) if role in _ROLES else len(_ROLES), len(group.processes)
