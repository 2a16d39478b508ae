"""The last hour of each GPU's utilisation and memory. These are measurements: a restart forgets them."""

from collections import Counter
from dataclasses import dataclass, field

from nodeagent.coordinator.node import Node
from nodeagent.model.overview import UNKNOWN

STEP, STEPS = 10, 360  # Seconds for each point, and points kept.
QUARTER = 900  # Busy time is added up by the quarter of an hour, which every time zone's days begin on.
IDLE_AFTER = 60.0  # Seconds,
_IDLE_BELOW = 5  # and percent.
_STALE = 35.0  # Seconds after which a reading says nothing about now.
_GAP = 255

Point = tuple[int, int]  # Utilisation and memory, in percent or UNKNOWN.


@dataclass
class _Track:
    read_at: float
    worked_at: float  # When it was last seen at work, or not seen at all.
    points: bytearray = field(default_factory=lambda: bytearray([_GAP]) * (2 * STEPS))

    def put(self, step: int, point: Point) -> None:
        self.points[2 * (step % STEPS) : 2 * (step % STEPS) + 2] = bytes(each % 256 for each in point)

    def get(self, step: int) -> Point:
        utilization, memory = self.points[2 * (step % STEPS) : 2 * (step % STEPS) + 2]
        return UNKNOWN if utilization == _GAP else utilization, UNKNOWN if memory == _GAP else memory


class Readings:
    def __init__(self) -> None:
        self.busy: Counter[tuple[str, int]] = Counter()  # GPU milliseconds by user and quarter, until they are saved.
        self._tracks: dict[tuple[str, str], _Track] = {}  # By node and UUID.

    def record(self, node: Node, now: float) -> None:
        sizes = {gpu.uuid: gpu.memory_bytes for gpu in node.inventory.gpus}
        at_work = {uuid: job for job, bundle in node.bundles() for uuid in bundle.gpu_uuids}
        for load in (load for load in node.observed.loads if load.uuid in sizes):
            track = self._tracks.get((node.name, load.uuid)) or self._tracks.setdefault(
                (node.name, load.uuid), _Track(now, now)
            )
            point = _percent(load.utilization, 1), _percent(load.memory_used_bytes, sizes[load.uuid])
            fresh, last, step = now - track.read_at <= _STALE, int(track.read_at // STEP), int(now // STEP)
            for between in range(max(last + 1, step - STEPS), step):
                track.put(between, point if fresh else (UNKNOWN, UNKNOWN))
            track.put(step, point)
            job = at_work.get(load.uuid)
            if fresh and point[0] > 0 and job and job.attempt and job.attempt.started_at:
                seconds = max(now - max(track.read_at, job.attempt.started_at), 0)
                self.busy[job.user, int(now // QUARTER)] += round(10 * point[0] * seconds)
            if not (fresh and 0 <= point[0] < _IDLE_BELOW):
                track.worked_at = now
            track.read_at = now

    def latest(self, node: str, uuid: str, now: float) -> Point:
        track = self._tracks.get((node, uuid))
        return track.get(int(track.read_at // STEP)) if track and now - track.read_at <= _STALE else (UNKNOWN, UNKNOWN)

    def is_idle(self, node: str, uuid: str, held_since: float, now: float) -> bool:
        track = self._tracks.get((node, uuid))
        fresh = track is not None and now - track.read_at <= _STALE
        return fresh and track is not None and track.read_at - max(track.worked_at, held_since) >= IDLE_AFTER

    def history(self, node: str, uuid: str, now: float) -> list[Point]:
        """STEPS points, of which the last is for now."""
        track, steps = self._tracks.get((node, uuid)), range(int(now // STEP) - STEPS + 1, int(now // STEP) + 1)
        last = int(track.read_at // STEP) if track else 0
        return [track.get(step) if track and last - STEPS < step <= last else (UNKNOWN, UNKNOWN) for step in steps]


def _percent(part: float | None, whole: float) -> int:
    return round(100 * min(part / whole, 1)) if part is not None and whole > 0 and part >= 0 else UNKNOWN
