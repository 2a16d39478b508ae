"""An idle agent with 8 GPUs, sampler and nursery included, against an idle Ray node that is not the head.

The agent has run one job. PSS divides a library's pages among all that use it, here the coordinator and the head too,
so a further row counts each side as if it were alone on the host.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

import psutil

from benchmarks.harness import Bench, Row, under
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.ray_peer import plain_ray

SETTLE, WATCH = 10, 20  # Seconds.


def pss(processes: Sequence[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def pss_alone(processes: Sequence[psutil.Process]) -> float:
    """Their anonymous memory, and of each file as much as the one that has the most of it."""
    anonymous, files = 0, Counter[str]()
    for process in processes:
        with open(f"/proc/{process.pid}/smaps_rollup") as rollup:
            anonymous += next(int(line.split()[1]) << 10 for line in rollup if line.startswith("Pss_Anon:"))
        files |= Counter({each.path: each.rss - each.anonymous for each in process.memory_maps()})
    return (anonymous + files.total()) / 2**20


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """By each process's own clock, since /proc counts in ticks of 10 ms."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def run(bench: Bench) -> Iterator[Row]:
    with secure_fleet(bench.folder, nodes=1, gpus=8) as fleet, plain_ray(bench.folder) as ray:
        ray.start(gpus=8)
        (fleet.project / "train.py").touch()
        fleet.cli("run", "--nodes=1", "python", "train.py")
        time.sleep(SETTLE)
        agent = psutil.Process(fleet.agents[0])
        sides = {"agent": [agent, *agent.children(recursive=True)], "Ray node": ray.processes(node=1)}
        before = {name: cpu_seconds(processes) for name, processes in sides.items()}
        time.sleep(WATCH)
        shares = {name: [100 * (cpu_seconds(processes) - before[name]) / WATCH] for name, processes in sides.items()}
        yield Row(f"share of a core, over {WATCH} s", shares, under(0.3), "%")
        yield Row("PSS", {name: [pss(processes)] for name, processes in sides.items()}, under(70), "MiB")
        yield Row("PSS, alone on a host", {name: [pss_alone(each)] for name, each in sides.items()}, under(70), "MiB")
