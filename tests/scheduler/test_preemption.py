import random
from itertools import combinations

import pytest

from tests.scheduler.harness import Cluster, busy, host


def filled(**sizes):
    """Nodes of eight GPUs, with preemptible jobs of these sizes, named a0, a1 and so on."""
    cluster = Cluster(*map(host, sizes))
    for node, jobs in sizes.items():
        for number, gpus in enumerate(jobs):
            assert cluster.submit(f"{node}{number}", gpus=gpus, on_node=node, preemptible=True, grace=30)
    return cluster


def test_victim_has_its_grace_and_runs_again_afterwards():
    cluster = filled(a=[8])
    cluster.submit("urgent", priority=1)
    cluster.advance(29)
    assert list(cluster.running) == ["a0"]
    cluster.advance(1)
    assert (list(cluster.running), cluster.queued) == (["urgent"], {"a0"})
    cluster.end("urgent")
    assert (cluster.started, cluster.preempted) == (["a0", "urgent", "a0"], ["a0"])


@pytest.mark.parametrize(("priority", "preemptible"), [(1, True), (2, True), (0, False)])
def test_only_a_preemptible_job_of_lower_priority_makes_way(priority, preemptible):
    cluster = Cluster(host("a"))
    cluster.submit("first", gpus=8, priority=priority, preemptible=preemptible)
    cluster.submit("urgent", priority=1)
    assert cluster.preempted == []


def test_nobody_is_preempted_while_there_is_room():
    cluster = filled(a=[8], b=[4])
    assert cluster.submit("urgent", gpus=4, priority=1)
    assert cluster.preempted == []


def test_nobody_is_preempted_until_that_lets_the_job_start():
    cluster = busy(a=4)
    cluster.submit("victim", gpus=4, preemptible=True)
    cluster.submit("urgent", gpus=8, priority=1)
    assert cluster.preempted == []
    cluster.end("on-a")
    assert cluster.preempted == ["victim"]


def test_nobody_is_preempted_for_a_job_that_is_over_its_quota():
    cluster = Cluster(host("a"), gpu_quota=4)
    cluster.submit("own", gpus=4, user="ann")
    cluster.submit("other", gpus=4, user="bob", preemptible=True)
    cluster.submit("urgent", user="ann", priority=1)
    assert cluster.preempted == []


def test_job_with_an_unreachable_node_is_no_victim():
    cluster = Cluster(host("a"), host("b"))
    cluster.submit("wide", nodes=2, preemptible=True)
    cluster.disconnect("b")
    cluster.submit("urgent", priority=1)
    assert cluster.preempted == []


def test_of_equal_victims_the_lowest_priority_goes_and_then_the_youngest():
    cluster = Cluster(host("a", 3))
    for job, priority in [("old", 0), ("young", 0), ("valued", 1)]:
        cluster.submit(job, priority=priority, preemptible=True)
        cluster.advance(60)
    cluster.submit("urgent", priority=2)
    assert cluster.preempted == ["young"]


def test_cpus_are_taken_too():
    cluster = Cluster(host("a"))
    cluster.submit("hog", gpus=0, cpus=60, preemptible=True)
    cluster.submit("urgent", cpus=16, priority=1)
    assert cluster.preempted == ["hog"]


@pytest.mark.parametrize("thief", [{}, {"time_limit": 1}, {"preemptible": True}, {"priority": 1, "user": "bob"}])
def test_freed_gpus_are_kept_until_the_last_victim_has_gone(thief):
    cluster = filled(a=[4, 4])
    cluster.submit("urgent", gpus=8, priority=1)
    cluster.end("a0")
    assert not cluster.submit("thief", **thief)
    cluster.end("a1")
    assert (list(cluster.running), sorted(cluster.preempted)) == (["urgent"], ["a0", "a1"])


def test_two_urgent_jobs_share_a_victim_that_is_large_enough_for_both():
    cluster = filled(a=[4, 4])
    for job in ("one", "two"):
        cluster.submit(job, gpus=2, priority=1)
    cluster.advance(30)
    assert len(cluster.preempted) == 1
    assert {"one", "two"} <= cluster.running.keys()


def test_urgent_job_starts_on_room_that_comes_free_during_the_grace():
    cluster = busy(a=4, b=4)
    cluster.submit("victim", gpus=4, on_node="a", preemptible=True, grace=600)
    cluster.submit("urgent", nodes=2, gpus_per_node=4, priority=1)
    cluster.end("on-a")
    assert "urgent" in cluster.running


def test_victim_runs_again_if_the_urgent_job_is_cancelled():
    cluster = filled(a=[8])
    cluster.submit("urgent", priority=1)
    cluster.cancel("urgent")
    cluster.advance(30)
    assert cluster.started == ["a0", "a0"]


def test_small_jobs_do_not_take_the_reserved_gpus_during_a_victims_grace():
    cluster = Cluster(host("a"), host("b"))
    cluster.submit("victim", gpus=8, preemptible=True, grace=30)
    cluster.submit("other", gpus=4, time_limit=60)
    cluster.submit("big", nodes=2)
    cluster.submit("small")
    cluster.submit("urgent", gpus=8, priority=1, time_limit=100)
    assert (cluster.queued, cluster.why("big").latest_start) == ({"big", "small", "urgent"}, None)
    cluster.advance(30)
    assert (cluster.started[-1], cluster.why("big").latest_start) == ("urgent", cluster.now + 100)
    cluster.cancel("victim")
    cluster.advance(100)
    assert cluster.started[2:] == ["urgent", "big"]


def test_job_preempts_nobody_whose_grace_would_outlast_its_latest_start():
    cluster = Cluster(host("a"), host("b"))
    cluster.submit("ending", gpus=8, time_limit=60)
    cluster.submit("slow", gpus=8, preemptible=True, grace=600)
    cluster.submit("next", gpus=8)
    cluster.submit("last", gpus=8)
    cluster.set_priority("next", 1)
    cluster.advance(60)
    assert (cluster.preempted, cluster.started[-1]) == ([], "next")


def test_reservation_does_not_move_to_the_gpus_of_a_preemptible_job_that_came_later():
    cluster = Cluster(host("a"))
    cluster.submit("first", gpus=4, time_limit=60)
    cluster.submit("big", gpus=6, priority=1)
    cluster.submit("beside", gpus=2, preemptible=True, grace=30)
    cluster.submit("endless", gpus=2)
    cluster.advance(60)
    assert (cluster.preempted, "big" in cluster.running) == ([], True)


def fewest_victims(cluster, bundles, gpus, spread):
    def is_enough(victims):
        held = [bundle for job, run in cluster.running.items() if job not in victims for bundle in run.bundles]
        free = [8 - sum(len(bundle.gpus) for bundle in held if bundle.node == node) for node in cluster.floor.hosts]
        return sum(min(count // gpus, 1 if spread else bundles) for count in free) >= bundles

    able = [job for job in cluster.running if cluster.requests[job].preemptible]
    return next((size for size in range(len(able) + 1) if any(map(is_enough, combinations(able, size)))), 0)


@pytest.mark.parametrize("widths", [[1], [1, 1, 2]], ids=["victims on one node", "on several"])
def test_victims_are_as_few_as_brute_force_finds(widths):
    for seed in range(200):
        pick, cluster = random.Random(seed).choice, Cluster(*map(host, "abc"))
        for number in range(9):
            size = {"nodes": pick(widths), "gpus_per_node": pick([1, 2, 3, 4, 6])}
            if not cluster.submit(f"job{number}", preemptible=pick([True, True, True, False]), **size):
                cluster.cancel(f"job{number}")
        bundles, gpus, spread = pick([1, 2, 3]), pick([1, 2, 4, 8]), pick([False, True])
        fewest = fewest_victims(cluster, bundles, gpus, spread)
        size = {"nodes": bundles, "gpus_per_node": gpus} if spread else {"workers": bundles, "gpus_per_worker": gpus}
        cluster.submit("urgent", priority=1, **size)
        assert len(cluster.preempted) == fewest, (seed, size, {job: cluster.where(job) for job in cluster.running})
        cluster.advance(0)
        assert not fewest or "urgent" in cluster.running
