"""Which preemptible jobs must stop for a waiting one to start: as few as it takes, and none unless it then does."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, combinations

from nodeagent.scheduler.clearing import Clearing, least_gpus
from nodeagent.scheduler.floor import Floor, Outlook, Reservation
from nodeagent.scheduler.placement import Taste, fits, place
from nodeagent.scheduler.request import Demand, Holding, Request

_FEW = 12


def may_preempt(floor: Floor, request: Request, holding: Holding) -> bool:
    return floor.yields_to(holding, math.inf if holding.borrowed_from == request.id else request.priority)


def could_preempt(floor: Floor, demand: Demand, priority: int) -> bool:
    """Whether it would fit outside the reservation, were every job that yields to it gone."""
    return floor.has_preemptible_below(priority) and fits(demand, floor.view(Outlook(False, priority)))


def claim_for(floor: Floor, request: Request, taste: Taste, reserved_too: bool) -> Reservation | None:
    """The jobs that it awaits are the victims."""
    outranks, borrowed = floor.has_preemptible_below(request.priority), floor.borrowers(request.id)
    if not (outranks or borrowed):
        return None
    demand = request.demand
    at_most = Clearing(floor, demand, Outlook(reserved_too, request.priority if outranks else -math.inf))
    at_most.end_all(borrowed)
    if not fits(demand, at_most.view):
        return None
    nodes = set[str]().union(*(at_most.view.offers(bundle).names() for _, _, bundle in demand.own))
    clearing = Clearing(floor, demand, Outlook(reserved_too))
    if not clearing.end(_cheapest_first(floor, request, nodes, clearing)) or not clearing.gone:
        return None
    for holding in sorted(clearing.gone.values(), key=_regret, reverse=True):
        clearing.spare(holding)
    victims = {holding.id: holding for node in nodes for holding in floor.on(node)} if len(nodes) <= _FEW else {}
    clearing = _fewer(floor, request, victims.values(), clearing, reserved_too) or clearing
    bundles = place(demand, clearing.view, taste)
    return Reservation(request, bundles, set(clearing.gone), preempts=True) if bundles else None


def _fewer(
    floor: Floor, request: Request, holdings: Iterable[Holding], found: Clearing, reserved_too: bool
) -> Clearing | None:
    """Among few candidates, every set can be tried that is smaller than the one that was found."""
    victims = sorted((each for each in holdings if may_preempt(floor, request, each)), key=lambda v: (_regret(v), v.id))
    if len(victims) > _FEW:
        return None
    leaving = [each for each in victims if each.leaving]
    needed = sum((shape.gpus or 1) * shape.bundles for _, shape, _ in request.demand.own)
    free = sum(len(host.in_service.gpus - floor.busy) for host in floor.hosts.values()) if victims else 0
    for count in range(1, len(list(_paid(found.gone.values())))):
        for chosen in combinations(_paid(victims), count):
            if free + sum(each.gpus for each in (*leaving, *chosen)) >= needed:
                clearing = Clearing(floor, request.demand, Outlook(reserved_too))
                if clearing.end([*leaving, *chosen]):
                    return clearing
    return None


def _regret(holding: Holding) -> tuple[bool, int, int, float]:
    """Least for one that is stopping anyway, then for the lowest priority, the fewest GPUs, and the least work done."""
    return not holding.leaving, holding.request.priority, holding.gpus, -holding.since


def _cheapest_first(floor: Floor, request: Request, nodes: set[str], clearing: Clearing) -> Iterator[Holding]:
    """Node by node, by victims for each bundle gained. Those that only hold CPUs or memory in the way come last."""
    _, shape, bundle = request.demand.own[0]
    offered = clearing.view.offers(bundle)
    missing = max(shape.bundles - max(offered.totals.values(), default=0), 1)
    covers, others = [], []
    for node in nodes:
        host, free = floor.hosts[node], clearing.free_gpus(node)
        victims = [holding for holding in floor.on(node) if may_preempt(floor, request, holding)]
        others.append((len(victims), host.order, victims))
        size = shape.gpus or least_gpus(request.demand, host) or 1
        have = min(free // size, 1) if shape.spread else free // size
        want = 1 if shape.spread else have + missing
        cover, freed = _cover(victims, node, want * size - free)
        if gain := min((free + freed) // size, want) - have:
            # A victim on several nodes makes room on each, so each bears a part of its cost.
            cost = sum(max(1 / len(each.parts), gain / missing) if len(each.parts) > 1 else 1 for each in _paid(cover))
            covers.append((cost / gain, max(map(_regret, cover)), host.order, cover))
    in_turn = [each[-1] for each in sorted(covers, key=lambda each: each[:3])]
    return chain.from_iterable(in_turn + [each[-1] for each in sorted(others, key=lambda each: each[:2])])


def _paid(cover: Iterable[Holding]) -> Iterator[Holding]:
    return (holding for holding in cover if not holding.leaving)


def _cover(victims: list[Holding], node: str, gpus: int) -> tuple[list[Holding], int]:
    """The fewest that free so many GPUs on the node, or all that free any; and how many they free."""
    sizes = {holding.id: len(holding.parts[node].gpus) for holding in victims}
    left, cover, freed = [holding for holding in victims if sizes[holding.id]], [], 0
    while left and freed < gpus:
        wanted = gpus - freed
        cover.append(min(left, key=lambda each: (not each.leaving, -min(sizes[each.id], wanted), _regret(each))))
        left = [holding for holding in left if holding is not cover[-1]]
        freed += sizes[cover[-1].id]
    return cover, freed
