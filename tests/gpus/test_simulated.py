import re

import pytest

from nodeagent.errors import RefusedError
from nodeagent.gpus.faults import inject
from nodeagent.gpus.profiles import PROFILES
from nodeagent.gpus.simulated import MAX_GPUS, SimulatedReader, Simulation


def gpus(text, seed="sim-0"):
    return SimulatedReader(Simulation.parse(text), seed).read().gpus


@pytest.mark.parametrize(
    ("text", "simulation"),
    [
        ("2x4", Simulation(2, 4, "h100")),
        ("1x0", Simulation(1, 0, "h100")),
        (" 64X16:A100-40GB ", Simulation(64, 16, "a100-40gb")),
    ],
)
def test_simulation_written_well_is_parsed_and_round_trips(text, simulation):
    assert Simulation.parse(text) == simulation == Simulation.parse(str(simulation))


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        *[(text, "2x4 for 2 nodes") for text in ["", "4", "2x", "x4", "2x4:", "2x-1", "2x4x8", "2.5x4", "²x4"]],
        ("0x4", "1 to 64"),
        ("65x4", "1 to 64"),
        ("2x17", "0 to 16"),
        ("2x4:h1000", "h100, a100"),
    ],
)
def test_simulation_written_badly_is_refused_with_a_hint(text, hint):
    with pytest.raises(RefusedError) as refusal:
        Simulation.parse(text)
    assert hint in refusal.value.hint


def test_node_size_follows_its_gpus_and_is_not_zero_without_any():
    assert (Simulation(2, 8).cpus, Simulation(2, 8).memory_bytes) == (224, 2 * 2**40)
    assert (Simulation(2, 0).cpus, Simulation(2, 0).memory_bytes) == (28, 256 * 2**30)


@pytest.mark.parametrize("profile", PROFILES)
def test_largest_node_of_each_profile_has_distinct_gpus_in_bus_order(profile):
    sample = SimulatedReader(Simulation(1, MAX_GPUS, profile), "sim-0").read()
    bus_ids = [gpu.pci_bus_id for gpu in sample.gpus]
    assert [gpu.index for gpu in sample.gpus] == list(range(MAX_GPUS))
    assert bus_ids == sorted(set(bus_ids))
    assert all(re.fullmatch(r"[0-9A-F]{8}:[0-9A-F]{2}:00\.0", bus_id) for bus_id in bus_ids)
    assert [reading.uuid for reading in sample.readings] == [gpu.uuid for gpu in sample.gpus]


def test_gb200_tray_has_the_bus_ids_and_numa_nodes_of_a_real_one():
    assert [(gpu.pci_bus_id, gpu.numa_node) for gpu in gpus("1x4:gb200")] == [
        ("00000008:01:00.0", 0),
        ("00000009:01:00.0", 0),
        ("00000018:01:00.0", 1),
        ("00000019:01:00.0", 1),
    ]


@pytest.mark.parametrize(
    ("profile", "nvlinks", "distances", "cpus"),
    [
        ("8:h100", (18, 18, 18, 0, 18, 18, 18, 18), (40, 40, 40, 0, 50, 50, 50, 50), "0-55,112-167"),
        ("8:a100", (12, 12, 12, 0, 12, 12, 12, 12), (50, 50, 20, 0, 50, 50, 50, 50), "16-31,144-159"),
        *[
            (f"8:{name}", (2, 1, 2, 0, 0, 0, 0, 1), (30, 30, 10, 0, 50, 50, 50, 50), "0-19,40-59")
            for name in ("v100", "dgx1", "DGX-1")
        ],
        ("4:l40s", (), (40, 40, 40, 0), "0-31,64-95"),
        ("4:rtx4090", (), (50, 50, 30, 0), "32-63"),
        ("4:gb200", (18, 18, 18, 0), (50, 50, 40, 0), "72-143"),
    ],
)
def test_fourth_gpu_of_a_profile_is_joined_as_in_the_real_system(profile, nvlinks, distances, cpus):
    gpu = gpus(f"1x{profile}")[3]
    assert (gpu.nvlinks, gpu.pcie_distances, gpu.cpus) == (nvlinks, distances, cpus)


def test_only_gb200_nodes_share_an_nvlink_domain_and_eighteen_at_a_time(run, new_sampler):
    def domain(profile, node):
        return run(new_sampler(Simulation(36, 4, profile), node=node).sample()).gpus[0].nvlink_domain

    assert domain("gb200", "sim-0") == domain("gb200", "sim-17") != domain("gb200", "sim-18")
    assert domain("h100", "sim-0") is None


def test_lost_simulated_gpu_drops_out_of_the_links_of_the_others(run, new_sampler, tmp_path):
    simulation = Simulation(1, 4, "dgx1")
    inject(tmp_path, 1, "lost", simulation)
    left = run(new_sampler(simulation, faults=tmp_path).sample()).gpus
    assert [gpu.nvlinks for gpu in left] == [(0, 1, 2), (1, 0, 2), (2, 2, 0)]
    assert left[2].pcie_distances == (30, 10, 0)


def test_uuids_look_real_repeat_for_a_seed_and_differ_between_seeds():
    uuids = {gpu.uuid for seed in ("sim-0", "sim-0", "sim-1") for gpu in gpus("2x8", seed)}
    assert len(uuids) == 16
    assert all(re.fullmatch(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", uuid) for uuid in uuids)
