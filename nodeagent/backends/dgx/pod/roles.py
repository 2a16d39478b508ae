"""The head and the workers. Whatever goes wrong first reaches the head, and every pod exits with the head's verdict."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from shlex import join as words
from typing import Any, NamedTuple

from .link import Link, gather, join
from .output import Output
from .shell import Shell, ShellEnded

# The training operator's, for torchrun. In a Ray cluster they would mislead whatever reads them.
OPERATORS_VARIABLES = re.compile(r"RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|PET_\w+")
HAS_DASHBOARD = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['aiohttp_cors', 'opencensus'])))"


class Ending(NamedTuple):
    exit_code: int
    reason: str
    output: str = ""


class Pod:
    def __init__(self, folder: Path, plan: dict[str, Any], rank: int) -> None:
        self.folder, self.plan, self.rank = folder, plan, rank
        self.address = os.environ["NODEAGENT_POD_IP"]
        self.scratch = Path(tempfile.mkdtemp())
        self.endings: SimpleQueue[Ending] = SimpleQueue()
        self.started = threading.Event()
        env = {k: v for k, v in os.environ.items() if k in plan["given"] or not OPERATORS_VARIABLES.fullmatch(k)}
        (folder / "code").mkdir(exist_ok=True)
        self.shell = Shell(folder / "code", {**plan["env"], **env, "NODEAGENT_NODE_RANK": str(rank)})
        signal.signal(signal.SIGTERM, lambda *_: self.endings.put(Ending(143, f"rank {rank} was told to stop")))
        self.meanwhile(self.time_start)

    def meanwhile(self, task: Callable[..., Ending | None], *arguments: object) -> None:
        def run() -> None:
            try:
                ending = task(*arguments)
            except Exception as error:
                ending = Ending(1, f"rank {self.rank} failed: {error!r}")
            if ending:
                self.endings.put(ending)

        threading.Thread(target=run, daemon=True).start()

    def time_start(self) -> Ending | None:
        if self.started.wait(limit := self.plan["start_timeout"]):
            return None
        return Ending(1, f"not every pod had joined after {limit:g} s")

    def start_ray(self, head: str, flags: list[str]) -> Ending | None:
        log, step = self.folder / f"rank-{self.rank}.log", "the venv or a pre-Ray command"
        log.write_bytes(b"")
        address = f"[{head}]:6379" if ":" in head else f"{head}:6379"
        try:
            self.shell.run(f"eval {words([self.plan['prepare']])}", log)
            step = "ray start"
            has_dashboard = self.shell.run(words(["python", "-c", HAS_DASHBOARD]), log) == 0
            env = {"RAY_ADDRESS": address, **({} if has_dashboard else self.plan["minimal_env"])}
            self.shell.run(words(["export", *map("=".join, env.items())]), log)
            role = f"--address={address}" if self.rank else f"--include-dashboard={has_dashboard}"
            start = [self.folder / "raynode/start.py", self.scratch, "", self.plan["start_timeout"], role]
            flags = [*flags, *self.plan["ray_flags"], f"--node-ip-address={self.address}"]
            self.shell.run(f"{words(['python', *map(str, start), *flags])} || exit", log)
        except ShellEnded as ended:
            output = log.read_bytes()[-16_000:].decode(errors="replace")
            return Ending(ended.code or 1, f"{step} exited with code {ended.code} on rank {self.rank}", output)
        self.meanwhile(self.watch_ray)
        return None

    def watch_ray(self) -> Ending:
        names = ["raylet"] if self.rank else ["gcs_server", "raylet"]
        processes = self.shell.descendants(names)
        while not (dead := set(names) - {name for process, name in processes.items() if process.exists()}):
            time.sleep(0.2)
        return Ending(1, f"Ray's {min(dead)} died on {f'rank {self.rank}' if self.rank else 'the head'}")


class Head(Pod):
    def run(self, workers: int) -> int:
        self.links: dict[int, Link] = {}
        self.ready = threading.Semaphore(0)
        self.output = Output(self.folder, self.scratch / "output")
        self.meanwhile(self.work, workers)
        ending = self.endings.get()
        self.shell.interrupt(self.plan["grace"])  # While Ray is still up, so that it can save a checkpoint.
        self.output.close(state="stopping", **ending._asdict())
        for link in list(self.links.values()):
            link.send(ending[:2])
        return ending.exit_code

    def work(self, workers: int) -> Ending | None:
        # All first: a pod that came after a failure would find nobody to tell it.
        self.output.report(state="preparing", reason=f"waiting for all {workers + 1} pods to start")
        for rank, link in gather(self.folder / "head.json", self.address, workers):
            self.links[rank] = link
        for rank, link in self.links.items():
            self.meanwhile(self.listen, rank, link)
        self.output.report(state="preparing", reason="setting up the pods and starting Ray")
        if failure := self.start_ray(self.address, ["--head", "--port=6379", "--no-monitor"]):
            return failure
        for _ in self.links:
            self.ready.acquire()
        self.started.set()
        self.output.report(state="running")
        if limit := self.plan["time_limit"]:
            threading.Timer(limit, self.endings.put, [Ending(124, f"it reached its time limit of {limit:g} s")]).start()
        if not self.plan["script"]:
            return None
        (script := self.scratch / "command.sh").write_bytes(self.plan["script"].encode(errors="surrogateescape"))
        code = self.shell.run_apart(words(["bash", str(script)]), self.output.pipe)
        return Ending(code, f"the command exited with code {code}")

    def listen(self, rank: int, link: Link) -> Ending:
        while (message := link.receive()) == "ready":
            self.ready.release()
        return Ending(*message) if message else Ending(1, f"the pod of rank {rank} died")


class Worker(Pod):
    def run(self) -> int:
        self.link: Link | None = None
        self.verdicts: SimpleQueue[Ending] = SimpleQueue()
        self.meanwhile(self.work)
        self.meanwhile(self.pass_on)
        verdict = self.verdicts.get()
        print(verdict.reason, flush=True)
        return verdict.exit_code

    def work(self) -> Ending | None:
        head, link = join(self.folder / "head.json", self.rank)
        self.link = link
        self.started.set()  # From here on, the head keeps the time.
        self.meanwhile(self.listen, link)
        if not (failure := self.start_ray(head, ["--dashboard-agent-listen-port=0"])):
            link.send("ready")
        return failure

    def pass_on(self) -> None:
        ending = self.endings.get()
        (self.link.send if self.link else self.verdicts.put)(ending)

    def listen(self, link: Link) -> None:
        self.verdicts.put(Ending(*(link.receive() or (1, "the head's pod died"))))


def run(folder: Path) -> int:
    plan = json.loads((folder / "plan.json").read_text())
    if not (named := re.search(r"-(master|worker)-(\d+)$", host := socket.gethostname().partition(".")[0])):
        print(f"the hostname {host} does not end in -master-0 or -worker-N", file=sys.stderr, flush=True)
        return 1
    # A tenant's policy may add a master that was not asked for.
    masters = int(plan["master"] or named[1] == "master" or os.environ.get("MASTER_ADDR", "").endswith("-master-0"))
    if rank := int(named[2]) + (masters if named[1] == "worker" else 0):
        return Worker(folder, plan, rank).run()
    return Head(folder, plan, 0).run(plan["workers"] + masters - 1)
