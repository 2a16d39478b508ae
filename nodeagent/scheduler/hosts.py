"""A node as the scheduler sees it, and how many bundles of a shape fit there."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from nodeagent.model.attempt import Bundle
from nodeagent.model.gpu import Gpu
from nodeagent.model.spec import MAX_BUNDLES, Shape
from nodeagent.scheduler.filters import suits_gpu, suits_node

NO_MODEL = ""  # Stands for the model of a bundle without GPUs.


class Resources(NamedTuple):
    gpus: frozenset[str] = frozenset()  # UUIDs.
    millicpus: int = 0
    memory_bytes: int = 0

    def plus(self, other: "Resources") -> "Resources":
        return Resources(
            self.gpus | other.gpus, self.millicpus + other.millicpus, self.memory_bytes + other.memory_bytes
        )

    def minus(self, other: "Resources") -> "Resources":
        return Resources(
            self.gpus - other.gpus, self.millicpus - other.millicpus, self.memory_bytes - other.memory_bytes
        )


@dataclass(frozen=True)
class Host:
    name: str
    gpus: tuple[Gpu, ...]  # Those that can be handed out whole, by ascending index.
    millicpus: int
    memory_bytes: int
    labels: Mapping[str, str] = field(default_factory=dict)
    out: Mapping[str, str] = field(default_factory=dict)  # By UUID, those that no job's end would free, and why.
    excuse: str | None = None  # Why it takes no new work.
    reachable: bool = True
    away: bool = False  # Its only excuse is a short absence. Nothing starts there, but plans count on its return.
    runs_groups: bool = True  # Whether its agent can run a job that has several worker groups.

    @cached_property
    def whole(self) -> Resources:
        return Resources(frozenset(gpu.uuid for gpu in self.gpus), self.millicpus, self.memory_bytes)

    @cached_property
    def in_service(self) -> Resources:
        return self.whole.minus(Resources(frozenset(self.out)))

    @cached_property
    def models(self) -> dict[str, tuple[Gpu, frozenset[str]]]:
        """For each model: one such GPU, and the UUIDs of all."""
        return {g.model: (g, frozenset(each.uuid for each in self.gpus if each.model == g.model)) for g in self.gpus}

    @cached_property
    def order(self) -> str:
        """Sorts node-2 before node-10, and compares quickly."""
        return re.sub(r"\d+", lambda number: number[0].zfill(12), self.name)

    @cached_property
    def neighbourhoods(self) -> tuple[str | None, str | None]:
        """Its NVLink domain, and its rack."""
        rack = next((value for name, value in self.labels.items() if name.lower() == "rack"), None)
        return next((gpu.nvlink_domain for gpu in self.gpus), None), rack


def by_node(bundles: Iterable[Bundle]) -> dict[str, Resources]:
    parts: dict[str, Resources] = {}
    for bundle in bundles:
        part = Resources(frozenset(bundle.gpu_uuids), bundle.millicpus, bundle.memory_bytes)
        parts[bundle.node] = parts[bundle.node].plus(part) if bundle.node in parts else part
    return parts


def capacity(shape: Shape, host: Host, free: Resources) -> Iterator[tuple[str, int]]:
    """For each model that suits the shape, how many of its bundles `free` holds, if any."""
    if len(free.gpus) < (1 if shape.gpus is None else shape.gpus) or not suits_node(shape, host.name, host.labels):
        return
    most = 1 if shape.spread else MAX_BUNDLES
    if shape.gpus == 0 and (count := min(most, _by_cpus_and_memory(shape, host, free, 0))):
        yield NO_MODEL, count
    for model, (gpu, uuids) in host.models.items() if shape.gpus != 0 else ():
        gpus = shape.gpus or len(uuids)
        count = min(most, len(free.gpus & uuids) // gpus, _by_cpus_and_memory(shape, host, free, gpus))
        if count and suits_gpu(shape, gpu):
            yield model, count


def grant(shape: Shape, host: Host, free: Resources, gpus: int) -> tuple[int, int]:
    """The CPUs and the memory of the next bundle, which must fit."""
    millicpus, memory = _share(host, gpus)
    return shape.millicpus or min(millicpus, free.millicpus), shape.memory_bytes or min(memory, free.memory_bytes)


def _share(host: Host, gpus: int) -> tuple[int, int]:
    """A bundle without GPUs has one CPU's share of the node."""
    part, whole = (gpus, len(host.gpus)) if gpus else (1000, max(host.millicpus, 1000))
    return host.millicpus * part // whole, host.memory_bytes * part // whole


def _by_cpus_and_memory(shape: Shape, host: Host, free: Resources, gpus: int) -> int:
    millicpus, memory = _share(host, gpus)
    return min(
        _times(shape.millicpus, millicpus, free.millicpus), _times(shape.memory_bytes, memory, free.memory_bytes)
    )


def _times(asked: int | None, share: int, free: int) -> int:
    """A default share gives way by up to half, so that a small CPU-only job strands no GPU."""
    if free < 0:
        return 0
    if asked:
        return free // asked
    return (free + share // 2) // share if share else MAX_BUNDLES
