"""A warm 2 x 4 job from the Python client, against `srun`.

Warm means that the venv is cached and the code uploaded. Each rank reads the clock as its first act.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Row, within
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.slurm import Slurm
from benchmarks.harness.world import CLOCK, last_stamp, write_project


def run(bench: Bench) -> Iterator[Row]:
    slurm = Slurm(bench.folder)
    with secure_fleet(bench.folder) as fleet:
        client, project = fleet.client, write_project(fleet.project)

        def submit(**flags: object) -> float:
            start = time.time()
            job = client.wait(client.submit(CLOCK, nodes=2, gpus_per_node=4, cwd=project, **flags))
            return last_stamp(b"".join(chunk.data for chunk in client.logs(job)).decode(), 8) - start

        def srun() -> float:
            slurm.await_idle()
            start = time.time()
            last = last_stamp(slurm("srun", "-N2", "-n8", *CLOCK), 8)
            slurm.await_idle()
            return last - start

        samples = bench.turns({"Client.submit": submit, "srun -N2 -n8": srun}, rounds=21)
        yield Row("from the submit until the last rank runs", samples, within(1.5))

        bare = partial(submit, in_place=True, interpreter=sys.executable)
        samples = bench.turns({"Client.submit": bare, "srun -N2 -n8": srun}, rounds=21)
        yield Row("the same with no code to ship and no venv to make, as for srun", samples, within(1.5))
