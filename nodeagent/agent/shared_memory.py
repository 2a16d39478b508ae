"""How a node's jobs share /dev/shm. Nothing in it is ever deleted: a segment does not say whose job it is."""

import os
from dataclasses import dataclass

from nodeagent.agent.assignment import NodeSettings
from nodeagent.doctor import shm
from nodeagent.model.attempt import Launch
from nodeagent.model.units import format_size

_MIN_STORE = 80 << 20  # Ray refuses less than 75 MiB
_MAX_STORE_ON_DISK = 1 << 30
_OF_MEMORY = 0.3  # Ray's own default
_OF_SHM = 0.9  # the rest is for NCCL and data loaders


@dataclass(frozen=True)
class ObjectStore:
    size: int
    on_disk: bool


def object_store(launch: Launch, node: NodeSettings, free: int) -> ObjectStore:
    """Size a Ray job's store by its share of the `free` bytes in /dev/shm.

    A store takes its pages only as it fills, so the free space does not show what other jobs have been promised. The
    shares add up to at most one, and so the stores fit together.
    """
    share = _share(launch, node)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # less than a simulated node claims
    wanted = _OF_MEMORY * min(sum(bundle.memory_bytes for bundle in launch.bundles), physical * share)
    budget = _OF_SHM * free * share
    on_disk = budget < _MIN_STORE
    return ObjectStore(max(int(min(wanted, _MAX_STORE_ON_DISK if on_disk else budget)), _MIN_STORE), on_disk)


def launch_warning(launch: Launch, node: NodeSettings) -> str | None:
    """Return what a job should be told about /dev/shm as it starts on this node."""
    if not launch.bundles:
        return None
    free = shm.free_bytes()
    if launch.spec.ray and object_store(launch, node, free).on_disk:
        needed = max(int(_MIN_STORE / _OF_SHM / _share(launch, node)), shm.NEEDED)
        return f"{shm.shortage(node.name, free, needed, 'this job')}, so Ray's object store is on disk; {shm.FIX}"
    return f"{shm.shortage(node.name, free)}; {shm.FIX}" if free < shm.NEEDED else None


def node_warning() -> str | None:
    """Leaves out the free size, since each change of the text is news to the coordinator."""
    return f"less than {format_size(shm.NEEDED)} is free in /dev/shm" if shm.free_bytes() < shm.NEEDED else None


def _share(launch: Launch, node: NodeSettings) -> float:
    return max(sum(bundle.millicpus for bundle in launch.bundles), 1) / node.millicpus
