"""100 empty one-GPU jobs through 8 GPUs, against `sbatch` through 8 slots.

Each job is submitted by itself: ours by the Python client, and Slurm's by its command.
"""

import time
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, faster, timed
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.slurm import Slurm
from benchmarks.harness.world import write_project

JOBS = 100


def run(bench: Bench) -> Iterator[Row]:
    slurm = Slurm(bench.folder)
    with secure_fleet(bench.folder) as fleet:
        client, project = fleet.client, write_project(fleet.project)
        client.wait(client.submit(["true"], nodes=2, cwd=project))  # Builds the venv.

        def submit_all() -> None:
            for job in [client.submit(["true"], gpus=1, cwd=project) for _ in range(JOBS)]:
                assert client.wait(job).state == "succeeded"

        def sbatch_all() -> None:
            for _ in range(JOBS):
                slurm("sbatch", "--ntasks=1", "--wrap=true")
            while slurm("squeue", "--noheader"):
                time.sleep(0.1)

        def theirs() -> float:
            slurm.await_idle()
            seconds = timed(sbatch_all)
            assert set(slurm("squeue", "--noheader", "--states=all", "--format=%T").split()) == {"COMPLETED"}
            return seconds

        samples = bench.turns({"Client.submit": lambda: timed(submit_all), "sbatch": theirs}, rounds=3, warm_up=0)
        yield Row("from the first submit until the last job has ended", samples, faster(3))
