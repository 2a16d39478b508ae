"""Ray as a peer: plain `ray start`, with its defaults but for the ports that two nodes on one host cannot share."""

import json
import os
import secrets
import shutil
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.harness.bench import run
from benchmarks.harness.world import SCRIPTS
from tests.support import wheels
from tests.support.waiting import until

REQUIREMENT = f"ray[default]=={wheels.RAY}"
_HEAD = "127.0.0.2:6379"
_DASHBOARD = "http://127.0.0.2:8265"
_MARK = "BENCHMARK_RAY_NODE"


class PlainRay:
    def __init__(self, folder: Path, scripts: Path) -> None:
        self._folder, self._ray = folder, scripts / "ray"
        self.env = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.env["PATH"] = f"{scripts}:{self.env['PATH']}"
        self.driver_env = self.env | {"RAY_ADDRESS": _HEAD}

    def start(self, nodes: int = 2, gpus: int = 4) -> None:
        """The head, and then each other node."""
        head = ["--head", f"--temp-dir={self._folder}", "--dashboard-host=127.0.0.2"]
        for number in range(nodes):
            role = [f"--address={_HEAD}"] if number else head
            node = [f"--node-ip-address=127.0.0.{number + 2}", f"--num-gpus={gpus}", "--disable-usage-stats"]
            ports = [f"--dashboard-agent-listen-port={52365 + number}", "--min-worker-port=0", "--max-worker-port=0"]
            run(self._ray, "start", *role, *node, *ports, env=self.env | {_MARK: str(number)})

    def submit(self, *arguments: object) -> str:
        return run(self._ray, "job", "submit", f"--address={_DASHBOARD}", *arguments, env=self.env)

    def await_jobs(self) -> None:
        """Until every submitted job has succeeded."""
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}

        def all_done() -> bool:
            with urllib.request.urlopen(urllib.request.Request(f"{_DASHBOARD}/api/jobs/", headers=headers)) as reply:
                jobs = [job for job in json.load(reply) if job["status"] != "SUCCEEDED"]
            assert all(job["status"] in ("PENDING", "RUNNING") for job in jobs), jobs
            return not jobs

        until(all_done, timeout=600)

    def processes(self, node: int | None = None) -> list[psutil.Process]:
        """`ray start` leaves them to init, so they are known by what they inherited."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                mark = process.environ().get(_MARK)
                if mark is not None and node in (None, int(mark)):
                    found += [process, *process.children(recursive=True)]  # A new title overwrites the variables.
        return list(set(found))


@contextmanager
def plain_ray(folder: Path, scripts: Path = SCRIPTS) -> Iterator[PlainRay]:
    """Not yet started. `scripts` is the folder of its `ray` command."""
    temp = Path(tempfile.mkdtemp(prefix="", dir=folder))
    ray = PlainRay(temp, scripts)
    try:
        yield ray
    finally:
        for process in (processes := ray.processes()):
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes)
        shutil.rmtree(temp, ignore_errors=True)
