"""The Python stacks of an attempt's processes. Getting them blocks, so the supervisor does it in a fork."""

import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nodeagent.agent.supervisor import family, stack_hook, torchrun
from nodeagent.agent.supervisor.family import Process
from nodeagent.venvs.thin import NEXT_SITECUSTOMIZE

_MODULE = "_nodeagent_stacks"
_PATIENCE = 2.0
_SETTLED = 0.1  # A dump has no last line. It is whole once it has not grown for this long.
_RAYS_OWN = re.compile(r"IDLE.*|DashboardAgent|RuntimeEnvAgent")


def install_hook(scratch: Path, envs: Iterable[Mapping[str, str]]) -> list[dict[str, str]]:
    """Returns the variables under which any Python loads it. The job's own venvs do even without them."""
    (folder := scratch / "stack-hook").mkdir()
    start_up = f"import sys, {_MODULE}" + NEXT_SITECUSTOMIZE.format(folder=str(folder))
    (folder / "sitecustomize.py").write_text(start_up, encoding="utf-8")
    shutil.copyfile(stack_hook.__file__, folder / f"{_MODULE}.py")
    for site in scratch.glob("venv*/lib/*/site-packages"):  # For `PYTHONPATH=. python train.py`.
        shutil.copyfile(stack_hook.__file__, site / f"{_MODULE}.py")
        (site / f"{_MODULE}.pth").write_text(f"import {_MODULE}\n")
    return [{**env, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))} for env in envs]


def by_rank(roots: Iterable[Process], owner: str) -> Iterator[tuple[str, Process]]:
    """Each of a worker's processes, with whose it is. A launcher's children have ranks of their own."""
    for process in roots:
        rank = process.variable("RANK")
        own = "torchrun" if torchrun.is_torchrun(process) else f"rank-{rank}" if rank and rank.isdecimal() else owner
        yield own, process
        yield from by_rank(process.children, own)


def by_actor(roots: Iterable[Process]) -> Iterator[tuple[str, Process]]:
    """The processes of Ray's actors and running tasks. Ray puts the class and the method in their titles."""
    for process in roots:
        title = re.match(r"ray::([^\0]+)", process.read("cmdline").decode(errors="replace"))
        if title and not _RAYS_OWN.fullmatch(name := title[1].strip()):
            owner = "-".join(["actor", *re.findall(r"[\w.]+", name[:100]), str(process.pid)])
            yield from ((owner, each) for each in family.walk([process]))
        else:
            yield from by_actor(process.children)


def collect(owned: Collection[tuple[str, Process]]) -> dict[str, str]:
    """A text for each owner, with the stack of every thread of its processes."""
    dumps = {process: dump for _, process in owned if (dump := _ask(process))}
    answers: dict[Process, bytes] = {}
    deadline = time.monotonic() + _PATIENCE
    while dumps and time.monotonic() < deadline:
        time.sleep(_SETTLED)
        before, answers = answers, {process: os.pread(dump, 1 << 24, 0) for process, dump in dumps.items()}
        if answers == before and all(answers.values()):
            break
    texts: dict[str, str] = {}
    for owner, process in owned:
        if process in dumps:
            os.close(dumps[process])
            stack = answers[process].decode(errors="replace") or "It did not answer: it is suspended, or in a driver.\n"
        else:
            stack = "No stack: it is not a Python that loaded nodeagent's hook.\n"
        texts[owner] = f"{texts.get(owner, '')}--- {owner}: {process.name}, pid {process.pid} ---\n{stack}\n"
    return texts


def _ask(process: Process) -> int | None:
    """Returns the file that the dump will appear in. The signal would kill a process that has no hook."""
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{process.pid}/fd"):
            is_dump = f"/{stack_hook.FILE_PREFIX}{process.pid} " in process.link(f"fd/{descriptor}")  # "(deleted)"
            if is_dump and process.handles(stack_hook.SIGNAL):
                dump = os.open(f"/proc/{process.pid}/fd/{descriptor}", os.O_RDWR | os.O_TRUNC)
                process.send(stack_hook.SIGNAL)
                return dump
    return None
