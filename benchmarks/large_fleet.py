"""1,000 agents and 10,000 jobs, with a SIGKILL for the coordinator after the last submit.

The agents are the crowd's: real certificates and control streams, and no workers. They and the 20 users, who submit
one job after another, share the coordinator's cores.
"""

import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.crowd import crowd
from benchmarks.harness import Bench, Row, timed, under
from benchmarks.harness.memory import peak_mib
from nodeagent import Client
from nodeagent.client.enrol import check
from tests.support.secure import SecureFleet

NODES, JOBS, USERS = 1000, 10_000, 20
SHAPES = [*[{"gpus": 1}] * 14, *[{"gpus": 4}] * 3, *[{"nodes": 1}] * 2, {"nodes": 4}]


def member(fleet: SecureFleet, name: str) -> Client:
    made = fleet.admin.create_token("member", user=name)
    target = check(made.address, made.token)
    return Client(_locate=lambda: target)


def run(bench: Bench) -> Iterator[Row]:
    chance = random.Random(0)
    with closing(SecureFleet(bench.folder)) as fleet, crowd(fleet, NODES):
        users = [member(fleet, f"user{number}") for number in range(USERS)]
        where = {"cwd": fleet.shell.cwd, "in_place": True, "interpreter": sys.executable, "time": "10m"}

        def submit() -> None:
            chance.choice(users).submit(["sleep", chance.uniform(20, 40)], **chance.choice(SHAPES), **where)

        def losses() -> int:
            return (bench.folder / "coordinator.log").read_text().count(" disconnected")

        seconds = [timed(submit) for _ in range(JOBS)]
        busy, queued = sum(gpu.state == "allocated" for gpu in fleet.admin.gpus()), fleet.admin.jobs(state="queued")
        percentiles = statistics.quantiles(seconds, n=100)
        yield Row("a submit, median", {"nodeagent": [1000 * percentiles[49]]}, unit="ms")
        yield Row("a submit, p99", {"nodeagent": [1000 * percentiles[98]]}, under(100), "ms")

        peak, lost = peak_mib(fleet.coordinator.pid), losses()
        fleet.coordinator.kill()
        fleet.coordinator.wait()
        start = time.perf_counter()
        fleet.start_coordinator()
        while (bench.folder / "coordinator.log").read_text().count(" connected, with") < 2 * NODES + lost:
            time.sleep(0.1)
        label = f"from a restart, with {busy} GPUs busy and {len(queued)} jobs queued, until all have reconnected"
        yield Row(label, {"nodeagent": [time.perf_counter() - start]}, under(15))

        while waiting := fleet.admin.jobs():
            fleet.admin.wait(waiting[-1])
        ended = fleet.admin.jobs(all=True)
        spoilt = JOBS - sum(job.state == "succeeded" and job.attempt == 1 for job in ended)
        peak = max(peak, peak_mib(fleet.coordinator.pid))
        yield Row("the coordinator's peak RSS", {"nodeagent": [peak]}, under(500), "MiB")
        yield Row("connections lost, but for the restart", {"nodeagent": [losses()]}, under(0), "")
        yield Row("jobs that did not succeed at their first attempt", {"nodeagent": [spoilt]}, under(0), "")
