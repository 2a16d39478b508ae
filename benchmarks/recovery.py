"""How soon a gang hears of a failed rank, a job moves off a dead GPU, and a coordinator with a long history serves.

    python benchmarks/recovery.py

It uses a local fleet of simulated nodes in a folder of its own.
"""

import argparse
import compileall
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
from start_up import NODEAGENT, local_fleet

import nodeagent
from nodeagent.client.local import LocalFleet
from nodeagent.client.locating import local_coordinator
from nodeagent.coordinator.events import Submitted
from nodeagent.coordinator.store import DATABASE, Store

PEER = """
import os, signal, time
def stop(*_):
    os.write(1, b"%f\\n" % time.time())
    os._exit(0)
signal.signal(signal.SIGTERM, stop)
print("ready")
time.sleep(999)
"""


def await_lines(client: "nodeagent.Client", job: "nodeagent.JobStatus", count: int) -> None:
    for chunk in client.logs(job, follow=True):
        if (count := count - chunk.data.count(b"\n")) <= 0:
            return


def failed_rank(client: "nodeagent.Client") -> float:
    """From SIGKILL for one of 16 ranks on 4 nodes, until the last of the others is in its SIGTERM handler."""
    job = client.submit(["python", "-c", PEER], nodes=4)
    await_lines(client, job, 16)
    pid = client.status(job).workers[-1].pid
    assert pid is not None
    start = time.time()
    os.kill(pid, signal.SIGKILL)
    words = [word for chunk in client.logs(client.wait(job)) for word in chunk.data.split() if word != b"ready"]
    assert len(words) == 15
    return max(map(float, words)) - start


def fatal_xid(client: "nodeagent.Client") -> float:
    """From Xid 79 under a 2 x 4 job, until the last rank of its retry has read the clock."""
    job = client.submit(["sh", "-c", "date +%s.%N; exec sleep inf"], nodes=2, retries=1)
    await_lines(client, job, 8)
    node = client.status(job).nodes[0].name
    start = time.time()
    LocalFleet().fault(f"{node}:0", "xid=79")
    retry = next(status for status in client.watch(job) if status.attempt == 2 and status.state == "running")
    await_lines(client, retry, 8)
    stamps = [float(chunk.data) for chunk in client.logs(retry)]
    assert node not in [each.name for each in retry.nodes]
    client.wait(client.cancel(job))
    client.resume(node)
    return max(stamps) - start


def add_history(count: int) -> None:
    """Copies of the latest finished job."""
    with closing(Store(local_coordinator().path / DATABASE)) as store:
        *_, job = store.all_jobs()
        store.save((), (Submitted(replace(job, id=f"old{n}", request_id=f"old{n}")) for n in range(count)))


def restart() -> float:
    """From the coordinator's exec, after a SIGKILL, until it has answered a new client about an old job."""
    if pid := local_coordinator().owner():
        (last := psutil.Process(pid)).kill()
        while local_coordinator().owner() == last.pid:
            time.sleep(0.01)
    ready, tell = os.pipe()
    start = time.time()
    subprocess.Popen([NODEAGENT, "coordinator", "--ready-fd", str(tell)], pass_fds=[tell], stderr=subprocess.DEVNULL)
    os.close(tell)
    os.read(ready, 16)
    os.close(ready)
    with nodeagent.Client() as client:
        assert client.status("old0").state.ended
        assert client.jobs() == []
    return time.time() - start


def show(name: str, case: Callable[[], float], rounds: int) -> None:
    times = [case() for _ in range(rounds)]
    print(f"{name}: median {statistics.median(times):.3f} s, {min(times):.3f} to {max(times):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--history", type=int, default=100_000)
    options = parser.parse_args()
    compileall.compile_dir(Path(nodeagent.__file__).parent, quiet=1)  # As an install does.
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as project:
        os.environ["NODEAGENT_HOME"] = home
        os.chdir(project)
        Path("train.py").touch()
        with local_fleet("4x4"):
            with nodeagent.Client() as client:
                show("failed rank to SIGTERM on all its peers", lambda: failed_rank(client), options.rounds)
                show("fatal Xid to the retry running elsewhere", lambda: fatal_xid(client), options.rounds)
            add_history(options.history)
            size = (local_coordinator().path / DATABASE).stat().st_size >> 20
            show(f"restart with {options.history} finished jobs ({size} MiB) to serving", restart, options.rounds)


if __name__ == "__main__":
    main()
