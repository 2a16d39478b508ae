"""Ten times the jobs, nodes, files and log. Each size has a fleet of its own; the smaller one is the peer."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.crowd import crowd
from benchmarks.harness import Bench, Row, columns, timed, within
from benchmarks.harness.memory import peak_mib
from nodeagent import Client
from tests.support import packages
from tests.support.secure import SecureFleet

BARE = {"in_place": True, "interpreter": sys.executable}


def succeed(client: Client, command: list[str], **flags: object) -> str:
    job = client.wait(client.submit(command, **flags))
    assert job.state == "succeeded", job.reason
    return job.id


def jobs(fleet: SecureFleet, count: int) -> float:
    with crowd(fleet, 10):
        return timed(lambda: succeed(fleet.admin, ["true"], array=count, cwd=fleet.shell.cwd, **BARE))


def nodes(fleet: SecureFleet, count: int) -> float:
    with crowd(fleet, count):
        return timed(lambda: succeed(fleet.admin, ["true"], nodes=count, cwd=fleet.shell.cwd, **BARE))


def files(fleet: SecureFleet, count: int) -> float:
    fleet.join("node")
    packages.write(fleet.shell.cwd, {f"{number // 50}/{number}.py": "pass\n" * 200 for number in range(count)})
    return timed(lambda: succeed(fleet.admin, ["true"], cwd=fleet.shell.cwd, interpreter=sys.executable))


def log(fleet: SecureFleet, megabytes: int) -> float:
    fleet.join("node")
    command = ["sh", "-c", f"yes {'x' * 99} | head -c {megabytes}MB"]

    def write_and_read() -> None:
        job = succeed(fleet.admin, command, cwd=fleet.shell.cwd, **BARE)
        assert sum(len(chunk.data) for chunk in fleet.admin.logs(job)) == megabytes * 10**6

    return timed(write_and_read)


WORKS = [
    ("empty jobs of an array, on 10 nodes", jobs, 500),
    ("nodes in one gang", nodes, 100),
    ("files in a snapshot", files, 2000),
    ("MB of log, written and then read", log, 50),
]


def measure(folder: Path, work: Callable[[SecureFleet, int], float], size: int) -> tuple[float, float]:
    """Seconds, and the largest peak of the daemons and the processes that they keep."""
    with closing(SecureFleet(folder / str(len(list(folder.iterdir()))))) as fleet:
        seconds = work(fleet, size)
        return seconds, max(peak_mib(each.pid) for each in psutil.Process().children(recursive=True))


def run(bench: Bench) -> Iterator[Row]:
    for label, work, usual in WORKS:
        sides = {f"{size}": lambda w=work, size=size: measure(bench.folder, w, size) for size in (10 * usual, usual)}
        times, memories = columns(bench.turns(sides, rounds=3, warm_up=0))
        yield Row(f"{label}: submit to end", times, within(10))
        yield Row(f"{label}: the largest daemon's peak RSS", memories, within(10), "MiB")
