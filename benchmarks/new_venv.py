"""The first job with a new venv (numpy, pandas, torch), against `uv sync` alone and Ray's `runtime_env`.

Every turn starts with an empty uv cache, installs from a local folder of wheels, and compiles the bytecode.
"""

import importlib.util
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator

from benchmarks import harness
from benchmarks.harness import Bench, Missing, Row, timed, within
from benchmarks.harness.fleet import secure_fleet
from benchmarks.harness.ray_peer import REQUIREMENT, plain_ray
from benchmarks.harness.world import CLOCK, write_project
from tests.support import wheels

PACKAGES = ["numpy", "pandas", "torch"]
MORE_WHEELS = wheels.WHEELS / "benchmarks"


def prepare() -> None:
    if not any(MORE_WHEELS.glob("pandas-*.whl")):
        harness.run(sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", MORE_WHEELS, "pandas")


def run(bench: Bench) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        raise Missing("PyTorch, whose wheel is downloaded only where it is installed")
    cache, own_venv, rays_venv = (bench.folder / name for name in ("uv-cache", "venv", "ray"))
    os.environ |= {"UV_CACHE_DIR": str(cache), "UV_FIND_LINKS": f"{wheels.WHEELS},{MORE_WHEELS}"}
    # Ray starts each environment as a copy of its own venv, so that must not have the packages already.
    harness.run("uv", "venv", "--python", sys.executable, rays_venv)
    harness.run("uv", "pip", "install", "--python", rays_venv, "--compile-bytecode", REQUIREMENT, "uv")

    def forget() -> None:
        for folder in (cache, own_venv):
            shutil.rmtree(folder, ignore_errors=True)
        os.sync()  # Or this turn would pay for the last one's writes.

    with secure_fleet(bench.folder, nodes=1) as fleet:
        client, project = fleet.client, write_project(fleet.project, PACKAGES)

        def first_job() -> float:
            fleet.daemons.admin.prune_venvs()
            assert not client.venvs()
            forget()
            start = time.time()
            job = client.wait(client.submit(CLOCK, cwd=project))
            return float(b"".join(chunk.data for chunk in client.logs(job, rank=0))) - start

        def uv_sync() -> float:
            forget()
            env = {**os.environ, "UV_PROJECT_ENVIRONMENT": str(own_venv)}
            command = ["uv", "sync", "--compile-bytecode", "--python", sys.executable]
            return timed(lambda: harness.run(*command, cwd=project, env=env))

        def runtime_env() -> float:
            stamp, wanted = (
                bench.folder / "stamp",
                {"packages": PACKAGES, "uv_pip_install_options": ["--compile-bytecode"]},
            )
            with plain_ray(bench.folder, rays_venv / "bin") as ray:
                ray.start(nodes=1)
                forget()
                start = time.time()
                script = f"{' '.join(CLOCK)} > {stamp}; python -c 'import pandas'"
                ray.submit("--no-wait", "--runtime-env-json", json.dumps({"uv": wanted}), "--", "sh", "-c", script)
                ray.await_jobs()
                return float(stamp.read_text()) - start

        samples = bench.turns({"Client.submit": first_job, "uv sync": uv_sync}, rounds=3, warm_up=0)
        samples |= bench.turns({"ray job submit": runtime_env}, rounds=1, warm_up=0)
        yield Row("until the job runs, or uv exits", samples, within(1.1))
