"""How a host's real GPUs are joined, through NVML. What cannot be read is left empty: it only guides placement."""

import ctypes
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import pynvml

from nodeagent.model.gpu import Gpu

_SWITCH = "switch"  # In place of a bus id.
_CPU_WORDS = 32  # Of 64 CPUs each.
_FABRIC_PENDING = (pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t. With a struct of our own, it does not matter how a release of pynvml types the UUID."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster_uuid", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
        ("health", ctypes.c_uint),
    )


@dataclass(frozen=True)
class _Wiring:
    link_ends: tuple[str, ...]  # Of each active NVLink.
    cpus: str
    domain: str | None
    settled: bool  # Soon after boot, the fabric manager may not have brought the links up yet.


class Topology:
    """Asks about each GPU once, and keeps the answers by UUID, since indexes move when a GPU is lost."""

    def __init__(self) -> None:
        self._wirings: dict[str, _Wiring] = {}
        self._distances: dict[frozenset[str], int | None] = {}

    def describe(self, gpus: Sequence[Gpu], handles: Mapping[str, Any]) -> tuple[Gpu, ...]:
        """Fills in the topology of all the host's `gpus`. `handles` has those that can be asked, by UUID."""
        # The rest are asked again when they return: what they said while they failed may have been wrong.
        self._wirings = {uuid: known for uuid, known in self._wirings.items() if uuid in handles and known.settled}
        self._distances = {pair: known for pair, known in self._distances.items() if pair <= handles.keys()}
        for uuid in handles.keys() - self._wirings.keys():
            self._wirings[uuid] = _wiring(handles[uuid])
        for pair in set(map(frozenset, combinations(handles, 2))) - self._distances.keys():
            self._distances[pair] = _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, *map(handles.get, pair))
        return tuple(self._described(gpu, gpus) if gpu.uuid in handles else gpu for gpu in gpus)

    def _described(self, gpu: Gpu, gpus: Sequence[Gpu]) -> Gpu:
        wiring = self._wirings[gpu.uuid]
        return replace(
            gpu,
            nvlinks=tuple(self._links(gpu, other) for other in gpus) if wiring.link_ends else (),
            pcie_distances=self._pcie_distances(gpu, gpus),
            cpus=wiring.cpus,
            nvlink_domain=wiring.domain,
        )

    def _links(self, gpu: Gpu, other: Gpu) -> int:
        if other is gpu or other.uuid not in self._wirings:
            return 0
        ours, theirs = self._wirings[gpu.uuid].link_ends, self._wirings[other.uuid].link_ends
        return ours.count(other.pci_bus_id.upper()) + min(ours.count(_SWITCH), theirs.count(_SWITCH))

    def _pcie_distances(self, gpu: Gpu, gpus: Sequence[Gpu]) -> tuple[int, ...]:
        levels = [self._distances.get(frozenset((gpu.uuid, other.uuid))) for other in gpus]
        if all(level is None for level in levels):
            return ()
        levels[gpu.index] = 0
        return tuple(pynvml.NVML_TOPOLOGY_SYSTEM if level is None else level for level in levels)


def _ask(call: Callable[..., Any], *args: object) -> Any:
    """The answer, or None. Not even "GPU is lost" is passed on, since it may be about another GPU."""
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None


def _wiring(handle: Any) -> _Wiring:
    fabric = _FabricInfo(version=2 << 24 | ctypes.sizeof(_FabricInfo))
    _ask(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(fabric))
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    return _Wiring(
        link_ends=tuple(
            _far_end(handle, link) for link in links if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link)
        ),
        cpus=_cpu_list(_ask(pynvml.nvmlDeviceGetCpuAffinity, handle, _CPU_WORDS) or ()),
        domain=_domain(fabric),
        settled=fabric.state not in _FABRIC_PENDING,
    )


def _far_end(handle: Any, link: int) -> str:
    kind = _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
    if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return _SWITCH
    pci = _ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
    if pci is not None and not pci.busId.upper().startswith("FFFF"):
        return str(pci.busId.upper())
    # A virtual machine may not see its switches. Like NCCL, take what cannot be seen for one.
    return _SWITCH if kind in (None, pynvml.NVML_NVLINK_DEVICE_TYPE_UNKNOWN) else "unseen"


def _domain(fabric: _FabricInfo) -> str | None:
    # A host whose switches are its own completes with a UUID of zeros, and so does every other such host.
    if fabric.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED or fabric.status or not any(fabric.cluster_uuid):
        return None
    return f"{bytes(fabric.cluster_uuid).hex()}.{fabric.clique}"


def _cpu_list(words: Sequence[int]) -> str:
    bits = "".join(f"{word:064b}"[::-1] for word in words)
    runs = [(run.start(), run.end() - 1) for run in re.finditer("1+", bits)]
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
