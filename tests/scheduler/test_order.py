import itertools

import pytest

from tests.scheduler.harness import DAY, HOUR, Cluster, host


@pytest.fixture
def full():
    """One node, which a third party holds."""
    cluster = Cluster(host("a"))
    cluster.submit("blocker", gpus=8, user="other")
    return cluster


def order(cluster):
    """In which the waiting jobs start, which must be the order of the places that they are told."""
    told, before = sorted(cluster.queued, key=lambda job: cluster.why(job).position), len(cluster.started)
    cluster.drain()
    assert cluster.started[before:] == told
    return told


def use(cluster, user, seconds):
    assert cluster.submit(f"{user}-{cluster.now}", gpus=8, user=user, time_limit=seconds)
    cluster.advance(seconds)


def test_priority_comes_before_arrival_and_time_limit(full):
    for job, priority, limit in [("low", -1, 60), ("usual", 0, 60), ("high", 3, None)]:
        full.submit(job, gpus=8, priority=priority, time_limit=limit)
    assert order(full) == ["high", "usual", "low"]


@pytest.mark.parametrize(("job", "priority"), [("first", -1), ("second", 1)])
def test_changed_priority_changes_the_order(full, job, priority):
    full.submit("first", gpus=8)
    full.submit("second", gpus=4)
    full.set_priority(job, priority)
    assert order(full) == ["second", "first"]


def test_fair_share_comes_after_priority_and_before_time_limit():
    cluster = Cluster(host("a"))
    use(cluster, "ann", HOUR)
    cluster.submit("blocker", gpus=8, user="other")
    cluster.submit("ann-short", gpus=8, user="ann", time_limit=60)
    cluster.submit("bob-long", gpus=8, user="bob")
    cluster.submit("ann-urgent", gpus=8, user="ann", priority=1)
    assert order(cluster) == ["ann-urgent", "bob-long", "ann-short"]


@pytest.mark.parametrize(("pause", "expected"), [(HOUR, ["bob", "ann"]), (7 * DAY, ["ann", "bob"])])
def test_old_gpu_time_counts_for_less(pause, expected):
    cluster = Cluster(host("a"))
    use(cluster, "ann", 10 * HOUR)
    cluster.advance(pause)
    use(cluster, "bob", HOUR)
    cluster.submit("blocker", gpus=8, user="other")
    for user in reversed(expected):
        cluster.submit(user, gpus=8, user=user)
    assert order(cluster) == expected


def test_gpus_that_come_free_together_are_shared_out(full):
    for user, number in itertools.product(["ann", "bob"], range(8)):
        full.submit(f"{user}{number}", user=user)
    full.end("blocker")
    assert sorted(full.running) == [f"{user}{number}" for user in ("ann", "bob") for number in range(4)]


def test_short_job_passes_a_long_one(full):
    for job, limit in [("endless", None), ("long", 10 * HOUR), ("short", 600)]:
        full.submit(job, gpus=8, time_limit=limit)
        full.advance(60)
    assert order(full) == ["short", "long", "endless"]


def test_long_job_that_has_waited_is_no_longer_passed(full):
    full.submit("long", gpus=8, time_limit=10 * HOUR)
    full.advance(10 * HOUR)
    full.submit("short", gpus=8, time_limit=600)
    assert order(full) == ["long", "short"]


@pytest.mark.parametrize("limit", [None, 600])
def test_jobs_of_one_shape_and_limit_start_as_submitted(full, limit):
    jobs = [f"job{number}" for number in range(100, 0, -1)]
    for job in jobs:
        full.submit(job, gpus=2, time_limit=limit)
    assert order(full) == jobs


@pytest.mark.parametrize("users", [["ann"], ["bob"], ["bob", "cy", "di", "ed", "flo"]], ids=["own", "one", "many"])
@pytest.mark.parametrize(
    ("starved", "stream"),
    [
        ({"nodes": 2}, {"gpus": 2}),
        ({"nodes": 2}, {"gpus": 2, "time_limit": 4 * HOUR}),
        ({"nodes": 2}, {"gpus": 2, "preemptible": True}),
        ({"gpus": 8}, {"gpus": 8, "time_limit": 4 * HOUR}),
        ({"gpus": 1}, {"nodes": 2, "time_limit": 4 * HOUR}),
    ],
    ids=["small", "small and short", "preemptible", "short", "large and short"],
)
def test_nothing_starves_under_an_endless_stream(starved, stream, users):
    cluster = Cluster(host("a"), host("b"))
    use(cluster, "ann", DAY)
    for hour, user in zip(range(10 * 24), itertools.cycle(users), strict=False):
        while len(cluster.queued - {"starved"}) < 3:
            cluster.submit(f"job{len(cluster.requests)}", user=user, runs=(2 + hour % 3) * HOUR, **stream)
        if hour == 5:
            assert not cluster.submit("starved", user="ann", **starved)
        cluster.advance(HOUR)
        if "starved" in cluster.started:
            break
    assert "starved" in cluster.started


def test_backlog_for_one_model_does_not_starve_a_large_job_on_another():
    cluster = Cluster(host("a"), host("b"), host("old", model="A100"))
    for hour in range(10 * 24):
        while sum(job.startswith("bob") for job in cluster.queued) < 2:
            cluster.submit(f"bob{len(cluster.requests)}", user="bob", gpus=8, gpu_model="a100", runs=3 * HOUR)
        while sum(job.startswith("ann") for job in cluster.queued) < 2:
            cluster.submit(f"ann{len(cluster.requests)}", user="ann", gpu_model="h100", runs=(3 + hour % 5) * HOUR + 60)
            cluster.advance(100)
        if hour == 24:
            cluster.submit("starved", user="ann", gpus=8, gpu_model="h100")
        cluster.advance(HOUR)
        if "starved" in cluster.started:
            break
    assert "starved" in cluster.started
