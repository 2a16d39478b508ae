"""Made-up GPUs, modelled on real systems."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from nodeagent.errors import RefusedError
from nodeagent.model.gpu import Gpu, GpuReading, GpuSample

MAX_NODES = 64
MAX_GPUS = 16
DEFAULT_PROFILE = "h100"


class Profile(NamedTuple):
    model: str
    gpu_mib: int
    cpus_per_gpu: int
    host_gib_per_gpu: int
    numa_nodes: tuple[int, ...]  # Of each GPU in the real system. A larger node repeats the pattern.
    domain_per_gpu: bool = False  # Whether bus ids differ only in their PCI domain.


_TWO_SOCKETS = (0, 0, 0, 0, 1, 1, 1, 1)
_DGX_A100 = (3, 3, 1, 1, 7, 7, 5, 5)

PROFILES = {
    "h100": Profile("NVIDIA H100 80GB HBM3", 81559, 28, 256, _TWO_SOCKETS),
    "a100": Profile("NVIDIA A100-SXM4-80GB", 81920, 32, 256, _DGX_A100),
    "a100-40gb": Profile("NVIDIA A100-SXM4-40GB", 40960, 32, 128, _DGX_A100),
    "v100": Profile("Tesla V100-SXM2-32GB", 32768, 10, 64, _TWO_SOCKETS),
    "v100-16gb": Profile("Tesla V100-SXM2-16GB", 16384, 10, 64, _TWO_SOCKETS),
    "l40s": Profile("NVIDIA L40S", 46068, 16, 128, _TWO_SOCKETS),
    "rtx4090": Profile("NVIDIA GeForce RTX 4090", 24564, 16, 64, (0, 0)),
    "gb200": Profile("NVIDIA GB200", 189471, 36, 240, (0, 0, 1, 1), domain_per_gpu=True),
}


@dataclass(frozen=True)
class Simulation:
    """A fleet of identical simulated nodes, written NxG[:PROFILE]."""

    nodes: int
    gpus: int  # On each node.
    profile: str = DEFAULT_PROFILE

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= MAX_NODES:
            raise RefusedError(f"cannot simulate {self.nodes} nodes", f"from 1 to {MAX_NODES} nodes, as in 2x4")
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
    """One node's GPUs, always idle. The same seed gives the same UUIDs, so a node keeps them across restarts."""

    def __init__(self, simulation: Simulation, seed: str) -> None:
        profile = PROFILES[simulation.profile]
        self._gpus = tuple(
            Gpu(
                uuid=simulated_uuid(seed, index),
                index=index,
                model=profile.model,
                memory_bytes=profile.gpu_mib * 2**20,
                pci_bus_id=_bus_id(profile, index),
                numa_node=profile.numa_nodes[index % len(profile.numa_nodes)],
            )
            for index in range(simulation.gpus)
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


def _bus_id(profile: Profile, index: int) -> str:
    if profile.domain_per_gpu:
        return f"{0x08 + 0x10 * (index // 2) + index % 2:08X}:01:00.0"
    return f"00000000:{0x0F * (index + 1):02X}:00.0"
