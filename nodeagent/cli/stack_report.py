"""Groups of stacks, for people."""

from collections.abc import Sequence
from itertools import groupby

from nodeagent.model.stacks import ACTOR, CHILD, LAUNCHER, StackGroup
from nodeagent.model.units import counted, listed, natural_order


def describe(group: StackGroup) -> str:
    nodes = sorted({each.node for each in group.processes}, key=natural_order)
    pids = [str(each.pid) for each in group.processes if each.pid]
    which = f" (pid {', '.join(pids)})" if 0 < len(pids) <= 4 else ""
    lines = [f"{_who(group)} on {listed(nodes)}{which}{': the odd one out' if group.odd else ''}"]
    for number, thread in enumerate(group.threads):
        lines += ["  and in another thread:"] if number else []
        lines += [f"    {frame.function}  {frame.file}:{frame.line}" for frame in thread.frames]
    return "\n".join([*lines, f"    {group.problem}"] if group.problem else lines)


def _who(group: StackGroup) -> str:
    first, count = group.processes[0], len(group.processes)
    if first.role == LAUNCHER:
        return counted(count, "launcher")
    if group.ranks:
        owner = f"rank{'s' * (len(group.ranks) > 1)} {_spans(group.ranks)}" + (
            f" of {first.group}" if first.group else ""
        )
    elif first.role == ACTOR:
        owner = counted(count, f"{first.actor} actor") if first.actor else "the actors"
    else:
        owner = first.actor or "the driver"
    return f"{count} {'child' if count == 1 else 'children'} of {owner}" if first.role == CHILD else owner


def _spans(ranks: Sequence[int]) -> str:
    """As "0-2, 4-7"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
