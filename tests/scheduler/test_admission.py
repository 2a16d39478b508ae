import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent import RefusedError
from nodeagent.model.spec import GroupSpec, Shape
from nodeagent.scheduler.admission import admit
from tests.scheduler.harness import Cluster, group, host, spec


@pytest.fixture
def floor():
    cluster = Cluster(host("a", 4, labels={"zone": "east"}), host("b", 4))
    cluster.submit("first", gpus=4)
    return cluster.floor


@pytest.mark.parametrize(
    ("flags", "message", "hint"),
    [
        ({"gpus": 8}, "no node can hold a bundle of 8 GPUs; the largest, a, has 4", "--nodes 2 --gpus-per-node 4"),
        ({"nodes": 3}, "cannot hold 3 whole nodes; it has 2 nodes and 8 GPUs", "--nodes 2"),
        ({"nodes": 4, "gpus_per_node": 2}, "cannot hold 4 nodes with 2 GPUs each", "--nodes 2 --gpus-per-node 4"),
        ({"workers": 3, "gpus_per_worker": 3}, "cannot hold 3 bundles", "--workers 2 --gpus-per-worker 3"),
        ({"cpus": 100}, "each bundle can have 64 CPUs", "--cpus 64"),
        ({"workers": 8, "memory": "200G"}, "128 GiB of memory", "--memory 128G"),
        (
            {"nodes": 2, "on_node": "b"},
            r"2 whole nodes \(on b\); it has 1 node and 4 GPUs that the job accepts",
            "--nodes 1",
        ),
    ],
)
def test_request_that_could_never_fit_is_refused_with_one_that_would(floor, flags, message, hint):
    with pytest.raises(RefusedError, match=message) as refusal:
        admit(spec(group("main", **flags)), floor)
    assert refusal.value.hint == hint


@pytest.mark.parametrize(
    ("groups", "message", "hint"),
    [
        ([group("main", gpu_model="a100")], "no GPU suits .*model a100", "H100 80GB HBM3 with 80 GiB"),
        ([group("main", gpu_memory="81G")], "no GPU suits .*at least 81 GiB", "with 80 GiB"),
        ([group("main", node_label=["zone=eest"])], "no node suits .*zone=eest", "zone=east"),
        ([group("main", on_node="aa")], "no node suits .*on aa", "a"),
        ([group("main", exclude_node="*")], "no node suits", "nodeagent nodes"),
        ([group("train"), group("serve", gpus=8)], "for the group serve, no node can hold", "--nodes 2"),
        ([group("train", nodes=2), group("serve")], "at once; it has 2 nodes and 8 GPUs", "colocate"),
        (
            [group("train", workers=2), group("serve", "train", gpus=2)],
            "cannot be cut from train's",
            "than its 2 bundles",
        ),
    ],
)
def test_refusal_names_the_filter_or_the_group(floor, groups, message, hint):
    with pytest.raises(RefusedError, match=message) as refusal:
        admit(spec(*groups), floor)
    assert hint in refusal.value.hint


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ([], "no node has joined"),
        ([host("a", 0)], "no node has a GPU"),
        ([host("a", 1), host("b", 1, "A100")], "of one model"),
    ],
)
def test_refusal_says_what_the_fleet_lacks(hosts, message):
    with pytest.raises(RefusedError, match=message):
        admit(spec(group("main", workers=2)), Cluster(*hosts).floor)


def test_job_that_only_lacks_a_node_for_now_is_admitted_and_starts_later():
    cluster = Cluster(host("a"), host("b"))
    cluster.disconnect("b")
    admit(spec(group("main", nodes=2)), cluster.floor)
    assert not cluster.submit("job", nodes=2)
    cluster.connect("b")
    assert "job" in cluster.running


@given(
    st.builds(Shape, bundles=st.integers(1, 9), spread=st.booleans(), gpus=st.integers(0, 9), workers=st.just(1)),
    st.lists(st.tuples(st.integers(0, 8), st.sampled_from(["H100", "A100"])), max_size=5),
)
def test_suggested_shape_is_always_admitted(wanted, others):
    floor = Cluster(host("a", 1), *(host(f"n{number}", *each) for number, each in enumerate(others))).floor
    try:
        admit(spec(GroupSpec(("python",), wanted)), floor)
    except RefusedError as refusal:
        words = refusal.hint.split()
        flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
        admit(spec(group("main", **flags)), floor)
