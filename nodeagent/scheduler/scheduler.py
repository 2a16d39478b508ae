"""Which waiting jobs start now, and which running ones make way.

Jobs are taken in order. The first that does not fit gets the reservation, and those behind it start only where they
cannot delay it. It loses the reservation only to a higher priority, or to a job ahead of it that is at least as large:
for small jobs, there would always be room first.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from nodeagent.model.limits import Policy
from nodeagent.scheduler import reservation
from nodeagent.scheduler.floor import Floor, Outlook, Reservation
from nodeagent.scheduler.hosts import by_node
from nodeagent.scheduler.placement import Bundles, Taste, fits, place
from nodeagent.scheduler.preemption import claim_for
from nodeagent.scheduler.queue import Queue
from nodeagent.scheduler.request import Holding, Request
from nodeagent.scheduler.shares import Shares

MAX_BORROWERS_GRACE = 600.0  # Seconds: the most that a preemptible job may cost the reservation.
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
    """There may be more to decide. Other events get their turn first."""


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
        return decisions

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
            borrows = not in_time and request.preemptible and request.grace <= MAX_BORROWERS_GRACE
            if (in_time or borrows) and (bundles := place(request.demand, floor.view(ANYWHERE), taste)):
                return Start(request.id, bundles, reserved.request.id if borrows else None)
        return claim_for(floor, request, taste, reserved_too=leads)

    def outranks(self, request: Request, holder: Request) -> bool:
        """Whether a job that is ahead of the one with the reservation may take it."""
        return request.priority > holder.priority or self.floor.size(request.demand) >= self.floor.size(holder.demand)

    def array_is_full(self, request: Request) -> bool:
        if request.array is None or request.max_running is None:
            return False
        claimed = sum(claim.request.array == request.array for claim in self.floor.claims.values())
        return self._running[request.array] + claimed >= request.max_running

    def over_quota(self, request: Request, leads: bool = False) -> bool:
        """What is set aside for the user's other jobs counts, or these would never get their turn."""
        if (quota := self.policy.limits(request.user).gpu_quota) is None or not (
            size := self.floor.size(request.demand)
        ):
            return False
        kept = [*self.floor.claims.values(), *([] if leads else filter(None, [self.floor.reservation]))]
        others = (each.request for each in kept if each.request.user == request.user and each.request.id != request.id)
        return self.shares.held[request.user] + sum(self.floor.size(each.demand) for each in others) + size > quota

    def _moves(self, now: float) -> Iterator[Start | Reservation]:
        """Each is carried out before the next is sought."""
        floor, walk = self.floor, self.queue.walk(partial(self.shares.standing, now=now))
        settled = False  # Whether the reservation is what it will be until the next pass.
        at_quota: set[str] = set()  # Users. Their later jobs wait too, or a stream of small ones would starve a large.
        hopeless: set[object] = set()
        for request in walk:
            if not settled and (kept := floor.reservation) and not self.outranks(request, kept.request):
                if move := self._lead(kept.request, now):
                    yield move
                    walk.reconsider()
                settled = floor.reservation is not None
            if request.id in floor.claims or request.id not in self.queue.requests:
                walk.follow(request)
                continue
            if self.array_is_full(request):
                continue
            if request.user in at_quota or self.over_quota(request, leads=not settled):
                if not fits(request.demand, floor.idle):
                    continue
                at_quota.add(request.user)
                if floor.size(request.demand):
                    continue
            if (kind := (request.demand, request.priority)) in hopeless:
                continue
            if move := self.move_for(request, False, now) if settled else self._lead(request, now):
                yield move
                walk.reconsider()
                walk.follow(request)
            elif not settled:
                settled = floor.is_reserved_for(request.id)
                hopeless.add(kind)
            elif floor.reservation and fits(request.demand, floor.view(ANYWHERE)):
                walk.follow(request, longest=floor.reservation.window - now)
            else:
                hopeless.add(kind)
        if not settled and (kept := floor.reservation) and (move := self._lead(kept.request, now)):
            yield move

    def _lead(self, request: Request, now: float) -> Start | Reservation | None:
        """Gives the job the reservation if it has no move, unless no job's end would let it start."""
        floor = self.floor
        if self._planned == (request, floor.version):
            return None
        if not fits(request.demand, floor.idle) or self.over_quota(request, leads=True) or self.array_is_full(request):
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
            if not (victims and sound and all(each.leaving and floor.in_touch(each) for each in victims)):
                floor.give_up(request.id)
            if bundles := place(request.demand, floor.view(UNRESERVED), self._taste(request)):
                yield from self._carry_out(Start(request.id, bundles), now)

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
            if not victim.leaving:
                floor.hold(replace(victim, leaving=True, until=min(victim.until, now + victim.request.grace)))
                yield Preempt(victim.id, move.request.id)

    def _taste(self, request: Request) -> Taste:
        return Taste(request.avoid, self._warm.get((request.user, request.venv), ()))

    def _count(self, holding: Holding, sign: int, now: float) -> None:
        self.shares.change(holding.request.user, sign * holding.gpus, now)
        if array := holding.request.array:
            self._running[array] += sign
            if not self._running[array]:
                del self._running[array]
