"""The sampler's child process: `python -m nodeagent.gpus.child PARENT_PID [SIMULATION SEED NODE]`.

Standard input is a socket. Each byte that arrives on it is answered on it, with a line `sample JSON`. The lines
`xid JSON` and `suspect` come unasked, also while a sample hangs.
Standard output carries nothing, as NVIDIA's library prints warnings there.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

from nodeagent.gpus.reader import GpuListener, GpuReader
from nodeagent.model import codec
from nodeagent.model.gpu import GpuSample, Xid

_PR_SET_PDEATHSIG = 1


def main(parent_pid: str, simulation: str | None = None, seed: str = "", node: str = "") -> None:
    # The end of the socket is not enough: a process that hangs in the driver would never read it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent_pid):
        return  # The parent died too early for that signal.
    parent = _Parent()
    reader = _reader(simulation, seed, node, parent)
    with suppress(ConnectionError):
        while os.read(0, 1):
            parent.sample(reader.read())


class _Parent:
    """Any thread may write to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def sample(self, sample: GpuSample) -> None:
        self._send(f"sample {codec.dumps(sample)}")

    def xid(self, xid: Xid) -> None:
        self._send(f"xid {codec.dumps(xid)}")

    def suspect(self) -> None:
        self._send("suspect")

    def _send(self, line: str) -> None:
        unsent = f"{line}\n".encode()
        with self._lock, suppress(ConnectionError):
            while unsent:
                unsent = unsent[os.write(0, unsent) :]


def _reader(simulation: str | None, seed: str, node: str, listener: GpuListener) -> GpuReader:
    """Imports only the one that is needed: this process lives as long as the agent, and counts toward its memory."""
    if simulation is None:
        from nodeagent.gpus.nvml import NvmlReader

        return NvmlReader(listener)
    from nodeagent.gpus.simulated import SimulatedReader, Simulation

    return SimulatedReader(Simulation.parse(simulation), seed, node)


if __name__ == "__main__":
    main(*sys.argv[1:])
