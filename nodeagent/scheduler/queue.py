"""The order of the waiting jobs: by priority, then by their users' recent GPU time, then by when they are due.

A job is due once it has waited as long as its time limit, or two days if that is less. So short jobs pass long ones,
but none passes a job of the same user and priority that came two days earlier.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial

from nodeagent.scheduler.request import Request

LONGEST_PATIENCE = 2 * 86_400.0

Standing = Callable[[str], float]
_Entry = tuple[float, int, float, Request]  # When it is due, its arrival, its span.


def due(request: Request) -> float:
    return request.submitted_at + min(request.time_limit or math.inf, LONGEST_PATIENCE)


class Queue:
    def __init__(self, due: Callable[[Request], float] = due) -> None:
        self.requests: dict[str, Request] = {}
        self.due = due
        self._lines: dict[Hashable, list[_Entry]] = {}  # Of one user and priority.
        self._lanes: dict[Hashable, list[_Entry]] = {}  # Of those that differ only in their time limits.

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        entry = (*self._key(request), request.span, request)
        insort(self._lines.setdefault(_line(request), []), entry)
        insort(self._lanes.setdefault(_lane(request), []), entry)

    def remove(self, job_id: str) -> None:
        if request := self.requests.pop(job_id, None):
            for index, name in ((self._lines, _line(request)), (self._lanes, _lane(request))):
                del index[name][bisect_left(index[name], self._key(request))]
                if not index[name]:
                    del index[name]

    def top_priority(self) -> int:
        return max((line[0][3].priority for line in self._lines.values()), default=0)

    def position(self, request: Request, standing: Standing) -> int:
        """From 1. The request need not be in the queue."""
        ours, key, ahead = (-request.priority, standing(request.user)), self._key(request), 0
        for line in self._lines.values():
            theirs = -line[0][3].priority, standing(line[0][3].user)
            ahead += len(line) if theirs < ours else bisect_left(line, key) if theirs == ours else 0
        return ahead + 1

    def in_order(self, standing: Standing) -> Iterator[Request]:
        lines = ((entry[3] for entry in line) for line in self._lines.values())
        return heapq.merge(*lines, key=partial(self.order, standing=standing))

    def order(self, request: Request, standing: Standing) -> tuple[int, float, float, int]:
        """The least goes first."""
        return -request.priority, standing(request.user), *self._key(request)

    def walk(self, standing: Standing) -> "Walk":
        return Walk(self, standing)

    def _key(self, request: Request) -> tuple[float, int]:
        return self.due(request), request.arrival


class Walk:
    """Gives the first job of each lane, in order. Where that cannot start, mostly none behind it in its lane can."""

    def __init__(self, queue: Queue, standing: Standing) -> None:
        self._queue, self._standing = queue, standing
        at_first = cache(standing)
        self._heap = [(-lane[0][3].priority, at_first(lane[0][3].user), lane[0]) for lane in queue._lanes.values()]
        heapq.heapify(self._heap)

    def next(self) -> Request | None:
        while self._heap:
            _, standing, entry = heapq.heappop(self._heap)
            if standing >= self._standing(entry[3].user):
                return entry[3]
            self._push(entry)  # Its user has started a job since.
        return None

    def put_back(self, request: Request | None) -> None:
        if request:
            self._push((*self._queue._key(request), request.span, request))

    def follow(self, request: Request, longest: float = math.inf) -> None:
        """Lets the next job of its lane have a turn, passing over those that may run for longer than `longest`."""
        lane = self._queue._lanes.get(_lane(request), [])
        for index in range(bisect_left(lane, (self._queue.due(request), request.arrival + 1)), len(lane)):
            if lane[index][2] <= longest:
                self._push(lane[index])
                return

    def narrow(self, worth_a_turn: Callable[[Request], bool]) -> None:
        self._heap[:] = [ranked for ranked in self._heap if worth_a_turn(ranked[2][3])]
        heapq.heapify(self._heap)

    def _push(self, entry: _Entry) -> None:
        heapq.heappush(self._heap, (-entry[3].priority, self._standing(entry[3].user), entry))


def _line(request: Request) -> Hashable:
    return request.user, request.priority


def _lane(request: Request) -> Hashable:
    return request.user, request.priority, request.demand, request.preemptible, request.array
