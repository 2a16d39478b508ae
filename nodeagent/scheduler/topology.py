"""Which of a node's free GPUs go together.

A set is as good as the sum over its pairs: the most NVLinks, then the shortest way over PCIe, then the most pairs on
one NUMA node. Of equal sets, the one that leaves the best set behind wins, and then the one with the lowest indexes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from operator import add

from nodeagent.model.gpu import Gpu

_MAX_SETS = 1000  # Every set is tried up to this many, which covers any choice among 12 GPUs.
_MAX_SEEDS = 16
_FARTHEST = 50  # Of NVML's PCIe levels.
_TIER = 2**32  # More than any sum of the next criterion, so that one integer orders sets by all three.

_Place = tuple[int, tuple[int, ...], tuple[int, ...], int | None]  # Index, NVLinks, PCIe distances and NUMA node.
_Positions = tuple[int, ...]  # Among the free GPUs, ascending.
_Bonds = Sequence[Sequence[int]]  # How well each two of them are joined.


def choose(free: Sequence[Gpu], count: int) -> tuple[Gpu, ...]:
    """The best `count` of them. Both `free` and the result are by ascending index."""
    if not 0 < count < len(free):
        return tuple(free[:count])
    places = tuple([(gpu.index, gpu.nvlinks, gpu.pcie_distances, gpu.numa_node) for gpu in free])
    return tuple([free[position] for position in _best(places, count)])


@lru_cache(maxsize=8192)  # No UUID is in the key, so nodes of one make share their answers.
def _best(places: tuple[_Place, ...], count: int) -> _Positions:
    bonds = [[0 if one is other else _bond(one, other) + _bond(other, one) for other in places] for one in places]
    totals = [sum(row) for row in bonds]

    def merit(chosen: _Positions) -> tuple[int, int]:
        # Between sets that are equal within, the one with the weakest bonds in all takes least from those left.
        return sum([bonds[a][b] for a, b in combinations(chosen, 2)]), -sum([totals[a] for a in chosen])

    candidates: Iterable[_Positions] = combinations(range(len(places)), count)
    if math.comb(len(places), count) > _MAX_SETS:
        candidates = sorted(set(_promising(bonds, totals, count)))
    return max(candidates, key=merit)  # The first of equals.


def _bond(one: _Place, other: _Place) -> int:
    _, nvlinks, distances, numa_node = one
    index, _, _, other_numa_node = other
    links = nvlinks[index] if index < len(nvlinks) else 0
    distance = distances[index] if index < len(distances) else _FARTHEST
    return (links * _TIER - distance) * _TIER + (numa_node is not None and numa_node == other_numa_node)


def _promising(bonds: _Bonds, totals: Sequence[int], count: int) -> Iterator[_Positions]:
    # A tie may be best settled toward a large group, which has room for the rest, or toward a small one.
    for sign in (-1, 1):
        order = sorted(range(len(bonds)), key=lambda position: sign * totals[position])
        for seed in order[:_MAX_SEEDS]:
            yield _grown(seed, order, bonds, count)


def _grown(seed: int, order: Sequence[int], bonds: _Bonds, count: int) -> _Positions:
    """Adds whichever GPU is best joined to those chosen so far, and the first in `order` of equals."""
    chosen, rest, pull = [seed], [position for position in order if position != seed], bonds[seed]
    while len(chosen) < count:
        closest = max(rest, key=pull.__getitem__)
        rest.remove(closest)
        chosen.append(closest)
        pull = list(map(add, pull, bonds[closest]))
    return tuple(sorted(chosen))
