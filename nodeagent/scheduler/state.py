"""All that the scheduler knows, and what any one job may do."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nodeagent.model.limits import Policy
from nodeagent.scheduler import reservation
from nodeagent.scheduler.floor import Floor, Outlook, Reservation
from nodeagent.scheduler.placement import Bundles, Taste, fits, place
from nodeagent.scheduler.preemption import claim_for
from nodeagent.scheduler.queue import Queue
from nodeagent.scheduler.request import Holding, Request
from nodeagent.scheduler.shares import Shares

_MAX_VENVS = 1024
UNRESERVED, ANYWHERE = Outlook(), Outlook(reserved_too=True)


@dataclass(frozen=True)
class Start:
    job_id: str
    bundles: Bundles
    borrowed_from: str | None = None


class State:
    def __init__(self, policy: Policy | None = None, queue: Queue | None = None) -> None:
        self.policy, self.queue = policy or Policy(), queue or Queue()
        self.floor, self.shares = Floor(), Shares()
        self._running: Counter[str] = Counter()  # By array.
        self._warm: dict[tuple[str, str], set[str]] = {}  # By user and venv: the nodes that have built it.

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

    def move_for(self, request: Request, leads: bool, now: float) -> Start | Reservation | None:
        """How the job could start now, or else by preempting others. One that `leads` need not mind the reservation."""
        floor, reserved = self.floor, self.floor.reservation
        if not fits(request.demand, floor.view(ANYWHERE)):
            ours = reserved if floor.is_reserved_for(request.id) else None
            if ours and (bundles := reservation.as_planned(ours, floor.view(ANYWHERE))):
                return Start(request.id, bundles)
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

    def keeps_quota(self, request: Request) -> bool:
        """Whether the ends of other jobs would let it start. One that is larger than the whole quota keeps none."""
        quota = self.policy.limits(request.user).gpu_quota or 0
        return self.floor.size(request.demand) <= quota and fits(request.demand, self.floor.idle)

    def _promised(self, request: Request, leads: bool) -> Iterator[Request]:
        """The other jobs that have bundles set aside. They count as running, or they would never get their turn."""
        kept = [*self.floor.claims.values(), None if leads else self.floor.reservation]
        return (each.request for each in kept if each and each.request.id != request.id)

    def _taste(self, request: Request) -> Taste:
        return Taste(request.avoid, self._warm.get((request.user, request.venv), ()))

    def _count(self, holding: Holding, sign: int, now: float) -> None:
        self.shares.change(holding.request.user, sign * holding.gpus, now)
        if array := holding.request.array:
            self._running[array] += sign
            if not self._running[array]:
                del self._running[array]
