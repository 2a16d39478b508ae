"""Where a gang's bundles go: all of them, or none."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from nodeagent.model.attempt import Bundle
from nodeagent.model.gpu import Gpu
from nodeagent.model.spec import Shape
from nodeagent.model.units import natural_order
from nodeagent.scheduler import topology
from nodeagent.scheduler.hosts import NO_MODEL, Host, Resources, by_node, grant
from nodeagent.scheduler.request import Demand
from nodeagent.scheduler.view import View

Bundles = tuple[Bundle, ...]


@dataclass(frozen=True)
class Taste:
    """Decides among the places that fit."""

    avoid: Container[str] = ()
    warm: Container[str] = ()  # Nodes that have the venv.
    choose: Callable[[Sequence[Gpu], int], Sequence[Gpu]] = topology.choose


_ANY = Taste()


def fits(demand: Demand, view: View) -> bool:
    return _each_fits(demand, view) and (len(demand.shapes) == 1 or _gang(demand, view, _ANY, None) is not None)


def place(demand: Demand, view: View, taste: Taste = _ANY) -> Bundles | None:
    """In rank order: by group, then by node name, then by GPU index."""
    if not _each_fits(demand, view):
        return None
    trusted = {node for node in view.hosts if node not in taste.avoid} if taste.avoid else None
    return (_close_together(demand, view, taste, trusted) if trusted else None) or _close_together(demand, view, taste)


def number(bundles: Iterable[Bundle]) -> Bundles:
    numbered, rank = [], 0
    for index, bundle in enumerate(bundles):
        numbered.append(replace(bundle, index=index, first_rank=rank))
        rank += bundle.workers
    return tuple(numbered)


def _each_fits(demand: Demand, view: View) -> bool:
    return all(view.offers(bundle).hold(shape.bundles) for _, shape, bundle in demand.own)


def _close_together(demand: Demand, view: View, taste: Taste, among: set[str] | None = None) -> Bundles | None:
    """Inside one NVLink domain or else one rack, the fullest that holds it; failing that, anywhere."""
    anywhere = _gang(demand, view, taste, among)
    if anywhere is None or len(used := {bundle.node for bundle in anywhere}) == 1:
        return anywhere
    _, shape, bundle = demand.own[0]
    for level in range(2):
        if len(spanned := {view.hosts[node].neighbourhoods[level] for node in used}) == 1 and None not in spanned:
            break
        room: Counter[str] = Counter()
        for nodes in view.offers(bundle).nodes.values():
            for node, count in nodes.items():
                if name := view.hosts[node].neighbourhoods[level]:
                    room[name] += count
        for _, name in sorted((count, name) for name, count in room.items() if count >= shape.bundles):
            inside = {node for node in among or view.hosts if view.hosts[node].neighbourhoods[level] == name}
            if bundles := _gang(demand, view, taste, inside):
                return bundles
    return anywhere


def _gang(demand: Demand, view: View, taste: Taste, among: set[str] | None) -> Bundles | None:
    if len(demand.shapes) > 1:
        among = {node for node in (view.hosts if among is None else among) if view.hosts[node].runs_groups}
    order = list(demand.own)
    for _ in order:
        if len(groups := _in_turn(order, view, taste, among)) == len(order):
            break
        order.insert(0, order.pop(len(groups)))  # The group that found no room goes first the next time.
    else:
        return None
    for group, (shape, host) in enumerate(zip(demand.shapes, demand.hosts, strict=True)):
        if host is not None:
            groups[group] = _colocated(shape, groups[host])
            if len(groups[group]) < shape.bundles:
                return None
    return number(replace(bundle, group=group) for group in sorted(groups) for bundle in _in_order(groups[group]))


def _in_turn(
    own: Iterable[tuple[int, Shape, Shape]], view: View, taste: Taste, among: set[str] | None
) -> dict[int, list[Bundle]]:
    """Up to the first group that finds no room."""
    groups: dict[int, list[Bundle]] = {}
    for group, shape, bundle in own:
        if groups:
            view = _without(view, by_node(next(reversed(groups.values()))))
        if not (bundles := _group(shape, view.offers(bundle).nodes, view, taste, among)):
            break
        groups[group] = bundles
    return groups


def _without(view: View, taken: Mapping[str, Resources]) -> View:
    rest = view.fork(lambda host: (view.free(host.name) or Resources()).minus(taken[host.name]))
    rest.touch(taken)
    return rest


def _group(
    shape: Shape, offers: Mapping[str, Mapping[str, int]], view: View, taste: Taste, among: set[str] | None
) -> list[Bundle]:
    """On one model of GPU: whichever needs the fewest nodes, and then has the fullest."""
    # The fullest nodes first, which keeps the others whole. Who asks for whole nodes gets the largest.
    direction = -1 if shape.gpus is None else 1

    def rank(node: str) -> tuple[int, bool, str]:
        free = view.free(node)
        return direction * len(free.gpus if free else ()), node not in taste.warm, view.hosts[node].order

    choices = []
    for model, nodes in offers.items():
        counts = nodes if among is None else {node: nodes[node] for node in nodes.keys() & among}
        if sum(counts.values()) >= shape.bundles:
            chosen = _fewest_nodes(sorted(counts, key=rank), counts, shape.bundles)
            choices.append((len(chosen), max(map(rank, chosen)), model, chosen))
    if not choices:
        return []
    *_, model, chosen = min(choices)
    return [
        bundle
        for node, count in chosen.items()
        for bundle in _carve(shape, view.hosts[node], view.free(node) or Resources(), model, count, taste)
    ]


def _fewest_nodes(ranked: list[str], counts: Mapping[str, int], missing: int) -> dict[str, int]:
    """Takes the largest offers until a single one covers the rest; for that, the earliest that does."""
    chosen: dict[str, int] = {}
    for largest in sorted(ranked, key=counts.__getitem__, reverse=True):
        if counts[largest] >= missing:
            return chosen | {next(node for node in ranked if counts[node] >= missing and node not in chosen): missing}
        chosen[largest] = counts[largest]
        missing -= counts[largest]
    raise AssertionError("the offers were counted")


def _carve(shape: Shape, host: Host, free: Resources, model: str, count: int, taste: Taste) -> Iterator[Bundle]:
    """The best set of GPUs for all these bundles, and within it the best for each."""
    pool = [gpu for gpu in host.gpus if gpu.uuid in free.gpus and gpu.model == model and model != NO_MODEL]
    size = len(pool) if shape.gpus is None else shape.gpus
    pool = list(taste.choose(pool, size * count))
    for _ in range(count):
        gpus = taste.choose(pool, size) if size > 1 else pool[:size]
        pool = [gpu for gpu in pool if all(gpu is not taken for taken in gpus)]
        millicpus, memory = grant(shape, host, free, size)
        free = free.minus(Resources(frozenset(), millicpus, memory))
        indexes, uuids = tuple(gpu.index for gpu in gpus), tuple(gpu.uuid for gpu in gpus)
        yield Bundle(0, host.name, indexes, uuids, millicpus, memory, 0, shape.workers or max(size, 1))


def _colocated(shape: Shape, hosts: Sequence[Bundle]) -> list[Bundle]:
    """Cut from the host group's bundles, none across two. They hold nothing of their own."""
    cuts = [cut for bundle in _in_order(hosts) for cut in _cuts(shape, bundle, -(-shape.bundles // len(hosts)))]
    if shape.spread:
        cuts = list({cut.node: cut for cut in reversed(cuts)}.values())[::-1]
    return list(islice(cuts, shape.bundles))


def _cuts(shape: Shape, host: Bundle, without_gpus: int) -> Iterator[Bundle]:
    size = len(host.gpus) if shape.gpus is None else shape.gpus
    for first in range(0, len(host.gpus) - size + 1, size) if size else [0] * without_gpus:
        indexes, uuids = host.gpus[first : first + size], host.gpu_uuids[first : first + size]
        yield Bundle(0, host.node, indexes, uuids, 0, 0, 0, shape.workers or max(size, 1))


def _in_order(bundles: Iterable[Bundle]) -> list[Bundle]:
    return sorted(bundles, key=lambda bundle: (natural_order(bundle.node), bundle.gpus))
