"""A worker that prints 50 MB/s while `run` follows its log, against the same program writing to a file.

It computes between its writes, for as long as makes that rate with a file. The job has a short lease, which only
punctual heartbeats renew.
"""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, columns, under, within
from benchmarks.harness.fleet import secure_fleet

RATE, SECONDS, BLOCK = 50e6, 6, 8192
PROGRAM = f"""
import os, sys, time
blocks, work, report = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
block, start = (b"x" * 127 + b"\\n") * ({BLOCK} // 128), time.perf_counter()
used = time.process_time()
for _ in range(blocks):
    sum(range(work))
    os.write(1, block)
open(report, "w").write(f"{{time.perf_counter() - start}} {{time.process_time() - used}}")
"""


def run(bench: Bench) -> Iterator[Row]:
    blocks, report, log = int(RATE * SECONDS / BLOCK), bench.folder / "seconds", bench.folder / "log"

    def seconds(work: int, *runner: str) -> tuple[float, float]:
        with log.open("wb") as output:
            command = [*runner, sys.executable, "-c", PROGRAM, str(blocks), str(work), report]
            subprocess.run(command, stdout=output, stderr=subprocess.DEVNULL, cwd=fleet.project, check=True)
        assert log.stat().st_size >= blocks * BLOCK
        log.unlink()
        wall, own = map(float, report.read_text().split())
        return wall, wall / own

    with secure_fleet(bench.folder, nodes=1) as fleet:
        work = 4000
        for _ in range(3):
            work = int(work * SECONDS / seconds(work)[0])
        sides = {
            "nodeagent run": lambda: seconds(work, "nodeagent", "run", "--lease=3s", "--"),
            "a file": lambda: seconds(work),
        }
        walls, stretches = columns(bench.turns(sides, rounds=7, warm_up=0))
        yield Row(f"the worker's time for {RATE * SECONDS / 1e6:.0f} MB", walls, within(1.05))
        yield Row("that over its own CPU time, which leaves out how fast the cores are", stretches, within(1.05), "")
        lost = (bench.folder / "coordinator.log").read_text().count(" disconnected")
        yield Row("connections lost", {"nodeagent": [lost]}, under(0), "")
