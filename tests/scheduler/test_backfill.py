import pytest

from tests.scheduler.harness import HOUR, Cluster, busy, group, host


@pytest.fixture
def reserved():
    """Eight GPUs: four are busy for an hour at most, and a job waits for all."""
    cluster = Cluster(host("a"))
    cluster.submit("first", gpus=4, time_limit=HOUR)
    assert not cluster.submit("big", gpus=8, time_limit=60)
    return cluster


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"time_limit": HOUR}, True),
        ({"time_limit": HOUR + 1}, False),
        ({"time_limit": HOUR - 10, "grace": 30}, False),
        ({}, False),
        ({"preemptible": True, "grace": 30}, True),
        ({"preemptible": True, "grace": 2 * HOUR}, False),
    ],
)
def test_small_job_starts_only_if_it_cannot_delay_the_large_one(reserved, options, starts):
    assert reserved.submit("small", **options) == starts


def test_stream_of_small_jobs_fills_the_gap_and_the_large_one_starts_on_time(reserved):
    promised = reserved.why("big").latest_start
    assert promised == reserved.now + HOUR
    for minute in range(60):
        reserved.submit(f"small{minute}", time_limit=420)
        reserved.advance(60)
    assert reserved.running["big"].start == promised
    assert len(reserved.started) > 30


def test_short_job_is_found_behind_longer_ones_of_its_shape(reserved):
    reserved.submit("old", time_limit=2 * HOUR)
    reserved.submit("filler", gpus=4, time_limit=600)
    reserved.submit("short", time_limit=1200, user="bob")
    reserved.end("filler")
    assert reserved.queued == {"big", "old"}


def test_large_job_starts_early_when_the_gpus_come_back_early(reserved):
    reserved.end("first")
    assert "big" in reserved.running


def test_cancel_gives_the_reserved_gpus_to_the_next(reserved):
    reserved.submit("small")
    reserved.cancel("big")
    assert "small" in reserved.running


def test_without_limits_the_reserved_node_drains_while_the_others_work():
    cluster = busy(a=2, b=6)
    cluster.submit("big", gpus=8)
    for number in range(4):
        cluster.submit(f"small{number}", time_limit=60 if number == 3 else None)
    assert {job: cluster.nodes(job) for job in cluster.started[2:]} == {"small0": {"b"}, "small1": {"b"}}
    cluster.end("small0")
    assert len(cluster.queued) == 2
    cluster.end("on-a")
    assert cluster.nodes("big") == {"a"}


def test_large_job_takes_another_node_that_comes_free_first():
    cluster = busy(a=2, b=6)
    cluster.submit("big", gpus=8)
    cluster.end("on-b")
    assert cluster.nodes("big") == {"b"}
    assert cluster.submit("small", gpus=6)


def test_gpus_that_the_reservation_does_not_need_stay_at_work():
    cluster = busy(a=5)
    cluster.submit("big", gpus=6)
    assert [cluster.submit(f"small{number}") for number in range(3)] == [True, True, False]
    cluster.end("on-a")
    assert "big" in cluster.running


def test_cpus_are_reserved_too():
    cluster = Cluster(host("a"))
    cluster.submit("first", gpus=0, cpus=32)
    cluster.submit("big", gpus=0, cpus=60)
    assert [cluster.submit(f"small{number}", gpus=0, cpus=4) for number in range(2)] == [True, False]


def test_borrower_is_preempted_only_once_that_lets_the_large_job_start():
    cluster = busy(a=4)
    cluster.submit("big", gpus=8)
    assert cluster.submit("borrower", gpus=2, preemptible=True, grace=30)
    cluster.advance(HOUR)
    assert cluster.preempted == []
    cluster.end("on-a")
    assert not cluster.submit("another", preemptible=True)
    cluster.advance(30)
    assert (cluster.preempted, list(cluster.running)) == (["borrower"], ["big"])


def test_borrower_does_not_delay_the_start_that_was_promised(reserved):
    promised = reserved.why("big").latest_start
    assert reserved.submit("borrower", preemptible=True, grace=300)
    reserved.advance(promised - reserved.now)
    assert "big" in reserved.running


def test_job_that_needs_an_unreachable_node_holds_up_nobody():
    cluster = Cluster(host("a"), host("b"))
    cluster.disconnect("b")
    assert (cluster.submit("big", nodes=2), cluster.submit("small")) == (False, True)


def test_reservation_moves_off_a_node_that_goes_away():
    cluster = busy(a=2, b=6)
    cluster.submit("big", gpus=8)
    cluster.disconnect("a")
    assert not cluster.submit("small")
    cluster.end("on-b")
    assert cluster.nodes("big") == {"b"}


def test_whole_node_group_is_reserved_a_node_that_is_too_small_for_the_other_group():
    cluster = Cluster(host("a", 2), host("b", 4))
    for node in "ab":
        cluster.submit(f"on-{node}", gpus=2, on_node=node)
    cluster.submit("big", group("train", gpus=3), group("serve", nodes=1))
    assert not cluster.submit("small", gpus=2)
