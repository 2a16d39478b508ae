import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import benchmarks
from benchmarks.harness import Bench, Missing, report
from benchmarks.harness.world import environment
from tests.support import seal, wheels

WORKS = sorted({each.name for each in pkgutil.iter_modules(benchmarks.__path__)} - {"__main__", "crowd", "harness"})


def measure(work: str, rounds: int | None) -> None:
    try:
        for row in importlib.import_module(f"benchmarks.{work}").run(Bench(Path.cwd(), rounds)):
            print(report.describe(row), flush=True)
    except Missing as missing:
        print(f"  not run: {missing}")


def measure_sealed(work: str, rounds: int | None) -> bool:
    """Says whether it ran without an error."""
    module = importlib.import_module(f"benchmarks.{work}")
    print(f"\n{work}: {(module.__doc__ or '').splitlines()[0]}", flush=True)
    if prepare := getattr(module, "prepare", None):
        prepare()
    prefix = seal.prefix() or sys.exit("this user cannot make the namespaces that the benchmarks run in")
    command = [*prefix, sys.executable, "-m", "benchmarks", work, "--inside", *([f"--rounds={rounds}"] * bool(rounds))]
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as folder:  # Short, for the sockets in it.
        env = environment(Path(folder)) | {seal.MARK: "1", "PYTHONPATH": str(wheels.REPO)}
        return subprocess.run(command, cwd=folder, env=env).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=benchmarks.__doc__.splitlines()[0])
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)}; by default, all")
    parser.add_argument("--rounds", type=int, metavar="N", help="for every row, in place of its own number")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"there is no work {min(unknown)!r}; there are {', '.join(WORKS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.inside and seal.is_sealed():
        del os.environ["PYTHONPATH"]  # It was only for this process.
        measure(options.works[0], options.rounds)
        return
    wheels.prepare()
    compileall.compile_dir(wheels.REPO / "nodeagent", quiet=1)  # As an install does.
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"{cores} cores, load {load:.1f}, Python {platform.python_version()}, Ray {wheels.RAY}, uv {version('uv')}")
    if failed := [work for work in options.works or WORKS if not measure_sealed(work, options.rounds)]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
