"""The nodes, who holds what on them, and what is set aside for jobs that wait."""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nodeagent.scheduler.hosts import Host, Resources, by_node
from nodeagent.scheduler.placement import Bundles
from nodeagent.scheduler.request import Demand, Holding, Request
from nodeagent.scheduler.view import View

_MAX_VIEWS = 32


@dataclass
class Reservation:
    """Bundles for a job that waits, some of which other jobs still hold."""

    request: Request
    bundles: Bundles
    awaited: set[str]  # The jobs whose end makes the room.
    window: float = -math.inf  # A job that has ended by then may use the bundles meanwhile.
    preempts: bool = False  # Whether the awaited jobs were stopped for it.

    @cached_property
    def needs(self) -> dict[str, Resources]:
        return by_node(self.bundles)


class Outlook(NamedTuple):
    """What one job may count on."""

    reserved_too: bool = False
    outranking: float = -math.inf  # Preemptible jobs of a lower priority than this count as gone.
    preempted_too: bool = False  # What other jobs have claimed by preempting. Only for plans: those start first.


class Floor:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.holdings: dict[str, Holding] = {}
        self.busy: set[str] = set()  # The UUIDs that they hold.
        self.reservation: Reservation | None = None  # For the first job that does not fit.
        self.claims: dict[str, Reservation] = {}  # By job id. Nobody else may use these bundles meanwhile.
        self.version = 0  # Rises with every change.
        self.whole = View(self.hosts, lambda host: host.whole)  # Were every node idle and well.
        self.idle = View(self.hosts, _in_service)  # Were it only idle.
        self._views: dict[Outlook, View] = {}
        self._on: defaultdict[str, dict[str, Holding]] = defaultdict(dict)
        self._claims_on: defaultdict[str, dict[str, Reservation]] = defaultdict(dict)
        self._borrowers: dict[str, dict[str, Holding]] = {}  # By the job that they borrowed from.
        self._by_end: list[tuple[float, str, Holding]] = []  # Those that have a limit.
        self._preemptible: Counter[int] = Counter()  # How many hold bundles, by priority.
        self.away: set[str] = set()
        self._unreachable: set[str] = set()  # For longer than that.
        self._sizes: dict[Demand, int] = {}

    def set_host(self, name: str, host: Host | None) -> None:
        """None takes it out of the fleet."""
        if self.hosts.get(name) == host:
            return
        self.hosts.pop(name, None)
        if host:
            self.hosts[name] = host
        (self.away.add if host and host.away else self.away.discard)(name)
        if (name in self._unreachable) == bool(host and (host.reachable or host.away)):
            self._unreachable ^= {name}
            self._touch(node for holding in self.on(name) for node in holding.parts)
        self._sizes.clear()
        self.whole.touch([name])
        self.idle.touch([name])
        self._touch([name])

    def hold(self, holding: Holding) -> None:
        self.release(holding.id)
        self.holdings[holding.id] = holding
        for node, part in holding.parts.items():
            self._on[node][holding.id] = holding
            self.busy |= part.gpus
        if holding.until < math.inf:
            insort(self._by_end, (holding.until, holding.id, holding))
        if holding.borrowed_from:
            self._borrowers.setdefault(holding.borrowed_from, {})[holding.id] = holding
        self._preemptible[holding.request.priority] += holding.request.preemptible
        self._touch(holding.parts)

    def release(self, job_id: str) -> None:
        if (holding := self.holdings.pop(job_id, None)) is None:
            return
        for node, part in holding.parts.items():
            del self._on[node][job_id]
            self.busy -= part.gpus
        if holding.until < math.inf:
            del self._by_end[bisect_left(self._by_end, (holding.until, job_id))]
        if lender := holding.borrowed_from:
            del self._borrowers[lender][job_id]
            if not self._borrowers[lender]:
                del self._borrowers[lender]
        self._preemptible[holding.request.priority] -= holding.request.preemptible
        self._touch(holding.parts)

    def reserve(self, reservation: Reservation | None) -> None:
        last, self.reservation = self.reservation, reservation
        self._touch(node for each in (last, reservation) if each for node in each.needs if self._differ(node, last))

    def claim(self, claim: Reservation) -> None:
        self.claims[claim.request.id] = claim
        for node in claim.needs:
            self._claims_on[node][claim.request.id] = claim
        self._touch(claim.needs)

    def give_up(self, job_id: str) -> None:
        """Whatever is set aside for the job."""
        if self.is_reserved_for(job_id):
            self.reserve(None)
        if claim := self.claims.pop(job_id, None):
            for node in claim.needs:
                del self._claims_on[node][job_id]
            self._touch(claim.needs)

    def is_reserved_for(self, job_id: str) -> bool:
        return self.reservation is not None and self.reservation.request.id == job_id

    def on(self, node: str) -> Collection[Holding]:
        return self._on[node].values()

    def borrowers(self, job_id: str) -> list[Holding]:
        return [holding for holding in self._borrowers.get(job_id, {}).values() if self.in_touch(holding)]

    def by_end(self) -> Iterator[Holding]:
        """Those that have a limit."""
        return (holding for _, _, holding in self._by_end)

    def in_touch(self, holding: Holding) -> bool:
        """A job with an unreachable node can neither be stopped nor be counted on to end."""
        return holding.parts.keys().isdisjoint(self._unreachable)

    def has_preemptible_below(self, priority: int) -> bool:
        return any(count and lower < priority for lower, count in self._preemptible.items())

    def yields_to(self, holding: Holding, priority: float) -> bool:
        return holding.request.preemptible and holding.request.priority < priority and self.in_touch(holding)

    def size(self, demand: Demand) -> int:
        """Its GPUs. A whole node counts as the largest that it could get."""
        if demand not in self._sizes:
            self._sizes[demand] = 0
            for _, shape, bundle in demand.own:
                able = self.whole.offers(bundle).nodes.items() if shape.gpus is None else ()
                sizes = (len(self.hosts[node].models[model][1]) for model, nodes in able for node in nodes)
                self._sizes[demand] += shape.bundles * max(sizes, default=shape.gpus or 0)
        return self._sizes[demand]

    def view(self, outlook: Outlook) -> View:
        if outlook not in self._views:
            if len(self._views) >= _MAX_VIEWS:
                self._views.popitem()
            self._views[outlook] = View(self.hosts, lambda host: None if host.away else self.free(outlook, (), host))
        return self._views[outlook]

    def free(self, outlook: Outlook, gone: Container[str], host: Host) -> Resources | None:
        """Supposing that the jobs in `gone` have ended."""
        if (free := _in_service(host)) is None:
            return None
        node, staying = host.name, []
        for holding in self.on(node):
            if not (self.yields_to(holding, outlook.outranking) or holding.request.id in gone):
                free = free.minus(holding.parts[node])
                staying.append(holding)
        fences = [claim for claim in self._claims_on[node].values() if not (claim.preempts and outlook.preempted_too)]
        if self.reservation and not outlook.reserved_too and node in self.reservation.needs:
            fences.append(self.reservation)
        for fence in fences:
            short = fence.needs[node]  # What the awaited jobs will not give back must be kept free now.
            for holding in (holding for holding in staying if holding.id in fence.awaited):
                short = short.minus(holding.parts[node])
            free = free.minus(Resources(short.gpus, max(short.millicpus, 0), max(short.memory_bytes, 0)))
        return free

    def tidy(self) -> None:
        for view in (self.whole, self.idle, *self._views.values()):
            view.tidy()
        if len(self._sizes) > 1 << 16:
            self._sizes.clear()

    def _differ(self, node: str, last: Reservation | None) -> bool:
        """Whether the new reservation keeps anything else free on the node than the last did."""
        old, new = (
            each and (each.needs.get(node), each.awaited.intersection(self._on[node]))
            for each in (last, self.reservation)
        )
        return old != new

    def _touch(self, nodes: Iterable[str]) -> None:
        self.version += 1
        touched = list(nodes)
        for view in self._views.values():
            view.touch(touched)


def _in_service(host: Host) -> Resources | None:
    return None if host.excuse and not host.away else host.in_service
