"""A crowd of light agents, for a fleet larger than one host could run.

Each has its own certificate, connection and control stream, and reports 8 simulated GPUs. It takes an attempt through
every phase at once, and runs nothing: `sleep N` ends after N seconds, `false` fails, and any other command succeeds.
A running job's GPUs report about the utilisation in its variable CROWD_LOAD, in percent. It has no logs and no files.
"""

import asyncio
import math
import random
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nodeagent.agent.uplink import Backoff, Uplink
from nodeagent.client.connection import Connection
from nodeagent.client.enrol import check
from nodeagent.errors import UnavailableError
from nodeagent.gpus.simulated import SimulatedReader, Simulation
from nodeagent.model.attempt import Goal, Launch, Order, Phase, Report, WorkerReport
from nodeagent.model.gpu import GpuLoad
from nodeagent.model.node import Desired, Inventory, Observed, Piece
from nodeagent.model.status import Failure
from nodeagent.wire.channel import Target
from nodeagent.wire.tls import certificate_request, new_key
from nodeagent.wire.v1 import coordinator_pb2 as pb

if TYPE_CHECKING:
    from tests.support.secure import SecureFleet

_NODE = Simulation(1, 8)
_PER_PROCESS = 500
_USUAL_LOAD = "90"
_REACHES = {Goal.PREPARE: Phase.PREPARED, Goal.JOIN: Phase.JOINED, Goal.RUN: Phase.RUNNING}


@contextmanager
def crowd(fleet: "SecureFleet", nodes: int, *, prefix: str = "crowd", load_interval: float = 10) -> Iterator[None]:
    """Adds the nodes PREFIX-0, PREFIX-1, ..., which are ready inside. Real agents send their load every 10 s too."""
    names, join = [f"{prefix}-{number}" for number in range(nodes)], fleet.admin.create_token("join")
    with ExitStack() as stack:
        children = []
        for first in range(0, nodes, _PER_PROCESS):
            command = [sys.executable, "-m", "benchmarks.crowd", join.address, str(load_interval)]
            command += names[first : first + _PER_PROCESS]
            child = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[1]))
            stack.callback(child.kill)
            child.stdin.write(join.token.encode())
            child.stdin.close()
            children.append(child)
        while not {node.name for node in fleet.admin.nodes() if node.state == "ready"}.issuperset(names):
            if any(child.poll() is not None for child in children):
                raise RuntimeError("a process of the crowd has died")
            time.sleep(0.05 + nodes / 1000)
        yield


class LightAgent:
    def __init__(self, name: str, target: Target, load_interval: float) -> None:
        gpus = SimulatedReader(_NODE, name).read().gpus
        self._inventory = Inventory(name, "127.0.0.1", 1000 * _NODE.cpus, _NODE.memory_bytes, gpus, simulated=True)
        self._uplink, self._load_interval = Uplink(lambda: target), load_interval
        self._session, self._version = "", 0
        self._launches: dict[str, Launch] = {}  # By attempt id, like the next.
        self._reports: dict[str, Report] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send_loads())
            backoff = Backoff()
            while True:
                self._session = secrets.token_hex(8)
                with suppress(UnavailableError):
                    async for message in self._uplink.messages(self._observed, lambda: None):
                        if isinstance(message, Desired):
                            self._reconcile(message)
                        else:
                            tasks.create_task(self._uplink.answer(message.id, _nothing()))
                await backoff.wait()

    def _reconcile(self, desired: Desired) -> None:
        before = dict(self._reports)
        for attempt_id in desired.acknowledged:
            self._reports.pop(attempt_id, None)
            self._launches.pop(attempt_id, None)
        for order in desired.orders:
            self._obey(order)
        if self._reports != before:
            self._uplink.send_observed()

    def _obey(self, order: Order) -> None:
        attempt_id, launch = order.attempt_id, order.launch or self._launches.get(order.attempt_id)
        report = self._reports.setdefault(attempt_id, Report(attempt_id))
        if order.goal is Goal.STOP or launch is None or launch.is_prefetch:
            self._end(attempt_id, 143)
        elif report.phase < (phase := _REACHES[order.goal]):
            self._launches[attempt_id] = launch
            ranks = [rank for bundle in launch.bundles for rank in bundle.ranks] if phase is Phase.RUNNING else []
            workers = tuple(WorkerReport(rank, pid=5_000_000 + rank) for rank in ranks)  # Above any real pid.
            self._reports[attempt_id] = Report(
                attempt_id, phase, tuple(launch.gpus), port=20_000, workers=workers, job_id=launch.job_id
            )
            if phase is Phase.RUNNING:
                program, *arguments = launch.spec.group.command or ("sleep", "inf")
                if (seconds := float(arguments[0]) if program == "sleep" else 0) < math.inf:
                    asyncio.get_running_loop().call_later(seconds, self._end, attempt_id, int(program == "false"))

    def _end(self, attempt_id: str, code: int) -> None:
        if (report := self._reports.get(attempt_id)) is None or report.phase is Phase.ENDED:
            return
        workers = tuple(replace(worker, exit_code=code) for worker in report.workers)
        failure = None
        if code == 1 and workers:
            rank = workers[0].rank
            failure = Failure(self._inventory.name, f"rank {rank} exited with code 1", "worker_failed", rank, (), code)
        self._reports[attempt_id] = replace(report, phase=Phase.ENDED, workers=workers, failure=failure)
        self._uplink.send_observed()

    async def _send_loads(self) -> None:
        await asyncio.sleep(random.uniform(0, self._load_interval))
        while True:
            if self._reports:
                self._uplink.send_observed()
            await asyncio.sleep(self._load_interval)

    def _observed(self) -> Observed:
        self._version += 1
        running = (self._launches[key] for key, report in self._reports.items() if report.phase is Phase.RUNNING)
        percents = {uuid: each.spec.env.get("CROWD_LOAD", _USUAL_LOAD) for each in running for uuid in each.gpus}
        loads = []
        for gpu in self._inventory.gpus:
            usual = float(percents.get(gpu.uuid, 0)) / 100
            memory = (0.15 + 0.7 * usual) * gpu.memory_bytes if gpu.uuid in percents else 0
            loads.append(GpuLoad(gpu.uuid, min(usual * random.uniform(0.92, 1.08), 1), int(memory)))
        reports, name = tuple(self._reports.values()), self._inventory.name
        return Observed(self._inventory, reports, self._session, self._version, time.monotonic(), name, tuple(loads))


async def _nothing() -> AsyncIterator[Piece]:
    yield Piece()


def _join(connection: Connection, name: str) -> Target:
    key = new_key()
    joined = connection.call(
        "JoinNode", lambda: pb.JoinNodeRequest(name=name, certificate_request=certificate_request(key))
    )
    host = connection.target.address.rpartition(":")[0]
    return Target(f"{host}:{joined.port}", "", connection.target.ca, key, joined.certificate)


async def _main(address: str, load_interval: str, *names: str) -> None:
    target = check(address, sys.stdin.read())
    connection = Connection(lambda: target, print)
    agents = [LightAgent(name, _join(connection, name), float(load_interval)) for name in names]
    await asyncio.gather(*(agent.run() for agent in agents))


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
