from collections import Counter
from dataclasses import replace

import pytest

from tests.scheduler.harness import GIB, Cluster, busy, group, host


def test_workers_go_to_the_fullest_node_that_holds_them_all():
    cluster = busy(a=0, b=5, c=7)
    cluster.submit("job", workers=2)
    assert cluster.where("job") == [("b", (5,)), ("b", (6,))]


def test_workers_that_fit_no_single_node_use_the_fewest():
    cluster = busy(a=6, b=0, c=4, d=7)
    cluster.submit("job", workers=10)
    assert Counter(node for node, _ in cluster.where("job")) == {"b": 8, "a": 2}


def test_small_jobs_leave_whole_nodes_free():
    cluster = busy(a=0, b=0, c=0)
    for number in range(8):
        cluster.submit(f"small{number}")
    assert cluster.submit("large", nodes=2)


def test_ranks_follow_node_names_and_gpu_indexes_numerically():
    cluster = Cluster(host("n10", 12), host("n2", 12))
    cluster.submit("job", workers=24)
    assert cluster.where("job") == [(node, (index,)) for node in ("n2", "n10") for index in range(12)]
    assert [bundle.first_rank for bundle in cluster.running["job"].bundles] == list(range(24))


def test_whole_nodes_are_the_largest_idle_ones():
    cluster = Cluster(host("cpu", 0), host("small", 2), host("busy"), host("large"))
    cluster.submit("first", on_node="busy")
    cluster.submit("job", nodes=1)
    assert [(bundle.node, bundle.workers) for bundle in cluster.running["job"].bundles] == [("large", 8)]


def test_bundle_gets_the_nodes_share_for_its_gpus():
    [bundle] = busy(a=2).running["on-a"].bundles
    assert (bundle.millicpus, bundle.memory_bytes) == (16_000, 128 * GIB)


def test_small_cpu_job_strands_no_gpu():
    cluster = busy(a=0)
    assert cluster.submit("cpu", gpus=0)
    assert cluster.submit("gpu", workers=8)


def test_gpu_that_is_out_is_passed_over():
    cluster = Cluster(host("a", 3, out={"a/1": "quarantined"}))
    cluster.submit("job", gpus=2)
    assert cluster.where("job") == [("a", (0, 2))]


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        ({"gpu_model": "H100"}, {"new"}),
        ({"gpu_model": "a10"}, {"tiny"}),
        ({"gpu_model": "a100 40gb"}, {"old-1"}),
        ({"gpu_model": "a10,h100"}, {"tiny", "new"}),
        ({"gpu_memory": "40G"}, {"old-1", "old-2", "new"}),
        ({"gpu_memory": "80G"}, {"old-2", "new"}),
        ({"gpu_memory": "80G", "gpu_model": "a100"}, {"old-2"}),
        ({"node_label": ["Zone=East"]}, {"old-1", "new"}),
        ({"node_label": ["zone=east", "disk=nvme"]}, {"new"}),
        ({"on_node": "old-*,tiny"}, {"old-1", "old-2", "tiny"}),
        ({"on_node": "old-*", "exclude_node": "old-1"}, {"old-2"}),
    ],
    ids=lambda each: None if isinstance(each, set) else str(each),
)
def test_filters_leave_just_the_nodes_that_suit(flags, nodes):
    cluster = Cluster(
        host("tiny", 1, "NVIDIA A10", 23_028 << 20),
        host("old-1", 1, "NVIDIA A100-SXM4-40GB", 40_960 << 20, labels={"zone": "east"}),
        host("old-2", 1, "NVIDIA A100-SXM4-80GB", 81_920 << 20, labels={"zone": "west"}),
        host("new", 1, gpu_memory=81_559 << 20, labels={"zone": "east", "disk": "nvme"}),
    )
    for number in range(4):
        cluster.submit(f"job{number}", **flags)
    assert set().union(*map(cluster.nodes, cluster.running)) == nodes


def test_group_waits_rather_than_mix_models():
    cluster = Cluster(host("a", 2, "A100"), host("b", 2), host("c", 2))
    cluster.submit("first", on_node="c")
    assert not cluster.submit("job", workers=4)
    cluster.end("first")
    assert cluster.nodes("job") == {"b", "c"}


def test_group_keeps_to_one_model_within_a_node():
    node = host("a", 4)
    cluster = Cluster(replace(node, gpus=tuple(replace(gpu, model=f"Model {gpu.index % 2}") for gpu in node.gpus)))
    cluster.submit("job", gpus=2)
    assert cluster.where("job") in ([("a", (0, 2))], [("a", (1, 3))])


@pytest.mark.parametrize("within", [lambda name: {"labels": {"rack": name}}, lambda name: {"domain": name}])
def test_gang_stays_in_the_smallest_rack_or_domain_that_holds_it_and_else_spans_them(within):
    cluster = Cluster(*(host(f"n{number}", **within(name)) for number, name in enumerate("xyzyzz")))
    cluster.submit("pair", nodes=2)
    assert cluster.nodes("pair") == {"n1", "n3"}
    assert cluster.submit("rest", nodes=4)


def test_nvlink_domain_counts_for_more_than_the_rack():
    places = {"a": ("x", "1"), "b": ("y", "1"), "c": ("x", "2")}
    cluster = Cluster(*(host(name, domain=domain, labels={"rack": rack}) for name, (domain, rack) in places.items()))
    cluster.submit("job", nodes=2)
    assert cluster.nodes("job") == {"a", "c"}


@pytest.mark.parametrize(("user", "venv", "node"), [("ann", "v1", "b"), ("ann", "v2", "a"), ("bob", "v1", "a")])
def test_node_that_has_the_users_venv_is_preferred(user, venv, node):
    cluster = busy(a=0, b=0)
    cluster.scheduler.warmed("ann", "v1", ["b"])
    cluster.submit("job", user=user, venv=venv)
    assert cluster.nodes("job") == {node}


def test_suspect_node_is_taken_last():
    cluster = busy(a=4, b=0)
    for job in ("one", "two", "three"):
        cluster.submit(job, gpus=4, avoid=frozenset("a"))
    assert [cluster.nodes(job) for job in ("one", "two", "three")] == [{"b"}, {"b"}, {"a"}]


def test_groups_start_together_each_on_what_suits_it():
    cluster = Cluster(host("a", 4, "A100"), host("b", 4))
    cluster.submit("first", on_node="b")
    groups = group("serve", workers=4), group("train", gpus=4, gpu_model="h100"), group("reward", gpus=0)
    assert not cluster.submit("job", *groups)
    cluster.end("first")
    bundles = cluster.running["job"].bundles
    assert [(bundle.group, bundle.node) for bundle in bundles[:5]] == [(0, "a")] * 4 + [(1, "b")]
    assert (bundles[5].group, bundles[5].gpus) == (2, ())


@pytest.mark.parametrize(
    ("sizes", "groups"),
    [
        ({"a": 8, "b": 4}, [{"gpus": 4}, {"gpus": 8}]),
        ({"a": 8, "b": 4}, [{"gpus": 4}, {"nodes": 2, "gpus_per_node": 3}]),
        ({"a": 8, "b": 4}, [{"nodes": 1}, {"gpus": 8}]),
    ],
)
def test_one_group_does_not_take_the_only_place_of_another(sizes, groups):
    cluster = Cluster(*(host(name, gpus) for name, gpus in sizes.items()))
    assert cluster.submit("job", *(group(f"group{number}", **flags) for number, flags in enumerate(groups)))


def test_colocated_group_shares_the_gpus_and_holds_nothing_more():
    cluster = busy(a=0)
    cluster.submit("job", group("train", gpus=4), group("serve", "train", workers=2, gpus_per_worker=2))
    assert [gpus for _, gpus in cluster.where("job")] == [(0, 1, 2, 3), (0, 1), (2, 3)]
    assert cluster.submit("rest", gpus=4, cpus=32)
