"""Where one worker group's bundles go: all of them, or none."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from nodeagent.model.attempt import Bundle
from nodeagent.model.gpu import Gpu
from nodeagent.model.spec import Shape
from nodeagent.model.units import natural_order


@dataclass(frozen=True)
class Resources:
    gpus: tuple[Gpu, ...]  # By ascending index.
    millicpus: int
    memory_bytes: int

    def without(self, bundles: Sequence[Bundle]) -> "Resources":
        taken = {uuid for bundle in bundles for uuid in bundle.gpu_uuids}
        return Resources(
            tuple(gpu for gpu in self.gpus if gpu.uuid not in taken),
            self.millicpus - sum(bundle.millicpus for bundle in bundles),
            self.memory_bytes - sum(bundle.memory_bytes for bundle in bundles),
        )


@dataclass(frozen=True)
class Room:
    """A node, as the scheduler sees it."""

    node: str
    total: Resources  # With only the GPUs that can be handed out.
    free: Resources
    ready: bool = True
    out: frozenset[str] = frozenset()  # UUIDs in `total` that no job's end would free: quarantined ones, say.
    excuse: str | None = None  # Why it is not ready.

    def emptied(self) -> "Room":
        return replace(self, free=replace(self.total, gpus=tuple(g for g in self.total.gpus if g.uuid not in self.out)))


def place(shape: Shape, rooms: Iterable[Room]) -> tuple[Bundle, ...] | None:
    """Bundles in rank order: by node name, then by GPU index."""
    offers = [(room, list(islice(_carve(shape, room), 1 if shape.spread else shape.bundles))) for room in rooms]
    offers = [(room, bundles) for room, bundles in offers if bundles]
    if sum(len(bundles) for _, bundles in offers) < shape.bundles:
        return None
    # The fullest nodes first, which keeps the others whole. Who asks for whole nodes gets the largest.
    direction = -1 if shape.gpus is None else 1
    offers.sort(key=lambda offer: (direction * len(offer[0].free.gpus), natural_order(offer[0].node)))
    chosen = _on_fewest_nodes([bundles for _, bundles in offers], shape.bundles)
    return number(sorted(chosen, key=lambda bundle: (natural_order(bundle.node), bundle.gpus)))


def candidates(shape: Shape, rooms: Iterable[Room], spare: int) -> tuple[str, ...]:
    """The nodes that a waiting job may well get: enough to hold it and `spare` more, the emptiest first."""
    able = [room for room in rooms if next(_carve(shape, room.emptied()), None)]
    able.sort(key=lambda room: (not room.ready, -len(room.free.gpus), natural_order(room.node)))
    needed = {bundle.node for bundle in place(shape, [room.emptied() for room in able]) or ()}
    return tuple(room.node for room in able[: len(needed) + spare])


def number(bundles: Iterable[Bundle]) -> tuple[Bundle, ...]:
    numbered, rank = [], 0
    for index, bundle in enumerate(bundles):
        numbered.append(replace(bundle, index=index, first_rank=rank))
        rank += bundle.workers
    return tuple(numbered)


def _on_fewest_nodes(offers: list[list[Bundle]], count: int) -> list[Bundle]:
    """Takes the largest offers until a single one covers the rest; for that, the earliest that does."""
    chosen: list[Bundle] = []
    for largest in sorted(offers, key=len, reverse=True):
        missing = count - len(chosen)
        if len(largest) >= missing:
            used = {bundle.node for bundle in chosen}
            return chosen + next(o for o in offers if len(o) >= missing and o[0].node not in used)[:missing]
        chosen += largest
    raise AssertionError("the offers were counted")


def _carve(shape: Shape, room: Room) -> Iterator[Bundle]:
    """As many bundles as the room's free resources give."""
    total, free = room.total, room.free
    gpus = len(total.gpus) if shape.gpus is None else shape.gpus
    if not total.gpus and shape.gpus != 0:
        return
    # A bundle without GPUs has one CPU's share of the node.
    part, whole = (gpus, len(total.gpus)) if gpus else (1000, max(total.millicpus, 1000))
    while len(free.gpus) >= gpus:
        millicpus = _grant(shape.millicpus, total.millicpus * part // whole, free.millicpus)
        memory = _grant(shape.memory_bytes, total.memory_bytes * part // whole, free.memory_bytes)
        if millicpus is None or memory is None:
            return
        indexes, uuids = tuple(gpu.index for gpu in free.gpus[:gpus]), tuple(gpu.uuid for gpu in free.gpus[:gpus])
        bundle = Bundle(0, room.node, indexes, uuids, millicpus, memory, 0, shape.workers or max(gpus, 1))
        yield bundle
        free = free.without([bundle])


def _grant(asked: int | None, share: int, free: int) -> int | None:
    """A default share gives way by up to half, so that a small CPU-only job strands no GPU."""
    if asked is not None:
        return asked if asked <= free else None
    return min(share, free) if 2 * free >= share else None
