"""Real GPUs, through NVIDIA's management library. Any call here may block for ever."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pynvml

from nodeagent.gpus import kernel
from nodeagent.gpus.reader import DRIVER_MISMATCH, GpuListener
from nodeagent.gpus.topology import Topology
from nodeagent.gpus.xids import XidWatch, recovery_action
from nodeagent.model.gpu import Gpu, GpuProcess, GpuReading, GpuSample

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_GPU_NOT_FOUND)

_UNKNOWN_MODEL = "unknown"


class NvmlReader:
    def __init__(self, listener: GpuListener) -> None:
        self._listener = listener
        self._driver_version: str | None = None  # Set once NVML has started.
        self._devices: list[_Device] = []
        self._topology = Topology()
        self._watches: dict[str, XidWatch] = {}  # By UUID. A lost GPU keeps its own: the Xid may still be on its way.
        self._lost: set[str] = set()  # The UUIDs of those.

    def read(self) -> GpuSample:
        # Before, as the reading may hang; and after, so that a fault that it shows comes with its Xid.
        self._catch_up()
        sample = self._read()
        self._catch_up()
        return sample

    def _read(self) -> GpuSample:
        try:
            if self._driver_version is None:
                pynvml.nvmlInit()
                self._driver_version = pynvml.nvmlSystemGetDriverVersion()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value in _NO_DRIVER and self._driver_version is None:
                return GpuSample()
            return GpuSample(error=_host_fault(error))

        # A GPU that comes or goes renumbers the others, and a stale index would pin a job to the wrong one.
        if count != len(self._devices):
            self._devices = [_Device(index) for index in range(count)]
        gpus: list[Gpu] = []
        readings: list[GpuReading] = []
        handles: dict[str, Any] = {}
        doubt = None  # Why a GPU was left out, although the driver does not call it lost.
        for device in self._devices:
            try:
                gpu, reading = device.read()
            except pynvml.NVMLError as error:
                if error.value not in _LOST:
                    doubt = doubt or _gpu_fault(device.index, error)
                continue
            # NVML goes on counting a GPU that cannot be opened. CUDA numbers only the others.
            gpus.append(replace(gpu, index=len(gpus)))
            readings.append(reading)
            if device.handle is not None:
                handles[gpu.uuid] = device.handle
                self._watch(device.handle, gpu.uuid)
        self._lost |= self._watches.keys() - {gpu.uuid for gpu in gpus}
        if doubt is not None and not gpus:
            # That is more likely the driver's fault, or a container's, than that of every GPU at once.
            return GpuSample(error=f"no GPU can be read, of {count} that the driver counts: {doubt}")
        return GpuSample(self._topology.describe(gpus, handles), tuple(readings), self._driver_version)

    def _watch(self, handle: Any, uuid: str) -> None:
        if uuid in self._lost:  # The reset that brought it back may have ended its registration.
            self._lost.remove(uuid)
            self._watches.pop(uuid).close()
        if uuid not in self._watches:
            with suppress(pynvml.NVMLError):  # A GPU without events, as under WSL, still computes.
                self._watches[uuid] = XidWatch(handle, uuid, self._listener)

    def _catch_up(self) -> None:
        for watch in self._watches.values():
            watch.catch_up()


class _Device:
    """The GPU at one of NVML's indexes. What was learnt of it outlasts a fault, so that it can still be listed."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.handle: Any = None
        self._gpu = Gpu(uuid="", index=index, model=_UNKNOWN_MODEL, memory_bytes=0)
        self._is_numa_node = False

    def read(self) -> tuple[Gpu, GpuReading]:
        """Raises NVMLError for a GPU that is lost, or that never gave its UUID."""
        try:
            if self.handle is None:
                self._attach()
            return self._read()
        except pynvml.NVMLError as error:
            # An unknown error may pass. If the next sample cannot even get a handle, the GPU is gone.
            gone = self.handle is None and error.value == pynvml.NVML_ERROR_UNKNOWN
            self.handle = None  # A handle may not survive the reset that cures the fault.
            if gone or error.value in _LOST or not self._gpu.uuid:
                raise
            return replace(self._gpu, unusable=_gpu_fault(self.index, error)), GpuReading(self._gpu.uuid)

    def _attach(self) -> None:
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
        self._gpu = replace(self._gpu, uuid=pynvml.nvmlDeviceGetUUID(self.handle))
        self._gpu = replace(self._gpu, model=_optional(pynvml.nvmlDeviceGetName, self.handle) or _UNKNOWN_MODEL)
        if pci := _optional(pynvml.nvmlDeviceGetPciInfo, self.handle):
            self._gpu = replace(self._gpu, pci_bus_id=pci.busId, numa_node=kernel.numa_node(pci.busId))
        self._is_numa_node = _optional(pynvml.nvmlDeviceGetNumaNodeId, self.handle) is not None

    def _read(self) -> tuple[Gpu, GpuReading]:
        if _in_mig_mode(self.handle):
            memory = _optional(_gpu_memory, self.handle)  # Under MIG it takes privileges.
            if memory is not None:
                self._gpu = replace(self._gpu, memory_bytes=memory.total)
            return replace(self._gpu, unusable=_mig_notice(self.index)), _reading(self.handle, self._gpu.uuid, memory)

        memory = _gpu_memory(self.handle)  # The one reading whose failure makes a whole GPU unusable.
        self._gpu = replace(self._gpu, memory_bytes=kernel.memory_bytes() if memory is None else memory.total)
        reading = _reading(self.handle, self._gpu.uuid, memory)
        if memory is None or self._is_numa_node:
            # A GB10 shares the host's memory, and Linux keeps its caches in that of a Grace system's GPUs. Counting
            # what is used there would make an idle GPU look taken.
            reading = replace(reading, memory_used_bytes=sum(each.memory_bytes or 0 for each in reading.processes))
        return self._gpu, reading


class _Memory(NamedTuple):
    total: int
    used: int


def _optional(call: Callable[..., Any], *args: object) -> Any:
    """The answer, or None if there is none to be had. A broken sensor must not cost a GPU that still computes."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in _LOST:
            raise
        return None


def _if_supported(call: Callable[..., Any], *args: object) -> Any:
    """The answer, or None if this card or driver has no such call. Any other failure is a fault of the GPU."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise


def _in_mig_mode(handle: Any) -> bool:
    current, _pending = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _gpu_memory(handle: Any) -> _Memory | None:
    # Version 1 is the last resort: it counts what the driver reserves as used, so an idle GPU looks busy.
    query = pynvml.nvmlDeviceGetMemoryInfo
    info = _optional(query, handle, pynvml.nvmlMemory_v2) or _if_supported(query, handle)
    return None if info is None else _Memory(info.total, info.used)


def _reading(handle: Any, uuid: str, memory: _Memory | None) -> GpuReading:
    percent = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    celsius = _optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    ecc_errors = _optional(
        pynvml.nvmlDeviceGetTotalEccErrors, handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    _corrected, _uncorrected, _pending, remap_failed = _optional(pynvml.nvmlDeviceGetRemappedRows, handle) or [None] * 4
    return GpuReading(
        uuid,
        memory_used_bytes=None if memory is None else memory.used,
        utilization=None if percent is None else percent.gpu / 100,
        power_watts=None if milliwatts is None else milliwatts / 1000,
        temperature_celsius=None if celsius is None else float(celsius),
        uncorrected_ecc_errors=ecc_errors,
        processes=_processes(handle),
        remap_failed=None if remap_failed is None else bool(remap_failed),
        recovery_action=_optional(recovery_action, handle),
    )


def _processes(handle: Any) -> tuple[GpuProcess, ...]:
    computing = _memory_by_pid(
        handle, pynvml.nvmlDeviceGetComputeRunningProcesses_v3, pynvml.nvmlDeviceGetComputeRunningProcesses_v2
    )
    drawing = _memory_by_pid(
        handle, pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2
    )
    return tuple(
        GpuProcess(pid, memory, kernel.user_of(pid), graphics=pid not in computing)
        for pid, memory in sorted((drawing | computing).items())
    )


def _memory_by_pid(handle: Any, *calls: Callable[..., Any]) -> dict[int, int | None]:
    # The second call serves drivers that lack the first, and is the retry when the list grew while it was being read.
    for call in calls:
        if (processes := _optional(call, handle)) is not None:
            return {process.pid: process.usedGpuMemory for process in processes}
    return {}


def _host_fault(error: Any) -> str:
    match error.value:
        case pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return DRIVER_MISMATCH
        case pynvml.NVML_ERROR_NO_PERMISSION:
            return "this user may not use the NVIDIA driver; give it read and write access to /dev/nvidia*"
        case _:
            return f"the NVIDIA driver fails with {_described(error)}; check nvidia-smi and access to /dev/nvidia*"


def _gpu_fault(index: int, error: Any) -> str:
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return f"this user may not use GPU {index}; give it read and write access to /dev/nvidia*"
    return f"GPU {index} fails with {_described(error)}; check nvidia-smi and the kernel log"


def _mig_notice(index: int) -> str:
    return f"GPU {index} is in MIG mode, so it cannot be handed out whole; `nvidia-smi -i {index} -mig 0` ends that"


def _described(error: Any) -> str:
    return f"NVML error {error.value} ({error})"
