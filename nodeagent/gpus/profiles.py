"""The real systems that simulated nodes are modelled on. A node with more GPUs is several of them in one."""

from dataclasses import dataclass, replace

# NVML's PCIe levels.
_ONE_SWITCH, _SWITCHES, _HOST_BRIDGE, _NUMA_NODE, _SYSTEM = 10, 20, 30, 40, 50


@dataclass(frozen=True)
class Profile:
    model: str
    gpu_mib: int
    cpus_per_gpu: int
    host_gib_per_gpu: int
    numa_nodes: tuple[int, ...] = (0, 0, 0, 0, 1, 1, 1, 1)  # Of each GPU in the real system.
    hyperthreads: bool = True
    switched_links: int = 0  # The NVLinks from each GPU to switches.
    direct_links: tuple[tuple[int, ...], ...] = ()  # Those from each GPU to each other.
    pair_distance: int | None = None  # Over PCIe between GPUs 0 and 1, 2 and 3, and so on, if they share a switch.
    numa_distance: int = _NUMA_NODE  # Between other GPUs of one NUMA node.
    domain_per_gpu: bool = False  # Whether bus ids differ only in their PCI domain.
    nodes_per_rack: int | None = None  # Where NVLink joins a rack.

    def bus_id(self, index: int) -> str:
        if self.domain_per_gpu:
            return f"{0x08 + 0x10 * (index // 2) + index % 2:08X}:01:00.0"
        return f"00000000:{0x0F * (index + 1):02X}:00.0"

    def numa_node(self, index: int) -> int:
        system, place = divmod(index, len(self.numa_nodes))
        return system * (max(self.numa_nodes) + 1) + self.numa_nodes[place]

    def cpus(self, index: int) -> str:
        """Linux numbers one thread of every core first, and then their siblings."""
        system, place = divmod(index, len(self.numa_nodes))
        total, threads = self.cpus_per_gpu * len(self.numa_nodes), 1 + self.hyperthreads
        cores = total // threads // (max(self.numa_nodes) + 1)
        first = system * total + self.numa_nodes[place] * cores
        return ",".join(
            f"{start}-{start + cores - 1}" for start in range(first, (system + 1) * total, total // threads)
        )

    def nvlinks(self, one: int, other: int) -> int:
        size = len(self.numa_nodes)
        if self.direct_links and one // size == other // size:
            return self.direct_links[one % size][other % size]
        return 0 if one == other else self.switched_links

    def pcie_distance(self, one: int, other: int) -> int:
        if one == other:
            return 0
        if self.pair_distance is not None and one // 2 == other // 2:
            return self.pair_distance
        return self.numa_distance if self.numa_node(one) == self.numa_node(other) else _SYSTEM


_CUBE_MESH = (
    (0, 1, 1, 2, 2, 0, 0, 0),
    (1, 0, 2, 1, 0, 2, 0, 0),
    (1, 2, 0, 2, 0, 0, 1, 0),
    (2, 1, 2, 0, 0, 0, 0, 1),
    (2, 0, 0, 0, 0, 1, 1, 2),
    (0, 2, 0, 0, 1, 0, 2, 1),
    (0, 0, 1, 0, 1, 2, 0, 2),
    (0, 0, 0, 1, 2, 1, 2, 0),
)
_DGX_1 = Profile(
    "Tesla V100-SXM2-32GB",
    32768,
    10,
    64,
    direct_links=_CUBE_MESH,
    pair_distance=_ONE_SWITCH,
    numa_distance=_HOST_BRIDGE,
)
_DGX_A100 = Profile(
    "NVIDIA A100-SXM4-80GB", 81920, 32, 256, (3, 3, 1, 1, 7, 7, 5, 5), switched_links=12, pair_distance=_SWITCHES
)
_GB200 = Profile(
    "NVIDIA GB200", 189471, 36, 240, (0, 0, 1, 1), False, switched_links=18, domain_per_gpu=True, nodes_per_rack=18
)

PROFILES = {
    "h100": Profile("NVIDIA H100 80GB HBM3", 81559, 28, 256, switched_links=18),
    "a100": _DGX_A100,
    "a100-40gb": replace(_DGX_A100, model="NVIDIA A100-SXM4-40GB", gpu_mib=40960, host_gib_per_gpu=128),
    "v100": _DGX_1,
    "v100-16gb": replace(_DGX_1, model="Tesla V100-SXM2-16GB", gpu_mib=16384),
    "dgx1": _DGX_1,
    "dgx-1": _DGX_1,
    "l40s": Profile("NVIDIA L40S", 46068, 16, 128),
    "rtx4090": Profile(
        "NVIDIA GeForce RTX 4090", 24564, 16, 64, (0, 0), hyperthreads=False, numa_distance=_HOST_BRIDGE
    ),
    "gb200": _GB200,
}
