"""Hundreds of jobs, while the daemons get SIGKILL or SIGTERM at random."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.faults.looking import output
from tests.support.shell import kill
from tests.support.waiting import until

JOBS, AT_ONCE = 300, 20

# Each rank signs in. Rank 0 waits for all of them, and exits with the code that it was given.
SCRIPT = """
seq 50; sleep $1; echo $RANK >> "$0"
[ $RANK = 0 ] || exit 0
until [ $(wc -l < "$0") -ge $WORLD_SIZE ]; do sleep 0.02; done
exit $2
"""
LINES = "".join(f"{n}\n" for n in range(1, 51))


def wreak_havoc(shell, client, daemons, over):
    chance, kills = random.Random(1), 0
    while not over.wait(chance.uniform(0, 0.6)):
        victims = chance.sample(sorted(daemons), chance.choice([1, 1, 2]))
        kill(*(daemons[name] for name in victims), how=chance.choice([signal.SIGKILL, signal.SIGTERM]))
        kills += len(victims)
        daemons |= shell.up()
        client.nodes()  # Or outages could run together, for longer than a submit waits.
    return kills


def descendants_of_jobs(shell):
    def is_ours(process):
        return str(shell.home) in (process.info["environ"] or {}).get("NODEAGENT_OUTPUT_DIR", "")

    return [process for process in psutil.process_iter(["environ", "name"]) if is_ours(process)]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.long
def test_no_job_is_lost_doubled_or_leaked(shell, tmp_path):
    locks = tmp_path / "locks"
    locks.mkdir()
    shell.env["NODEAGENT_LOCK_DIR"] = str(locks)
    daemons = shell.up("--simulate", "3x4")
    chance, over, expected, followed = random.Random(2), threading.Event(), {}, {}
    with shell.client() as client, ThreadPoolExecutor(2 * AT_ONCE) as pool:
        havoc = pool.submit(wreak_havoc, shell, client, daemons, over)
        try:
            for number in range(JOBS):
                nodes, code = chance.choice([1, 1, 2, 3]), chance.choice([0, 0, 0, 7, 42])
                command = ["sh", "-c", SCRIPT, tmp_path / f"job-{number}", chance.choice([0, 0.1, 0.5]), code]
                job = client.submit(command, nodes=nodes, gpus_per_node=1, in_place=number % 2 == 0, cwd=shell.cwd)
                expected[job.id] = (number, nodes, code)
                followed[job.id] = pool.submit(output, client, job, follow=True)
                if number >= AT_ONCE:  # So that submits, too, go on for the whole run.
                    client.wait(list(expected)[number - AT_ONCE], timeout=120)
            ended = [client.wait(job, timeout=120) for job in expected]
        finally:
            over.set()
        print(f"{havoc.result()} daemons were killed")
        assert havoc.result() >= 10

        assert [job.id for job in client.jobs(all=True)] == list(expected)
        for job, (number, nodes, code) in zip(ended, expected.values(), strict=True):
            assert (job.exit_code, job.attempt) == (code, 1), job.reason
            assert sorted((tmp_path / f"job-{number}").read_text().split()) == [str(rank) for rank in range(nodes)]
            assert output(client, job) == LINES * nodes
            assert sorted(followed[job.id].result().split()) == sorted(LINES.split() * nodes)
        until(lambda: {gpu.state for gpu in client.gpus()} == {"free"})

    agents = shell.home / "state/local/agents"
    until(lambda: not [*agents.glob("*/attempts/*"), *agents.glob("*/work/*/scratch")])
    assert descendants_of_jobs(shell) == []
    with open("/proc/locks") as held:  # Those on GPUs and ports are of this kind.
        inode = f":{os.stat(locks / 'nodeagent.leases').st_ino} "
        assert [line for line in held if inode in line and "OFDLCK" in line] == []
