"""Made-up GPUs, modelled on real systems."""

import re
from dataclasses import dataclass
from typing import ClassVar, Self

from nodeagent.errors import RefusedError
from nodeagent.gpus.profiles import PROFILES
from nodeagent.model.gpu import Gpu, GpuReading, GpuSample

MAX_GPUS = 16
DEFAULT_PROFILE = "h100"


@dataclass(frozen=True)
class Simulation:
    """A fleet of identical simulated nodes, written NxG[:PROFILE]."""

    max_nodes: ClassVar[int] = 64  # Each is a process.

    nodes: int
    gpus: int  # On each node.
    profile: str = DEFAULT_PROFILE

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= self.max_nodes:
            raise RefusedError(f"cannot simulate {self.nodes} nodes", f"from 1 to {self.max_nodes:,} nodes, as in 2x4")
        if not 0 <= self.gpus <= MAX_GPUS:
            raise RefusedError(f"cannot simulate {self.gpus} GPUs on a node", f"from 0 to {MAX_GPUS} GPUs, as in 2x4")
        if self.profile not in PROFILES:
            raise RefusedError(f"there is no GPU profile named {self.profile!r}", f"one of {', '.join(PROFILES)}")

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})(?::(.+))?", text.strip().lower())
        if match is None:
            raise RefusedError(
                f"cannot simulate {text!r}: it does not read NODESxGPUS[:PROFILE]",
                "2x4 for 2 nodes with 4 GPUs each, or 2x4:a100",
            )
        return cls(int(match[1]), int(match[2]), match[3] or DEFAULT_PROFILE)

    def __str__(self) -> str:
        return f"{self.nodes}x{self.gpus}:{self.profile}"

    @property
    def cpus(self) -> int:
        """Of each node. One with no GPU is as large as one with a single GPU."""
        return PROFILES[self.profile].cpus_per_gpu * max(self.gpus, 1)

    @property
    def memory_bytes(self) -> int:
        """Of each node, by the same rule as `cpus`."""
        return PROFILES[self.profile].host_gib_per_gpu * 2**30 * max(self.gpus, 1)


class SimulatedReader:
    """One node's GPUs, always idle. The same seed gives the same UUIDs, so a node keeps them across restarts.

    The number that ends the node's name says which rack it is in.
    """

    def __init__(self, simulation: Simulation, seed: str, node: str = "") -> None:
        profile, indexes = PROFILES[simulation.profile], range(simulation.gpus)
        has_nvlink = profile.switched_links or profile.direct_links
        number = re.search(r"[0-9]+$", node)
        rack = f"sim-rack-{int(number[0]) // profile.nodes_per_rack}" if number and profile.nodes_per_rack else None
        self._gpus = tuple(
            Gpu(
                uuid=simulated_uuid(seed, index),
                index=index,
                model=profile.model,
                memory_bytes=profile.gpu_mib * 2**20,
                pci_bus_id=profile.bus_id(index),
                numa_node=profile.numa_node(index),
                nvlinks=tuple(profile.nvlinks(index, other) for other in indexes) if has_nvlink else (),
                pcie_distances=tuple(profile.pcie_distance(index, other) for other in indexes),
                cpus=profile.cpus(index),
                nvlink_domain=rack,
            )
            for index in indexes
        )

    def read(self) -> GpuSample:
        return GpuSample(self._gpus, tuple(_idle(gpu) for gpu in self._gpus), driver_version="simulated")


def _idle(gpu: Gpu) -> GpuReading:
    return GpuReading(
        gpu.uuid,
        memory_used_bytes=0,
        utilization=0.0,
        power_watts=60.0,
        temperature_celsius=30.0,
        uncorrected_ecc_errors=0,
        remap_failed=False,
        recovery_action=0,
    )


def simulated_uuid(seed: str, index: int) -> str:
    import hashlib  # It loads OpenSSL, and the CLI imports this module only to parse a flag.

    digits = hashlib.sha256(f"{seed}/{index}".encode(errors="surrogateescape")).hexdigest()
    return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"
