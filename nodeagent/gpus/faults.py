"""The folder through which `nodeagent local fault` breaks a simulated node's GPUs.

Each fault is an empty file, so that writers need no lock and a reader never sees half of one:

    hang, mismatch         of the whole node
    GPU.KIND               of one GPU, by its original index
    GPU.ecc.STAMP          one uncorrected error
    xid.STAMP.GPU.CODE     an Xid that has yet to be delivered

The doorbell is a FIFO, which the agent listens to.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.gpus.simulated import Simulation

KINDS = ("xid=N", "lost", "foreign", "display", "ecc", "remap", "hang", "mismatch", "clear")
DOORBELL = "doorbell"

_OF_THE_NODE = ("hang", "mismatch")
_XID_KIND = re.compile(r"xid=0*([1-9][0-9]{0,2})")
_XID_FILE = re.compile(r"xid\.[0-9-]+\.([0-9]+)\.([0-9]+)")


def inject(folder: Path, gpu: int, kind: str, simulation: Simulation) -> None:
    """Gives a GPU a fault, whether or not its agent is running. `gpu` is its index before any was lost."""
    if not 0 <= gpu < simulation.gpus:
        hint = f"a GPU from 0 to {simulation.gpus - 1}" if simulation.gpus else "a fleet with GPUs: --simulate 2x4"
        raise RefusedError(f"there is no GPU {gpu}: each simulated node has {simulation.gpus}", hint)
    name = _file_name(gpu, kind)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if name is None:
            _clear(folder, gpu)
        else:
            (folder / name).touch()
    except OSError as error:
        raise NodeagentError(f"cannot record the fault in {folder}: {error.strerror}") from error
    _ring(folder)


def lasting_faults(folder: Path) -> frozenset[str]:
    """The names of their files."""
    return frozenset(name for name in _names(folder) if name != DOORBELL and not _XID_FILE.fullmatch(name))


def take_xids(folder: Path) -> list[tuple[int, int]]:
    """Removes the Xids that wait, and returns the GPU and code of each, oldest first."""
    taken = []
    for name in sorted(_names(folder)):
        if match := _XID_FILE.fullmatch(name):
            with suppress(OSError):
                (folder / name).unlink()
                taken.append((int(match[1]), int(match[2])))
    return taken


def _file_name(gpu: int, text: str) -> str | None:
    """None for `clear`."""
    kind = text.strip().lower()
    stamp = f"{time.time_ns():020}-{os.getpid()}"
    if xid := _XID_KIND.fullmatch(kind):
        return f"xid.{stamp}.{gpu}.{xid[1]}"
    if kind not in KINDS:
        raise RefusedError(f"there is no fault {text!r}", f"one of {', '.join(KINDS)}; N is from 1 to 999")
    if kind == "clear":
        return None
    if kind in _OF_THE_NODE:
        return kind
    return f"{gpu}.ecc.{stamp}" if kind == "ecc" else f"{gpu}.{kind}"


def _clear(folder: Path, gpu: int) -> None:
    # The node's faults go last, or a sample that the end of a hang lets through would still show the GPU's.
    for name in (*(name for name in _names(folder) if name.startswith(f"{gpu}.")), *_OF_THE_NODE):
        (folder / name).unlink(missing_ok=True)


def _ring(folder: Path) -> None:
    # It fails if the agent is down, or has been rung already. Either way the agent will look.
    with suppress(OSError), open(os.open(folder / DOORBELL, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as bell:
        bell.write(b"!")


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
