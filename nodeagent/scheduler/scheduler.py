"""Which waiting jobs start now, and which running ones make way.

Jobs are taken in order. The first that does not fit gets the reservation, and those behind it start only where they
cannot delay it. It loses the reservation only to a higher priority, or to a job ahead of it that is at least as large:
for small jobs, there would always be room first.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from nodeagent.model.limits import Policy
from nodeagent.scheduler import reservation
from nodeagent.scheduler.floor import Floor, Outlook, Reservation
from nodeagent.scheduler.hosts import by_node
from nodeagent.scheduler.placement import Bundles, Taste, fits, place
from nodeagent.scheduler.preemption import claim_for, could_preempt
from nodeagent.scheduler.queue import Queue, Walk
from nodeagent.scheduler.request import Demand, Holding, Request
from nodeagent.scheduler.shares import Shares

_WORK_PER_PASS, _WORK_PER_CLAIM = 32, 16  # In starts.
_MAX_VENVS = 1024
UNRESERVED, ANYWHERE = Outlook(), Outlook(reserved_too=True)


@dataclass(frozen=True)
class Start:
    job_id: str
    bundles: Bundles
    borrowed_from: str | None = None


@dataclass(frozen=True)
class Preempt:
    job_id: str
    for_job: str


@dataclass(frozen=True)
class Pause:
    """There will be more to decide after so many seconds. With 0, other events only get their turn first."""

    seconds: float = 0.0


Decision = Start | Preempt | Pause


class Scheduler:
    def __init__(self, policy: Policy | None = None, queue: Queue | None = None) -> None:
        self.policy, self.queue = policy or Policy(), queue or Queue()
        self.floor, self.shares = Floor(), Shares()
        self._running: Counter[str] = Counter()  # By array.
        self._warm: dict[tuple[str, str], set[str]] = {}  # By user and venv: the nodes that have built it.
        self._planned: tuple[Request, int] | None = None  # For what, and at which version of the floor.

    def wait(self, request: Request) -> None:
        """Adds the job to the queue, or changes it there."""
        if (was := self.queue.requests.get(request.id)) == request:
            return
        if was and was.priority > request.priority:
            self.floor.give_up(request.id)
        for kept in filter(None, [self.floor.reservation, self.floor.claims.get(request.id)]):
            kept.request = request if kept.request.id == request.id else kept.request
        self.queue.remove(request.id)
        self.queue.add(request)

    def hold(self, holding: Holding, now: float) -> None:
        """Says that the job has these bundles, or what has changed about it since."""
        request = holding.request
        if holding.id not in self.floor.holdings:
            self.remove(holding.id, now)
            self.shares.charge(request.user, holding.gpus, holding.since, now, now)
            self._count(holding, 1, now)
        self.floor.hold(holding)

    def remove(self, job_id: str, now: float) -> None:
        """The job neither waits nor holds anything."""
        self.queue.remove(job_id)
        self.floor.give_up(job_id)
        if holding := self.floor.holdings.get(job_id):
            self._count(holding, -1, now)
            self.floor.release(job_id)

    def warmed(self, user: str, venv: str, nodes: Iterable[str]) -> None:
        if venv:
            self._warm[user, venv] = known = self._warm.pop((user, venv), set())
            known.update(nodes)
            if len(self._warm) > _MAX_VENVS:
                del self._warm[next(iter(self._warm))]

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

    def move_for(self, request: Request, leads: bool, now: float) -> Start | Reservation | None:
        """How the job could start now, or else by preempting others. One that `leads` need not mind the reservation."""
        floor, reserved = self.floor, self.floor.reservation
        if not fits(request.demand, floor.view(ANYWHERE)):
            return claim_for(floor, request, self._taste(request), reserved_too=leads)
        taste = self._taste(request)
        if not floor.is_reserved_for(request.id) and (bundles := place(request.demand, floor.view(UNRESERVED), taste)):
            return Start(request.id, bundles)
        if reserved:
            in_time = leads or now + request.span <= reserved.window
            borrows = not in_time and reservation.lends_to(floor, reserved, request, now)
            if (in_time or borrows) and (bundles := place(request.demand, floor.view(ANYWHERE), taste)):
                return Start(request.id, bundles, reserved.request.id if borrows else None)
        return claim_for(floor, request, taste, reserved_too=leads)

    def outranks(self, request: Request, holder: Request) -> bool:
        """Whether a job that is ahead of the one with the reservation may take it."""
        return request.priority > holder.priority or self.floor.size(request.demand) >= self.floor.size(holder.demand)

    def array_is_full(self, request: Request, leads: bool = False) -> bool:
        if request.array is None or request.max_running is None:
            return False
        promised = sum(other.array == request.array for other in self._promised(request, leads))
        return self._running[request.array] + promised >= request.max_running

    def over_quota(self, request: Request, leads: bool = False) -> bool:
        quota, size = self.policy.limits(request.user).gpu_quota, self.floor.size
        if quota is None or not size(request.demand):
            return False
        promised = sum(size(other.demand) for other in self._promised(request, leads) if other.user == request.user)
        return self.shares.held[request.user] + promised + size(request.demand) > quota

    def _promised(self, request: Request, leads: bool) -> Iterator[Request]:
        """The other jobs that have bundles set aside. They count as running, or they would never get their turn."""
        kept = [*self.floor.claims.values(), None if leads else self.floor.reservation]
        return (each.request for each in kept if each and each.request.id != request.id)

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

        has_quota = cache(lambda user: self.policy.limits(user).gpu_quota is not None)
        walk.narrow(lambda request: has_hope(request.demand, request.priority) or has_quota(request.user))
        while request := walk.next():
            if request.id == reserved.request.id:
                walk.follow(request)
            elif not self._has_a_turn(request, walk, at_quota) or not has_hope(request.demand, request.priority):
                continue
            elif move := self.move_for(request, False, now):
                yield move
                walk.follow(request)
                has_hope.cache_clear()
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
            at_quota.update([request.user] if fits(request.demand, self.floor.idle) else [])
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
            return move
        if planned := reservation.plan(floor, request):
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
            if bundles := place(request.demand, floor.view(UNRESERVED), self._taste(request)):
                yield from self._carry_out(Start(request.id, bundles), now)
            elif victims and sound and all(each.leaving and floor.in_touch(each) for each in victims):
                floor.claim(claim)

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
        for victim in (floor.holdings[job_id] for job_id in sorted(move.awaited)):
            yield from self._preempt(victim, move.request, now)

    def _preempt(self, victim: Holding, request: Request, now: float) -> Iterator[Preempt]:
        if not victim.leaving:
            self.floor.hold(replace(victim, leaving=True, until=min(victim.until, now + victim.request.grace)))
            yield Preempt(victim.id, request.id)

    def _taste(self, request: Request) -> Taste:
        return Taste(request.avoid, self._warm.get((request.user, request.venv), ()))

    def _count(self, holding: Holding, sign: int, now: float) -> None:
        self.shares.change(holding.request.user, sign * holding.gpus, now)
        if array := holding.request.array:
            self._running[array] += sign
            if not self._running[array]:
                del self._running[array]
