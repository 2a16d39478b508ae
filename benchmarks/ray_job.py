"""A Ray job with 8 workers, private cluster included, against `ray job submit` to a warm cluster.

Both count from the command's start. Ray ships no code.
"""

import time
from collections.abc import Callable, Iterator

from benchmarks.harness import Bench, Row, columns, faster
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.ray_peer import REQUIREMENT, plain_ray
from benchmarks.harness.world import write_project

DRIVER = """
import os, time, ray
ray.init()

@ray.remote(num_gpus=1, num_cpus=0)
class Worker:
    def pid(self):
        return os.getpid()

workers = [Worker.remote() for _ in range(8)]
assert len(set(ray.get([worker.pid.remote() for worker in workers]))) == 8
print("answered", time.time())
"""


def times(command: Callable[[], str]) -> tuple[float, float]:
    start = time.time()
    [answered] = [float(line.split()[-1]) for line in command().splitlines() if line.startswith("answered ")]
    return time.time() - start, answered - start


def run(bench: Bench) -> Iterator[Row]:
    with secure_fleet(bench.folder) as fleet, plain_ray(bench.folder) as ray:
        project = write_project(fleet.project, [REQUIREMENT], {"driver.py": DRIVER})
        ray.start()
        sides = {
            "nodeagent run --ray": lambda: times(lambda: fleet.cli("run", "--nodes=2", "--ray", "python", "driver.py")),
            "ray job submit": lambda: times(lambda: ray.submit("--", "python", project / "driver.py")),
        }
        exited, answered = columns(bench.turns(sides, rounds=3))
        yield Row("until the command exits", exited, faster())
        yield Row("until all 8 workers have answered", answered)
