"""Ways to look at a fleet that is being mistreated."""

import psutil

from tests.support.shell import kill
from tests.support.waiting import until


def once(client, job, condition):
    """The first status of the job that meets the condition."""
    for status in client.watch(job, timeout=90):
        if condition(status):
            return status
    raise AssertionError(f"the job ended first: {status.reason}")


def in_attempt(client, job, number):
    return once(client, job, lambda status: status.attempt == number and status.state == "running")


def node(client, name):
    return next(each for each in client.nodes() if each.name == name)


def becomes(client, name, state):
    until(lambda: any(each.name == name and each.state == state for each in client.nodes()))
    return node(client, name)


def gpu_states(client, name):
    return [gpu.state for gpu in client.gpus() if gpu.node == name]


def output(client, job, **which):
    return b"".join(chunk.data for chunk in client.logs(job, **which)).decode()


def power_off(agent_pid, worker_pids):
    """Every process of a simulated node, before any can tell of another's death."""
    workers = [psutil.Process(pid) for pid in worker_pids]
    supervisors = [supervisor for worker in workers for supervisor in worker.parents()[:2]]
    processes = [psutil.Process(agent_pid), *supervisors, *workers]
    for process in processes:
        process.suspend()
    kill(*(process.pid for process in processes))


def nursery_of(agent):
    return next(child for child in agent.children() if "nodeagent.agent.nursery" in child.cmdline())


def records(shell):
    """One for each attempt that an agent of the local fleet has handed, or is handing, to a supervisor."""
    return list(shell.home.glob("**/attempts/*/record.json"))
