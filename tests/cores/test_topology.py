from dataclasses import replace
from itertools import combinations

import pytest

from nodeagent.gpus.simulated import SimulatedReader, Simulation
from nodeagent.model.gpu import Gpu
from nodeagent.scheduler.topology import choose
from tests.support.nvml import DGX_1_LINKS, dgx_1_distance


def node(profile, gpus=8, seed="sim-0"):
    return SimulatedReader(Simulation(1, gpus, profile), seed).read().gpus


def chosen(gpus, count, free=None):
    return [gpu.index for gpu in choose([gpu for gpu in gpus if free is None or gpu.index in free], count)]


def dgx_1_score(indexes):
    pairs = list(combinations(indexes, 2))
    return (
        sum(DGX_1_LINKS[a][b] for a, b in pairs),
        -sum(dgx_1_distance(a, b) for a, b in pairs),
        sum(a // 4 == b // 4 for a, b in pairs),
    )


def test_choice_on_a_dgx_1_is_the_brute_force_best_for_every_free_set_and_count():
    gpus = node("dgx1")
    subsets = [subset for size in range(9) for subset in combinations(range(8), size)]
    score = {frozenset(subset): dgx_1_score(subset) for subset in subsets}
    for free in subsets:
        for count in range(len(free) + 1):
            ranked = [
                (score[frozenset(each)], score[frozenset(free) - set(each)], [-index for index in each])
                for each in combinations(free, count)
            ]
            assert chosen(gpus, count, free) == [-index for index in max(ranked)[2]], (free, count)


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("profile", ["h100", "a100", "l40s", "rtx4090", "gb200"])
def test_idle_symmetric_node_gives_its_first_gpus(profile, size):
    gpus = node(profile, size)
    assert [chosen(gpus, count) for count in range(size + 1)] == [list(range(count)) for count in range(size + 1)]


def test_pair_shares_a_pcie_switch_and_a_single_gpu_comes_from_a_broken_pair():
    assert chosen(node("a100"), 2, free=[1, 2, 4, 5]) == [4, 5]
    assert chosen(node("a100"), 1, free=[0, 1, 2, 3, 5, 6, 7]) == [5]


def test_host_that_calls_every_pair_far_is_still_split_by_numa_node():
    gpus = [replace(gpu, pcie_distances=(50,) * 8) for gpu in node("l40s")]
    assert chosen(gpus, 3, free=[2, 3, 4, 5, 6]) == [4, 5, 6]


def test_gpus_of_an_older_agent_or_with_short_tables_go_by_index():
    gpus = [Gpu(f"GPU-{index}", index, "any", 1, nvlinks=(0,) * index) for index in range(4)]
    assert chosen(gpus, 2, free=[1, 2, 3]) == [1, 2]


def test_nodes_of_one_make_each_get_their_own_gpus():
    for gpus in (node("dgx1", seed="sim-0"), node("dgx1", seed="sim-1")):
        assert choose(gpus, 2) == gpus[2:4]


def test_node_with_too_many_sets_to_try_still_gives_whole_islands():
    def links(index):
        return tuple(4 * (other != index and other % 8 == index % 8) for other in range(64))

    gpus = [Gpu(f"GPU-{index}", index, "any", 1, nvlinks=links(index)) for index in range(64)]
    assert chosen(gpus, 16, free=range(2, 64)) == [index for index in range(64) if index % 8 in (2, 3)]
    assert chosen(gpus, 7, free=range(2, 64)) == list(range(8, 64, 8))
