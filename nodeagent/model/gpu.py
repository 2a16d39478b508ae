"""What a node knows of its GPUs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """What stays the same between samples."""

    uuid: str
    index: int  # In PCI bus order over the whole host: the number for CUDA_VISIBLE_DEVICES.
    model: str
    memory_bytes: int
    pci_bus_id: str = ""
    numa_node: int | None = None  # The nearest node with CPUs.
    unusable: str | None = None  # Why it cannot be handed out whole (MIG mode, say), as a sentence.
    nvlinks: tuple[int, ...] = ()  # How many lead to each of the host's GPUs, by index. Empty where that is unknown.
    pcie_distances: tuple[int, ...] = ()  # Likewise, in NVML's levels: 10 is one switch, and 50 another socket.
    cpus: str = ""  # Those near it, as Linux lists them: "0-55,112-167".
    nvlink_domain: str | None = None  # The same on all hosts whose GPUs reach each other by NVLink.


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    memory_bytes: int | None = None
    user: str | None = None  # None where the pid is of another pid namespace.
    graphics: bool = False  # It draws, and does not compute: a display server, say.


@dataclass(frozen=True)
class GpuReading:
    """One GPU at one moment. What the card does not support is None."""

    uuid: str
    memory_used_bytes: int | None = None
    utilization: float | None = None  # 0 to 1.
    power_watts: float | None = None
    temperature_celsius: float | None = None
    uncorrected_ecc_errors: int | None = None  # Since the driver was loaded.
    processes: tuple[GpuProcess, ...] = ()
    remap_failed: bool | None = None  # It has run out of spare rows of memory.
    recovery_action: int | None = None  # What the driver says that it needs. 0 is nothing.


@dataclass(frozen=True)
class GpuLoad:
    """The part of a reading that the coordinator is sent."""

    uuid: str
    utilization: float | None = None
    memory_used_bytes: int | None = None


@dataclass(frozen=True)
class GpuSample:
    """Every GPU of a host at one moment, or why they could not be read."""

    gpus: tuple[Gpu, ...] = ()
    readings: tuple[GpuReading, ...] = ()
    driver_version: str | None = None
    error: str | None = None  # A sentence with the next step. A host with no NVIDIA driver has no GPUs and no error.


@dataclass(frozen=True)
class Xid:
    """An error that the driver has just reported."""

    uuid: str
    code: int
    recovery_action: int | None = None


@dataclass(frozen=True)
class XidCount:
    uuid: str
    code: int
    count: int  # Since the agent started.


@dataclass(frozen=True)
class GpuFault:
    """Keeps a GPU in quarantine until an admin clears it."""

    id: str  # Clearing names it, so that a late message cannot clear a later fault.
    uuid: str
    reason: str
    fatal: bool = False  # Whether the job that holds the GPU cannot go on.
