"""How soon a gang hears of a failed rank, a job moves off a dead GPU, and a coordinator with a long history serves.

The fleet has four nodes of four GPUs.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from benchmarks.harness import Bench, Row
from benchmarks.harness.fleet import Fleet, secure_fleet
from nodeagent import Client, JobStatus
from nodeagent.coordinator.events import Submitted
from nodeagent.coordinator.store import DATABASE, Store
from nodeagent.gpus.faults import inject
from nodeagent.gpus.simulated import Simulation
from nodeagent.statedir import StateDir

HISTORY = 100_000
PEER = """
import os, signal, time
def stop(*_):
    os.write(1, b"%f\\n" % time.time())
    os._exit(0)
signal.signal(signal.SIGTERM, stop)
print("ready")
time.sleep(999)
"""


def await_lines(client: Client, job: JobStatus, count: int) -> None:
    for chunk in client.logs(job, follow=True):
        if (count := count - chunk.data.count(b"\n")) <= 0:
            return


def failed_rank(fleet: Fleet) -> float:
    """From SIGKILL for one of 16 ranks on 4 nodes, until the last of the others is in its SIGTERM handler."""
    client = fleet.client
    job = client.submit(["python", "-c", PEER], nodes=4, cwd=fleet.project)
    await_lines(client, job, 16)
    pid = client.status(job).workers[-1].pid
    assert pid is not None
    start = time.time()
    os.kill(pid, signal.SIGKILL)
    words = [word for chunk in client.logs(client.wait(job)) for word in chunk.data.split() if word != b"ready"]
    assert len(words) == 15
    return max(map(float, words)) - start


def fatal_xid(fleet: Fleet) -> float:
    """From Xid 79 under a 2 x 4 job, until the last rank of its retry has read the clock."""
    client = fleet.client
    job = client.submit(["sh", "-c", "date +%s.%N; exec sleep inf"], nodes=2, retries=1, cwd=fleet.project)
    await_lines(client, job, 8)
    node = client.status(job).nodes[0].name
    start = time.time()
    inject(StateDir(fleet.daemons.folder / node).faults, 0, "xid=79", Simulation(4, 4))
    retry = next(status for status in client.watch(job) if status.attempt == 2 and status.state == "running")
    await_lines(client, retry, 8)
    stamps = [float(chunk.data) for chunk in client.logs(retry)]
    assert node not in [each.name for each in retry.nodes]
    client.wait(client.cancel(job))
    fleet.daemons.admin.resume(node)
    return max(stamps) - start


def add_history(state: StateDir) -> None:
    """Copies of the latest finished job."""
    with closing(Store(state.path / DATABASE)) as store:
        *_, job = store.all_jobs()
        store.save((), (Submitted(replace(job, id=f"old{n}", request_id=f"old{n}")) for n in range(HISTORY)))


def restart(fleet: Fleet) -> float:
    """From the coordinator's exec, after a SIGKILL, until it has answered a new client about an old job."""
    fleet.daemons.coordinator.kill()
    fleet.daemons.coordinator.wait()
    start = time.time()
    fleet.daemons.start_coordinator()
    with Client() as client:
        assert client.status("old0").state.ended
        assert client.jobs() == []
    return time.time() - start


def run(bench: Bench) -> Iterator[Row]:
    with secure_fleet(bench.folder, nodes=4) as fleet:
        (fleet.project / "train.py").touch()

        def turns(case: Callable[[Fleet], float], rounds: int) -> dict[str, list[float] | str]:
            return bench.turns({"nodeagent": lambda: case(fleet)}, rounds)

        yield Row("from a failed rank to SIGTERM on all its peers", turns(failed_rank, 11))
        yield Row("from a fatal Xid to the retry running elsewhere", turns(fatal_xid, 11))
        add_history(fleet.daemons.state)
        size = (fleet.daemons.state.path / DATABASE).stat().st_size >> 20
        yield Row(f"from a restart with {HISTORY:,} finished jobs ({size} MiB) to serving", turns(restart, 5))
