"""How GPUs are joined, as the sampler's child reads it through the real pynvml."""

import pytest

from tests.support.nvml import (
    DGX_1_LINKS,
    FUNCTION_NOT_FOUND,
    GPU_IS_LOST,
    NOT_SUPPORTED,
    TO_GPU,
    TO_SWITCH,
    TO_UNKNOWN,
    UNKNOWN,
    bus_id,
    dgx_1_distance,
    wiring,
)

REMOTE_TYPE, REMOTE_PCI = "nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"
CALLS = [
    *("nvmlDeviceGetNvLinkState", REMOTE_TYPE, REMOTE_PCI),
    *("nvmlDeviceGetTopologyCommonAncestor", "nvmlDeviceGetCpuAffinity", "nvmlDeviceGetGpuFabricInfoV"),
]
IN_PROGRESS, COMPLETE = 2, 3
DGX_1 = {
    slot: wiring(
        links=[(TO_GPU, bus_id(other)) for other, count in enumerate(row) for _ in range(count)],
        distances=[dgx_1_distance(slot, other) for other in range(8)],
        cpus=[*range(20), *range(40, 60)] if slot < 4 else [*range(20, 40), *range(60, 80), 700],
    )
    for slot, row in enumerate(DGX_1_LINKS)
}


def tables(sample):
    return [(gpu.nvlinks, gpu.pcie_distances) for gpu in sample.gpus]


def dgx_1_tables(slots):
    return [(tuple(DGX_1_LINKS[a][b] for b in slots), tuple(dgx_1_distance(a, b) for b in slots)) for a in slots]


@pytest.mark.parametrize("errors", [{}, {REMOTE_TYPE: FUNCTION_NOT_FOUND}], ids=["new driver", "old driver"])
def test_dgx_1_gives_its_published_tables_and_is_asked_only_once(host, sample, errors):
    host.set(8, values=DGX_1, errors=errors)
    taken = sample()
    assert tables(taken) == dgx_1_tables(range(8))
    assert [gpu.cpus for gpu in taken.gpus[3:5]] == ["0-19,40-59", "20-39,60-79,700"]
    host.set(8)
    assert sample() == taken


@pytest.mark.parametrize(
    ("link", "errors"),
    [
        ((TO_SWITCH, "00000000:C4:00.0"), {}),
        ((TO_UNKNOWN, "FFFFFFFF:FF:FF.0"), {}),
        ((TO_UNKNOWN, ""), dict.fromkeys([REMOTE_TYPE, REMOTE_PCI], NOT_SUPPORTED)),
    ],
    ids=["seen", "hidden", "not told"],
)
def test_gpus_on_switches_are_joined_by_as_many_links_as_are_up_on_both(host, sample, link, errors):
    card = wiring([link] * 18)
    host.set(3, values={0: card, 1: card, 2: card | {"link_down.4": 1}}, errors=errors)
    assert [gpu.nvlinks for gpu in sample().gpus] == [(0, 18, 17), (18, 0, 17), (17, 17, 0)]


@pytest.mark.parametrize("code", [NOT_SUPPORTED, GPU_IS_LOST])
def test_driver_that_tells_no_topology_costs_no_gpu(host, sample, code):
    host.set(values=DGX_1, errors=dict.fromkeys(CALLS, code))
    found = [(gpu.unusable, gpu.nvlinks, gpu.pcie_distances, gpu.cpus, gpu.nvlink_domain) for gpu in sample().gpus]
    assert found == [(None, (), (), "", None)] * 2


def test_lost_gpu_leaves_the_tables_of_the_others_by_their_new_indexes_until_it_returns(host, sample):
    for lost in ([1], [], [6], []):
        host.set(8, values=DGX_1, lost=lost)
        assert tables(sample()) == dgx_1_tables([slot for slot in range(8) if slot not in lost])


def test_gpu_that_tells_no_topology_is_far_from_the_others_which_keep_theirs(host, sample):
    host.set(3, values=DGX_1 | {2: dict.fromkeys(CALLS, UNKNOWN)})
    assert tables(sample()) == [((0, 1, 1), (0, 10, 50)), ((1, 0, 2), (10, 0, 50)), ((), ())]


def test_domain_takes_a_complete_fabric_with_a_real_cluster_uuid_and_names_the_clique(host, sample):
    joined = {"fabric_state": COMPLETE, "cluster": 0xFF, "clique": 7}
    others = [{"clique": 8}, {"cluster": 0}, {"fabric_status": UNKNOWN}, {"fabric_state": 0}]
    host.set(5, values=dict(enumerate(joined | other for other in [{}, *others])))
    cluster = "0000000000000000ff00000000000000"
    assert [gpu.nvlink_domain for gpu in sample().gpus] == [f"{cluster}.7", f"{cluster}.8", None, None, None]


def test_fabric_that_is_still_starting_is_asked_again(host, sample):
    host.set(values={0: {"fabric_state": IN_PROGRESS, "cluster": 1}, 1: {"fabric_state": IN_PROGRESS}})
    assert sample().gpus[0].nvlink_domain is None
    ready = wiring([(TO_SWITCH, "")] * 18) | {"fabric_state": COMPLETE, "cluster": 1}
    host.set(values={0: ready, 1: ready})
    gpu = sample().gpus[0]
    assert (gpu.nvlinks, gpu.nvlink_domain) == ((0, 18), "00000000000000000100000000000000.0")
