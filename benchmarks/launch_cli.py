"""A warm 2 x 4 job from the CLI's start, against `ray job submit` to a warm cluster.

Ray has less to do: it starts one process and not eight, ships no code, and does not follow the log.
"""

import time
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, faster
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.ray_peer import plain_ray
from benchmarks.harness.world import CLOCK, last_stamp, write_project


def run(bench: Bench) -> Iterator[Row]:
    stamp = bench.folder / "stamp"
    with secure_fleet(bench.folder) as fleet, plain_ray(bench.folder) as ray:
        write_project(fleet.project, files={"train.py": "import time\nprint(time.time())\n"})
        ray.start()

        def ours(*command: str) -> float:
            start = time.time()
            return last_stamp(fleet.cli("run", "--nodes=2", "--gpus-per-node=4", *command), 8) - start

        def theirs() -> float:
            start = time.time()
            ray.submit("--no-wait", "--", "sh", "-c", f"{' '.join(CLOCK)} > {stamp}")
            ray.await_jobs()
            return float(stamp.read_text()) - start

        samples = bench.turns({"nodeagent run": lambda: ours(*CLOCK), "ray job submit": theirs}, rounds=9)
        yield Row("from the CLI's start until the last rank runs", samples, faster(6))
        samples = bench.turns({"nodeagent run": lambda: ours("python", "train.py")}, rounds=9)
        yield Row("until the last rank is at the first line of a Python script", samples)
