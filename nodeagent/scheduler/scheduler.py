"""Which waiting jobs start now, and which running ones make way.

Jobs are taken in order. The first that does not fit gets the reservation, and those behind it start only where they
cannot delay it. It loses the reservation only to a higher priority, or to a job ahead of it that is at least as large:
for small jobs, there would always be room first.

A job that preempts others has a claim on what they free. So has one that is overdue, and could use none of the reserved
nodes: a backlog for one kind of GPU might otherwise keep the reservation from the other kinds for good.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from nodeagent.scheduler import reservation
from nodeagent.scheduler.floor import Outlook, Reservation
from nodeagent.scheduler.hosts import by_node
from nodeagent.scheduler.placement import fits, place
from nodeagent.scheduler.preemption import could_preempt
from nodeagent.scheduler.queue import Walk
from nodeagent.scheduler.request import Demand, Holding, Request
from nodeagent.scheduler.state import ANYWHERE, UNRESERVED, Start, State

_WORK_PER_PASS, _WORK_PER_CLAIM = 32, 16  # In starts.


@dataclass(frozen=True)
class Preempt:
    job_id: str
    for_job: str


@dataclass(frozen=True)
class Pause:
    """There will be more to decide after so many seconds. With 0, other events only get their turn first."""

    seconds: float = 0.0


Decision = Start | Preempt | Pause


class Scheduler(State):
    _planned: tuple[Request, int] | None = None  # Whose reservation, and at which version of the floor.

    def decide(self, now: float) -> list[Decision]:
        """It counts each start as made, and each victim as stopping."""
        decisions: list[Decision] = list(self._settle_claims(now))
        work = 0
        for move in self._moves(now):
            decisions += self._carry_out(move, now)
            if (work := work + (1 if isinstance(move, Start) else _WORK_PER_CLAIM)) >= _WORK_PER_PASS:
                return [*decisions, Pause()]
        self.floor.tidy()
        return [*decisions, *self._recall_loans(now)]

    def _moves(self, now: float) -> Iterator[Start | Reservation]:
        """Each is carried out before the next is sought."""
        walk = self.queue.walk(partial(self.shares.standing, now=now))
        at_quota: set[str] = set()
        yield from self._leaders(walk, at_quota, now)
        if reserved := self.floor.reservation:
            yield from self._followers(walk, at_quota, reserved, now)

    def _leaders(self, walk: Walk, at_quota: set[str], now: float) -> Iterator[Start | Reservation]:
        """Until a job that cannot start has the reservation, or no job is left."""
        floor = self.floor
        while True:
            request, kept = walk.next(), floor.reservation
            if kept and not (request and self.outranks(request, kept.request)):
                walk.put_back(request)
                if move := self._lead(kept.request, now):
                    yield move
                elif floor.reservation:
                    return
            elif request is None:
                return
            elif not self._has_a_turn(request, walk, at_quota, leads=True):
                continue
            elif move := self._lead(request, now):
                yield move
                walk.follow(request)
            elif floor.is_reserved_for(request.id):
                walk.follow(request)
                return

    def _followers(
        self, walk: Walk, at_quota: set[str], reserved: Reservation, now: float
    ) -> Iterator[Start | Reservation]:
        floor = self.floor

        @cache
        def has_hope(demand: Demand, priority: int) -> bool:
            return fits(demand, floor.view(ANYWHERE)) or could_preempt(floor, demand, priority)

        @cache
        def is_apart(demand: Demand) -> bool:
            """Whether nothing is set aside on any node that it could use."""
            kept = [reserved, *(claim for claim in floor.claims.values() if not claim.preempts)]
            able = [nodes for _, _, bundle in demand.own for nodes in floor.idle.offers(bundle).nodes.values()]
            return fits(demand, floor.idle) and all(nodes.keys().isdisjoint(k.needs) for nodes in able for k in kept)

        def is_stranded(request: Request) -> bool:
            return is_apart(request.demand) and request.priority == top and now >= self.queue.due(request)

        top, has_quota = self.queue.top_priority(), cache(lambda user: self.policy.limits(user).gpu_quota is not None)
        walk.narrow(lambda each: has_hope(each.demand, each.priority) or has_quota(each.user) or is_stranded(each))
        while request := walk.next():
            if request.id == reserved.request.id:
                walk.follow(request)
            elif not self._has_a_turn(request, walk, at_quota):
                continue
            elif has_hope(request.demand, request.priority) and (move := self.move_for(request, False, now)):
                yield move
                walk.follow(request)
                has_hope.cache_clear()
            elif is_stranded(request) and (claim := reservation.plan(floor, request)):
                yield claim
                is_apart.cache_clear()
            elif fits(request.demand, floor.view(ANYWHERE)):
                walk.follow(request, longest=reserved.window - now)

    def _has_a_turn(self, request: Request, walk: Walk, at_quota: set[str], leads: bool = False) -> bool:
        """Once a user's job waits for their quota, their later ones do too, or small ones would starve a large."""
        if request.id in self.floor.claims or request.id not in self.queue.requests:
            walk.follow(request)
            return False
        if self.array_is_full(request, leads):
            return False
        if self.over_quota(request, leads):
            at_quota.update([request.user] if self.keeps_quota(request) else [])
            return False
        return request.user not in at_quota or not self.floor.size(request.demand)

    def _lead(self, request: Request, now: float) -> Start | Reservation | None:
        """Gives the job the reservation if it has no move, unless no job's end would let it start."""
        floor = self.floor
        if self._planned == (request, floor.version):
            return None
        if not fits(request.demand, floor.idle) or self.over_quota(request, True) or self.array_is_full(request, True):
            floor.give_up(request.id)
            return None
        if move := self.move_for(request, True, now):
            return None if isinstance(move, Reservation) and reservation.comes_sooner(floor, move, now) else move
        if planned := reservation.plan(floor, request) or reservation.plan_behind_claims(floor, request):
            floor.reserve(planned)
            self._planned = request, floor.version
        else:
            floor.give_up(request.id)
        return None

    def _settle_claims(self, now: float) -> Iterator[Decision]:
        floor = self.floor
        for claim in list(floor.claims.values()):
            request = claim.request
            victims = [floor.holdings[job_id] for job_id in claim.awaited if job_id in floor.holdings]
            sound = all(
                (free := floor.idle.free(node)) and need.gpus <= free.gpus for node, need in claim.needs.items()
            )
            floor.give_up(request.id)
            afresh = place(request.demand, floor.view(UNRESERVED), self._taste(request))
            if bundles := afresh or reservation.as_planned(claim, floor.view(Outlook(reserved_too=claim.preempts))):
                yield from self._carry_out(Start(request.id, bundles), now)
            elif sound and all(map(floor.in_touch, victims)) and self._still_holds(claim, victims):
                floor.claim(claim)

    def _still_holds(self, claim: Reservation, awaited: list[Holding]) -> bool:
        floor, request = self.floor, claim.request
        if claim.preempts:
            return bool(awaited or claim.needs.keys() & floor.away) and all(each.leaving for each in awaited)
        outranked = self.queue.top_priority() > request.priority
        return bool(awaited) and not outranked and not could_preempt(floor, request.demand, request.priority)

    def _recall_loans(self, now: float) -> Iterator[Decision]:
        """Jobs that borrowed reserved GPUs get their grace period before these are due, and not after."""
        if (reserved := self.floor.reservation) is None or (due := reservation.due(self.floor, reserved)) is None:
            return
        loans = [each for each in self.floor.borrowers(reserved.request.id) if each.id in reserved.awaited]
        for loan in loans:
            if now >= due - loan.request.grace:
                yield from self._preempt(loan, reserved.request, now)
        if later := [due - each.request.grace - now for each in loans if now < due - each.request.grace]:
            yield Pause(min(later))

    def _carry_out(self, move: Start | Reservation, now: float) -> Iterator[Decision]:
        floor = self.floor
        if isinstance(move, Start):
            request, parts = self.queue.requests[move.job_id], by_node(move.bundles)
            self.hold(Holding(request, parts, now, now + request.span, False, move.borrowed_from), now)
            if (kept := floor.reservation) and (move.borrowed_from or now + request.span <= kept.window):
                kept.awaited.update([request.id] if parts.keys() & kept.needs.keys() else [])
            yield move
            return
        floor.give_up(move.request.id)
        floor.claim(move)
        for victim in (floor.holdings[job_id] for job_id in sorted(move.awaited) if move.preempts):
            yield from self._preempt(victim, move.request, now)

    def _preempt(self, victim: Holding, request: Request, now: float) -> Iterator[Preempt]:
        if not victim.leaving:
            self.floor.hold(replace(victim, leaving=True, until=min(victim.until, now + victim.request.grace)))
            yield Preempt(victim.id, request.id)
