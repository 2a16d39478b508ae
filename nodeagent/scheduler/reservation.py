"""Where, and by when, the first job that does not fit will start."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile

from nodeagent.model.gpu import Gpu
from nodeagent.scheduler.clearing import Clearing
from nodeagent.scheduler.floor import Floor, Outlook, Reservation
from nodeagent.scheduler.placement import Bundles, Taste, place
from nodeagent.scheduler.preemption import may_preempt
from nodeagent.scheduler.request import Holding, Request
from nodeagent.scheduler.view import View

MAX_BORROWERS_GRACE = 600.0  # Seconds. Where the jobs in the way end early, this is what a loan can cost.


def plan(floor: Floor, request: Request) -> Reservation | None:
    """A job that has the reservation may trade it for a better one, but never for one that waits for anything new."""
    better = _plan(floor, request, floor.reservation) if floor.is_reserved_for(request.id) else None
    return better or _plan(floor, request)


def plan_behind_claims(floor: Floor, request: Request) -> Reservation | None:
    """For a job that needs what others have preempted for. Without it, later jobs would take the rest meanwhile."""
    claims = [claim for claim in floor.claims.values() if claim.preempts]
    if planned := _plan(floor, request, preempted_too=True) if claims else None:
        planned.awaited.update(claim.request.id for claim in claims if claim.needs.keys() & planned.needs.keys())
    return planned


def due(floor: Floor, reservation: Reservation) -> float | None:
    """When the jobs in its way that cannot be preempted have reached their limits, if they all have one."""
    if not reservation.awaited.isdisjoint(floor.claims):
        return None
    firm = (each for each in _awaited(floor, reservation) if not may_preempt(floor, reservation.request, each))
    latest = max([reservation.window, *(each.until for each in firm)])
    return latest if math.isfinite(latest) else None


def latest_start(floor: Floor, reservation: Reservation, now: float) -> float | None:
    awaited = _awaited(floor, reservation)
    if reservation.preempts:
        return max((each.until for each in awaited), default=now)
    if (room_at := due(floor, reservation)) is None:
        return None

    def gone_by(victim: Holding) -> float:
        told_at = now if victim.borrowed_from == reservation.request.id else room_at  # A loan is recalled in time.
        return min(victim.until, told_at + victim.request.grace)

    return max([room_at, *(gone_by(each) for each in awaited if may_preempt(floor, reservation.request, each))])


def comes_sooner(floor: Floor, claim: Reservation, now: float) -> bool:
    """Whether the job has the reservation, and is sure to start there before these victims must have stopped."""
    if (kept := floor.reservation) is None or kept.request.id != claim.request.id:
        return False
    stopped = max((min(each.until, now + each.request.grace) for each in _awaited(floor, claim)), default=now)
    if not now < (latest_start(floor, kept, now) or math.inf) < stopped:
        return False
    clearing = Clearing(floor, kept.request.demand, Outlook(reserved_too=True))
    clearing.end_all(filter(floor.in_touch, _awaited(floor, kept)))
    return as_planned(kept, clearing.view) is not None


def as_planned(reservation: Reservation, view: View) -> Bundles | None:
    """Its own bundles, if they are all free. Several groups that are placed afresh may not find that arrangement."""
    for node, need in reservation.needs.items():
        if (free := view.free(node)) is None or not need.gpus <= free.gpus or min(free.minus(need)[1:]) < 0:
            return None
    indexes = {gpu.uuid: gpu.index for node in reservation.needs for gpu in view.hosts[node].gpus}
    unmoved = all(bundle.gpus == tuple(map(indexes.get, bundle.gpu_uuids)) for bundle in reservation.bundles)
    return reservation.bundles if unmoved else None


def lends_to(floor: Floor, reservation: Reservation, request: Request, now: float) -> bool:
    """Whether the job may use the reserved bundles until they are needed."""
    if not request.preemptible or request.grace > MAX_BORROWERS_GRACE or not floor.away.isdisjoint(reservation.needs):
        return False
    return now + request.grace < (due(floor, reservation) or math.inf)


def _awaited(floor: Floor, reservation: Reservation) -> list[Holding]:
    return [floor.holdings[job_id] for job_id in sorted(reservation.awaited) if job_id in floor.holdings]


def _plan(
    floor: Floor, request: Request, last: Reservation | None = None, preempted_too: bool = False
) -> Reservation | None:
    demand = request.demand
    outranking = request.priority if floor.has_preemptible_below(request.priority) else -math.inf
    clearing = Clearing(floor, demand, Outlook(True, outranking, preempted_too))
    if last:
        in_time = takewhile(lambda holding: holding.until <= last.window, floor.by_end())
        departures = chain(in_time, sorted(_awaited(floor, last), key=lambda holding: holding.until))
    else:
        departures = chain(floor.by_end(), _node_by_node(floor, request, clearing))
    if not clearing.end(filter(floor.in_touch, chain(floor.borrowers(request.id), departures))):
        return None

    spared = _of_bystanders(floor, last) if last else set()

    def busy_ones(pool: Sequence[Gpu], count: int) -> Sequence[Gpu]:
        """Those that are free now stay at work if they can, but not at the price of one more victim."""
        ranked = sorted(pool, key=lambda gpu: (gpu.uuid in spared, gpu.uuid not in floor.busy))
        return sorted(ranked[:count], key=lambda gpu: gpu.index)

    if not (bundles := place(demand, clearing.view, Taste(request.avoid, choose=busy_ones))):
        return None
    there = {holding.id: holding for bundle in bundles for holding in floor.on(bundle.node)}
    victims = {job_id for job_id, holding in there.items() if may_preempt(floor, request, holding)}
    ending = there.keys() & clearing.gone.keys() - victims
    window = max((there[job_id].until for job_id in ending if there[job_id].until < math.inf), default=-math.inf)
    return Reservation(request, bundles, ending | victims, window)


def _of_bystanders(floor: Floor, kept: Reservation) -> set[str]:
    """The GPUs on its nodes that it could have only by preempting, and has so far done without."""
    able = ((node, each) for node in kept.needs for each in floor.on(node) if may_preempt(floor, kept.request, each))
    return {uuid for node, each in able for uuid in each.parts[node].gpus - kept.needs[node].gpus}


def _node_by_node(floor: Floor, request: Request, clearing: Clearing) -> Iterator[Holding]:
    """The jobs without a limit. Nobody knows which ends first, so the emptiest nodes are the best guess."""
    able = set[str]().union(*(floor.idle.offers(bundle).names() for _, _, bundle in request.demand.own))
    for node in sorted(
        able, key=lambda node: (-clearing.free_gpus(node), len(floor.on(node)), floor.hosts[node].order)
    ):
        yield from sorted(floor.on(node), key=lambda holding: (-len(holding.parts[node].gpus), holding.since))
