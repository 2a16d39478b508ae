"""The agent's end of `faults.py`: makes a simulated node show the faults that it was given.

It runs in the agent, so that no fault is missed while the sampler's child is being replaced.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nodeagent.gpus import faults
from nodeagent.gpus.reader import DRIVER_MISMATCH
from nodeagent.gpus.simulated import Simulation, simulated_uuid
from nodeagent.model.gpu import Gpu, GpuProcess, GpuReading, GpuSample, Xid

# Linux gives out no pid above 2**22, so whoever tries to kill one of these hits nothing.
_PROCESSES = {
    "foreign": GpuProcess(pid=4_200_000, memory_bytes=30 * 2**30, user="alice"),
    "display": GpuProcess(pid=4_300_000, memory_bytes=100 * 2**20, user="gdm", graphics=True),
}


class InjectedFaults:
    def __init__(
        self,
        folder: Path,
        simulation: Simulation,
        seed: str,
        on_xid: Callable[[Xid], None],
        on_change: Callable[[], None],
    ) -> None:
        self._folder, self._simulation, self._seed = folder, simulation, seed
        self._on_xid, self._on_change = on_xid, on_change
        self._lasting: frozenset[str] = frozenset()
        self._not_hanging = asyncio.Event()
        self._doorbell: int | None = None

    async def sample(self, healthy: Callable[[], Awaitable[GpuSample]]) -> GpuSample:
        """What `healthy` returns, with the faults laid over it."""
        self._listen()
        self._look()
        await self._not_hanging.wait()
        sample = await healthy()
        if "mismatch" in self._lasting:
            return GpuSample(error=DRIVER_MISMATCH)
        present = [
            (gpu, reading)
            for gpu, reading in zip(sample.gpus, sample.readings, strict=True)
            if f"{gpu.index}.lost" not in self._lasting
        ]
        return replace(
            sample,
            gpus=_renumbered([gpu for gpu, _ in present]),
            readings=tuple(self._spoilt(gpu, reading) for gpu, reading in present),
        )

    def close(self) -> None:
        if self._doorbell is not None:
            asyncio.get_running_loop().remove_reader(self._doorbell)
            os.close(self._doorbell)
            self._doorbell = None

    def _listen(self) -> None:
        if self._doorbell is not None:
            return
        path = self._folder / faults.DOORBELL
        with suppress(OSError):  # On a full disk, say. Faults are then found at each sample.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                os.mkfifo(path, 0o600)
            # Open for writing too, or it would read as ended once the first writer had left.
            self._doorbell = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            asyncio.get_running_loop().add_reader(self._doorbell, self._answer, self._doorbell)

    def _answer(self, doorbell: int) -> None:
        os.read(doorbell, 2**16)
        self._look()

    def _look(self) -> None:
        earlier, self._lasting = self._lasting, faults.lasting_faults(self._folder)
        if "hang" in self._lasting:
            self._not_hanging.clear()
        else:
            self._not_hanging.set()
        if self._lasting != earlier:
            self._on_change()
        for index, code in faults.take_xids(self._folder):
            if index < self._simulation.gpus:  # The folder may be left from a larger simulation.
                self._on_xid(Xid(simulated_uuid(self._seed, index), code))

    def _spoilt(self, gpu: Gpu, reading: GpuReading) -> GpuReading:
        kinds = [name.split(".")[1] for name in self._lasting if name.startswith(f"{gpu.index}.")]
        processes = tuple(
            replace(process, pid=process.pid + gpu.index) for kind, process in _PROCESSES.items() if kind in kinds
        )
        return replace(
            reading,
            memory_used_bytes=min(sum(process.memory_bytes or 0 for process in processes), gpu.memory_bytes),
            processes=processes,
            uncorrected_ecc_errors=kinds.count("ecc"),
            remap_failed="remap" in kinds,
        )


def _renumbered(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """As if the host had no others."""

    def kept(row: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(row[gpu.index] for gpu in gpus) if row else ()

    return tuple(
        replace(gpu, index=index, nvlinks=kept(gpu.nvlinks), pcie_distances=kept(gpu.pcie_distances))
        for index, gpu in enumerate(gpus)
    )
