"""The Python stacks of an attempt's processes. Getting them blocks, so the supervisor does it in a fork."""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from nodeagent.agent.supervisor import family, stack_hook, torchrun
from nodeagent.agent.supervisor.family import Process
from nodeagent.model.spec import JobSpec
from nodeagent.venvs.thin import NEXT_SITECUSTOMIZE

_MODULE = "_nodeagent_stacks"
_PATIENCE = 2.0
_SETTLED = 0.1  # A dump has no last line. It is whole once it has not grown for this long.
_RAYS_OWN = re.compile(r"IDLE.*|DashboardAgent|RuntimeEnvAgent")


def install_hook(scratch: Path, envs: Iterable[Mapping[str, str]], spec: JobSpec) -> list[Mapping[str, str]]:
    """The job's own venvs load it as they are. Returns the variables, changed if other Pythons are to load it too."""
    (folder := scratch / "stack-hook").mkdir()
    start_up = f"import sys, {_MODULE}" + NEXT_SITECUSTOMIZE.format(folder=str(folder))
    (folder / "sitecustomize.py").write_text(start_up, encoding="utf-8")
    shutil.copyfile(stack_hook.__file__, folder / f"{_MODULE}.py")
    for site in scratch.glob("venv*/lib/*/site-packages"):  # For `PYTHONPATH=. python train.py`.
        shutil.copyfile(stack_hook.__file__, site / f"{_MODULE}.py")
        (site / f"{_MODULE}.pth").write_text(f"import {_MODULE}\n")

    def hooked(env: Mapping[str, str]) -> Mapping[str, str]:
        python = Path(shutil.which("python", path=env.get("PATH", "")) or "/")
        is_own = python.is_relative_to(scratch) and (python.parents[1] / "pyvenv.cfg").exists()
        if is_own and not (spec.stall or spec.ray):  # Ray's worker groups make venvs of their own.
            return env
        # --stall promises stacks, so there it goes ahead of any sitecustomize of the job's own.
        paths = [str(folder), env.get("PYTHONPATH")] if spec.stall else [env.get("PYTHONPATH"), str(folder)]
        return {**env, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    return list(map(hooked, envs))


def by_rank(roots: Iterable[Process], owner: str) -> Iterator[tuple[str, Process]]:
    """Each of a worker's processes, with whose it is. A launcher's children have ranks of their own."""
    for process in roots:
        rank = process.variable("RANK")
        own = "torchrun" if torchrun.is_torchrun(process) else f"rank-{rank}" if rank and rank.isdecimal() else owner
        yield own, process
        yield from by_rank(process.children, own)


def actors(roots: Iterable[Process]) -> Iterator[tuple[str, Process]]:
    """Ray's actors and running tasks, with their titles, in which Ray puts the class and the method."""
    for process in roots:
        title = re.match(r"ray::([^\0]+)", process.read("cmdline").decode(errors="replace"))
        if title and not _RAYS_OWN.fullmatch(name := title[1].strip()):
            yield name[:100], process
        else:
            yield from actors(process.children)


def by_actor(roots: Iterable[Process]) -> Iterator[tuple[str, Process]]:
    for title, process in actors(roots):
        owner = "-".join(["actor", *re.findall(r"[\w.]+", title), str(process.pid)])
        yield from ((owner, each) for each in family.walk([process]))


def collect(owned: Collection[tuple[str, Process]], scratch: Path) -> dict[str, str]:
    """A text for each owner, with the stack of every thread of its processes."""
    dumps, texts = dump([process for _, process in owned], scratch), dict[str, str]()
    for owner, process in owned:
        if process in dumps:
            stack = dumps[process] or "It did not answer: it is suspended, or in a driver.\n"
        else:
            stack = "No stack: it is not a Python that loaded nodeagent's hook.\n"
        texts[owner] = f"{texts.get(owner, '')}--- {owner}: {process.name}, pid {process.pid} ---\n{stack}\n"
    return texts


def dump(processes: Iterable[Process], scratch: Path) -> dict[Process, str]:
    """What faulthandler says in each that has the hook: nothing, in one that does not answer."""
    with ExitStack() as files:
        files.callback(os.close, turn := os.open(scratch, os.O_DIRECTORY))
        with suppress(OSError):
            fcntl.flock(turn, fcntl.LOCK_EX)  # Two who ask at once would empty each other's answers.
        dumps = {process: file for process in processes if (file := _ask(process))}
        for file in dumps.values():
            files.callback(os.close, file)
        answers: dict[Process, bytes] = {}
        deadline = time.monotonic() + _PATIENCE
        while dumps and time.monotonic() < deadline:
            time.sleep(_SETTLED)
            before, answers = answers, {process: os.pread(file, 1 << 24, 0) for process, file in dumps.items()}
            if answers == before and all(answers.values()):
                break
    return {process: answer.decode(errors="replace") for process, answer in answers.items()}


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
