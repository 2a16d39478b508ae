"""A group of 8 workers against 8 bare Ray actors, on two Ray nodes with made-up GPUs.

Both sides use the same bundles. Ray keeps no idle processes ready for either.
"""

import os
import time
from collections.abc import Iterator

import psutil

from benchmarks.harness import Bench, Row, timed
from benchmarks.harness.counter import Counter
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.waiting import until
from tests.support.wheels import REPO

WORKERS = 8


def measure(bench: Bench) -> Iterator[Row]:
    import ray  # Only now: it reads its token's mode from the environment when it is imported.
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    from nodeagent.workers import NamedSharding, VirtualCluster, WorkerBuilder, WorkerGroup

    cluster = VirtualCluster([WORKERS // 2] * 2, max_colocated_worker_groups=2)
    [placement_group] = cluster.get_placement_groups()
    sharding = NamedSharding([[0, 1, 2, 3], [4, 5, 6, 7]], ["dp", "tp"])
    actor_class = ray.remote(type("Bare", (Counter,), {}))

    def start_group():
        group = WorkerGroup(cluster, WorkerBuilder(f"{Counter.__module__}.Counter"), sharding_annotations=sharding)
        return group, ray.get(group.run_all_workers_single_data("pid"))

    def start_actors():
        actors = [
            actor_class.options(
                num_cpus=0,
                num_gpus=0.5,
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, rank),
                runtime_env={"env_vars": {"RANK": str(rank), "WORLD_SIZE": str(WORKERS)}},
            ).remote()
            for rank in range(WORKERS)
        ]
        return actors, ray.get([actor.pid.remote() for actor in actors])

    def time_start(start, stop):
        began = time.perf_counter()
        started, pids = start()
        elapsed = time.perf_counter() - began
        stop(started)
        until(lambda: not any(map(psutil.pid_exists, pids)))
        return elapsed

    sides = {
        "group": lambda: time_start(start_group, WorkerGroup.shutdown),
        "bare actors": lambda: time_start(start_actors, lambda actors: [ray.kill(actor) for actor in actors]),
    }
    yield Row("start, up to the first answer", bench.turns(sides, rounds=3, warm_up=0))

    (group, _), (actors, _) = start_group(), start_actors()

    def calls(label, ours, bare, rounds):
        sides = {
            "group": lambda: 1000 * timed(lambda: group.get_all_worker_results(ours())),
            "bare actors": lambda: 1000 * timed(lambda: ray.get(bare())),
        }
        return Row(label, bench.turns(sides, rounds), unit="ms")

    def sharded_calls(label, shards, rounds):
        return calls(
            f"a sharded call, {label}",
            lambda: group.run_all_workers_sharded_data(
                "size", shards, in_sharded_axes=["dp"], replicate_on_axes=["tp"]
            ),
            lambda: [actor.size.remote(shards[rank // 4]) for rank, actor in enumerate(actors)],
            rounds,
        )

    yield calls(
        "a call with no argument",
        lambda: group.run_all_workers_single_data("size"),
        lambda: [actor.size.remote() for actor in actors],
        rounds=200,
    )
    yield sharded_calls("2 x 100 numbers", [list(range(100)), list(range(100, 200))], rounds=200)
    yield sharded_calls("2 x 4 MB", [b"a" * 4_000_000, b"b" * 4_000_000], rounds=21)
    ray.shutdown()


def run(bench: Bench) -> Iterator[Row]:
    env = {"PYTHONPATH": str(REPO)}
    with ray_cluster(RayNode("0,1,2,3", env=env), RayNode("4,5,6,7", env=env)) as cluster:
        os.environ.update(cluster.env)
        yield from measure(bench)
