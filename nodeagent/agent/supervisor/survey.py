"""Says what each Python of an attempt is doing, and whose it is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nodeagent.agent.supervisor import family, stacks, torchrun
from nodeagent.agent.supervisor.family import Process
from nodeagent.model.stacks import ACTOR, CHILD, LAUNCHER, RANK, Frame, Stack, Thread

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib/python\d\.\d+t?)/")
_NO_PYTHON = "no Python runs here, or none that has loaded nodeagent's hook"
_NO_ANSWER = "it did not answer: it is suspended, or stuck in a driver"

Owned = tuple[Stack, Sequence[Process]]  # Whose they are, and the topmost of its processes.


def survey(owned: Sequence[Owned], code: Path, scratch: Path) -> Iterator[Stack]:
    dumps = stacks.dump([each for _, roots in owned for each in family.walk(roots)], scratch)
    # Each node has these at other paths, which must not make their ranks look different.
    folders = [f"{each}/" for folder in (code, scratch) for each in (folder, folder.resolve())]

    def below(processes: Iterable[Process], heir: Stack) -> Iterator[Stack]:
        for process in processes:
            own = heir
            if heir.rank is not None and not heir.actor and (rank := _rank(process)) not in (None, heir.rank):
                own = replace(heir, role=RANK, rank=rank)
            if process not in dumps:
                yield from below(process.children, own)
                continue
            threads = _parse(dumps[process], folders)
            found = replace(own, pid=process.pid, threads=threads, problem=None if threads else _NO_ANSWER)
            launches = own.rank is not None and not own.actor and _is_launcher(process, own.rank)
            yield replace(found, role=LAUNCHER, rank=None) if launches else found
            yield from below(process.children, replace(own, role=RANK if launches else CHILD))

    for owner, roots in owned:
        yield from list(below(roots, owner)) or [replace(owner, problem=owner.problem or _NO_PYTHON)]


def actors(roots: Iterable[Process], node: str, scratch: Path) -> Iterator[Owned]:
    """Those of a WorkerGroup leave a note of their rank and their group."""
    for title, process in stacks.actors(roots):
        owner = Stack(node, ACTOR, actor=re.split(r"[.(]", title)[0], pid=process.pid)
        with suppress(OSError, ValueError):
            rank, group = (scratch / f"worker-{process.pid}").read_text(encoding="utf-8").split(" ", 1)
            owner = replace(owner, group=group, rank=int(rank), actor=group)
        yield owner, [process]


def _rank(process: Process) -> int | None:
    text = process.variable("RANK") or ""
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _is_launcher(process: Process, rank: int) -> bool:
    return torchrun.is_torchrun(process) or any(_rank(each) not in (None, rank) for each in process.children)


def _parse(dump: str, folders: Sequence[str]) -> tuple[Thread, ...]:
    """faulthandler gives the newest thread first."""

    def frame(file: str, line: str, function: str) -> Frame:
        file = _LIBRARY.sub("", _unescaped(file))
        file = next((file.removeprefix(folder) for folder in folders if file.startswith(folder)), file)
        return Frame(file.removeprefix("./"), int(line) if line.isdecimal() else 0, _unescaped(function))

    texts = reversed(_THREAD.split(dump)[1:])
    return tuple(Thread(tuple(frame(*found) for found in _FRAME.findall(text))) for text in texts)


def _unescaped(text: str) -> str:
    plain = _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), text)
    return plain.encode(errors="replace").decode()
