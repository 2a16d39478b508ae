"""Why a job waits, and what would become of one that is not yet submitted. Nothing here changes the scheduler."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

from nodeagent.model.status import Reason
from nodeagent.model.units import counted, format_duration, listed
from nodeagent.scheduler.floor import Floor, Reservation
from nodeagent.scheduler.placement import Bundles, fits
from nodeagent.scheduler.queue import due
from nodeagent.scheduler.request import Demand, Request
from nodeagent.scheduler.reservation import latest_start, lends_to
from nodeagent.scheduler.state import ANYWHERE, UNRESERVED, Start, State
from nodeagent.scheduler.view import View
from nodeagent.scheduler.words import describe_all


@dataclass(frozen=True)
class Waiting:
    reason: Reason
    position: int
    latest_start: float | None = None


class Explainer:
    """For one moment. What many jobs have in common is worked out once."""

    def __init__(self, scheduler: State, now: float) -> None:
        self._scheduler, self._floor, self._now = scheduler, scheduler.floor, now
        self._standing = cache(partial(scheduler.shares.standing, now=now))
        self._order = partial(scheduler.queue.order, standing=self._standing)
        first = [self._floor.reservation, *(claim for claim in self._floor.claims.values() if claim.preempts)]
        self._front = sorted((each.request for each in first if each), key=self._order)
        self._places = {request.id: place for place, request in enumerate(self._front, start=1)}
        self._obstacle = cache(partial(_obstacle, scheduler.floor))

    def waiting(self, request: Request) -> Waiting:
        queue, floor = self._scheduler.queue, self._floor
        position = self._position(request)
        kept = floor.claims.get(request.id) or (floor.reservation if floor.is_reserved_for(request.id) else None)
        reason = self._reason(request, position, kept)
        place = f"place {position} of {len(queue.requests) + (request.id not in queue.requests)} in the queue"
        return Waiting(
            replace(reason, text=f"{reason.text}; {place}"),
            position,
            latest_start(floor, kept, self._now) if kept else None,
        )

    def forecast(self, request: Request) -> tuple[str, Bundles]:
        """A sentence, and where the job would start if it would not have to queue."""
        scheduler, leads = self._scheduler, self._would_lead(request)
        at_quota = scheduler.over_quota(request, leads) or self._behind_own_job_at_quota(request)
        move = None if at_quota else scheduler.move_for(request, leads, self._now)
        if move is None:
            return f"it would be {self.waiting(request).reason.text}", ()
        if isinstance(move, Start):
            return "it would start at once", move.bundles
        return f"it would start after preempting {listed(sorted(move.awaited))}", move.bundles

    def in_order(self) -> Iterator[Request]:
        """The queue, by position."""
        rest = self._scheduler.queue.in_order(self._standing)
        return chain(self._front, (each for each in rest if each.id not in self._places))

    def _position(self, request: Request) -> int:
        """Jobs that have the reservation, or have preempted, are first, even if others have since passed them."""
        if request.id in self._places:
            return self._places[request.id]
        passed = len(self._front) - bisect_left(self._front, self._order(request), key=self._order)
        takes_over = self._floor.reservation is not None and self._would_lead(request)
        return self._scheduler.queue.position(request, self._standing) + passed - takes_over

    def _would_lead(self, request: Request) -> bool:
        """Whether, if submitted, it would take the reservation over."""
        kept, is_new = self._floor.reservation, request.id not in self._scheduler.queue.requests
        if kept is None:
            return True
        ahead = is_new and self._order(request) < self._order(kept.request)
        return ahead and self._scheduler.outranks(request, kept.request)

    def _behind_own_job_at_quota(self, request: Request) -> bool:
        scheduler = self._scheduler
        if scheduler.policy.limits(request.user).gpu_quota is None or not self._floor.size(request.demand):
            return False
        ours = (each for each in scheduler.queue.requests.values() if each.user == request.user)
        ahead = (each for each in ours if (-each.priority, due(each)) <= (-request.priority, due(request)))
        return any(scheduler.over_quota(each) and scheduler.keeps_quota(each) for each in ahead)

    def _reason(self, request: Request, position: int, kept: Reservation | None) -> Reason:
        scheduler, floor, needs = self._scheduler, self._floor, f"waiting for {describe_all(request.demand)}"
        if kept and kept.preempts:
            victims = listed(sorted(kept.awaited & floor.holdings.keys()))
            return Reason("preempting", f"{needs}; it has preempted {victims}, and starts after their grace period")
        if scheduler.array_is_full(request):
            return Reason("array_limit", f"waiting for its turn; its array runs at most {request.max_running} at once")
        quota, held = scheduler.policy.limits(request.user).gpu_quota, scheduler.shares.held[request.user]
        code, text = self._obstacle(request.demand)
        if not kept and code != "nodes_not_ready" and quota is not None and floor.size(request.demand):
            used = f"{request.user} holds {counted(held, 'GPU')} of a quota of {quota}"
            if floor.size(request.demand) > quota:
                return Reason("quota", f"{needs}; that is more than {request.user}'s whole quota of {quota}")
            if held + floor.size(request.demand) > quota:
                return Reason("quota", f"{needs}; {used}")
            if code == "fits" or scheduler.over_quota(request):
                return Reason("quota", f"{needs}; {used}, and the rest is kept for their earlier jobs")
        if kept:
            awaited = listed(sorted(job for job in kept.awaited if job in floor.holdings or job in floor.claims))
            text += f"; {listed(list(kept.needs))} reserved for it" + (f", behind {awaited}" if awaited else "")
        elif code == "fits" or (code == "no_gpus" and position > 1):
            code = "behind"
        elif code == "reserved" and floor.reservation:
            text += _ways_past(floor, floor.reservation, request, self._now)
        return Reason(code, f"{needs}; {text}")


def _ways_past(floor: Floor, reserved: Reservation, request: Request, now: float) -> str:
    """Only those that would work."""
    ways = []
    if reserved.window - now - request.grace >= 1:
        ways.append(f"a --time that, with its grace of {format_duration(request.grace)}, ends before that job's start")
    if lends_to(floor, reserved, replace(request, preemptible=True), now):
        ways.append("--preemptible")
    elif lends_to(floor, reserved, replace(request, preemptible=True, grace=0), now):
        ways.append("--preemptible with a shorter --grace")
    return f" (only {', or '.join(ways)} gets past that)" if ways else ""


def _obstacle(floor: Floor, demand: Demand) -> tuple[str, str]:
    """A reason's code, and the rest of its sentence."""
    able = set[str]().union(*(floor.whole.offers(bundle).names() for _, _, bundle in demand.own))
    hosts = sorted((floor.hosts[node] for node in able), key=lambda host: host.order)
    troubles = [f"GPU {h.name}:{g.index} is {h.out[g.uuid]}" for h in hosts if h.out for g in h.gpus if g.uuid in h.out]
    troubles += [f"on {host.name}, {host.excuse}" for host in hosts if host.excuse]
    more = f"; and {len(troubles) - 3} more like that" if len(troubles) > 3 else ""
    trouble = "".join(f"; {each}" for each in troubles[:3]) + more
    ready = [host for host in hosts if not host.excuse]
    free = [len(host.in_service.gpus - floor.busy) for host in ready]
    text = f"{sum(free)} of {counted(sum(len(host.gpus) for host in ready), 'GPU')} free"
    text += f", at most {max(free)} on one node" if sum(free) and len(free) > 1 else ""
    if not fits(demand, _ready_and_idle(floor)):
        text += f"; the ready nodes ({len(ready)} of {len(hosts)}) could not hold it even if all their jobs ended"
        return "nodes_not_ready", text + trouble
    if fits(demand, floor.view(UNRESERVED)):
        return "fits", text
    if floor.reservation and fits(demand, floor.view(ANYWHERE)):
        return "reserved", f"{text}, but reserved for job {floor.reservation.request.id}"
    if floor.claims and floor.size(demand):
        return "no_gpus", f"{text}; some are set aside for {listed(sorted(floor.claims))}{trouble}"
    bare = Demand(tuple(replace(shape, millicpus=1, memory_bytes=1) for shape in demand.shapes), demand.hosts)
    if not floor.size(demand) or (sum(free) >= floor.size(demand) and fits(bare, floor.view(ANYWHERE))):
        return "no_cpus_or_memory", "other jobs hold the CPUs or the memory"
    return "no_gpus", text + trouble


def _ready_and_idle(floor: Floor) -> View:
    view = floor.idle.fork(lambda host: None)
    view.touch(floor.away)
    return view
