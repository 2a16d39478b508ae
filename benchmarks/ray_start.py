"""A private two-node Ray cluster, against `ray start` of a head and then a second node.

Ours counts from the submit, with the venv cached. Both have `ray[default]`.
"""

import sys
import time
from collections.abc import Iterator

from benchmarks import harness
from benchmarks.harness import Bench, Row, columns, faster
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.ray_peer import REQUIREMENT, plain_ray
from benchmarks.harness.world import write_project

DRIVER = """
import time
print("stamp", time.time())
import ray
ray.init()
assert ray.cluster_resources()["GPU"] == 8
print("stamp", time.time())
"""


def since(start: float, output: str) -> list[float]:
    return [float(line.split()[-1]) - start for line in output.splitlines() if line.startswith("stamp ")]


def run(bench: Bench) -> Iterator[Row]:
    with secure_fleet(bench.folder) as fleet:
        client, project = fleet.client, write_project(fleet.project, [REQUIREMENT], {"driver.py": DRIVER})
        client.wait(client.submit(["true"], nodes=2, cwd=project))  # Builds the venv.

        def ours() -> list[float]:
            start = time.time()
            job = client.wait(client.submit(["python", "driver.py"], nodes=2, ray=True, cwd=project))
            assert job.state == "succeeded", job.reason
            return since(start, b"".join(chunk.data for chunk in client.logs(job, rank=0)).decode())

        def theirs() -> list[float]:
            with plain_ray(bench.folder) as ray:
                start = time.time()
                ray.start()
                return since(start, harness.run(sys.executable, project / "driver.py", env=ray.driver_env))

        first_line, connected = columns(bench.turns({"--ray": ours, "ray start": theirs}, rounds=3, warm_up=0))
        yield Row("until the driver is at its first line", first_line, faster(2))
        yield Row("until its `ray.init()` has returned, and it sees all 8 GPUs", connected)
