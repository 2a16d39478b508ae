"""Which waiting jobs start now: all or nothing, in order of arrival."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nodeagent.model.attempt import Bundle
from nodeagent.model.spec import Shape
from nodeagent.model.status import Reason
from nodeagent.model.units import counted
from nodeagent.scheduler.admission import describe
from nodeagent.scheduler.placement import Room, place

BEHIND = Reason("behind", "an earlier job is waiting for room, and jobs start in order of arrival")


@dataclass(frozen=True)
class Start:
    job_id: str
    bundles: tuple[Bundle, ...]


@dataclass(frozen=True)
class Wait:
    job_id: str
    reason: Reason


def schedule(
    queue: Iterable[tuple[str, Shape]], rooms: Sequence[Room], suspects: Mapping[str, Container[str]] | None = None
) -> Iterator[Start | Wait]:
    """Decisions for the front of the queue. Jobs that get none wait for the reason BEHIND.

    `suspects` has, by job id, the nodes that a job takes only if it cannot start without them.
    """
    ready = {room.node: room for room in rooms if room.ready}
    too_large: dict[Shape, Reason] = {}
    for job_id, shape in queue:
        if shape in too_large:
            yield Wait(job_id, too_large[shape])
            continue
        avoided = (suspects or {}).get(job_id)
        elsewhere = place(shape, [room for room in ready.values() if room.node not in avoided]) if avoided else None
        if bundles := elsewhere or place(shape, ready.values()):
            yield Start(job_id, bundles)
            for bundle in bundles:
                room = ready[bundle.node]
                ready[bundle.node] = replace(room, free=room.free.without([bundle]))
        elif place(shape, [room.emptied() for room in ready.values()]):
            yield Wait(job_id, _no_room(shape, list(ready.values())))
            return
        else:
            # No job's end would let this one start, so it holds up no other.
            text = f"needs {describe(shape)}, more than the ready nodes ({len(ready)} of {len(rooms)}) can hold"
            if out := sum(len(room.out) for room in ready.values()):
                text += f" with {counted(out, 'GPU')} quarantined, missing or used outside nodeagent"
            text += next((f"; on {room.node}, {room.excuse}" for room in rooms if room.excuse), "")
            yield Wait(job_id, too_large.setdefault(shape, Reason("nodes_not_ready", text)))


def _no_room(shape: Shape, rooms: Sequence[Room]) -> Reason:
    free, total = sum(len(room.free.gpus) for room in rooms), sum(len(room.total.gpus) for room in rooms)
    if shape.gpus == 0 or place(replace(shape, millicpus=0, memory_bytes=0), rooms):
        return Reason("no_cpus_or_memory", f"waiting for {describe(shape)}; other jobs hold the CPUs or the memory")
    most = f", at most {max(len(room.free.gpus) for room in rooms)} on one node" if free and len(rooms) > 1 else ""
    return Reason("no_gpus", f"waiting for {describe(shape)}; {free} of {counted(total, 'GPU')} free{most}")
