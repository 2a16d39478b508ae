"""python -m tests.simulator [--schedules 100000 | --replay SEED]"""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulator.world import run


def outcome(seed):
    try:
        return run(seed), None
    except Exception as error:
        return 0, f"seed {seed}: {error!r}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator")
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="print every step of this one schedule")
    options = parser.parse_args()
    if options.replay is not None:
        run(options.replay, trace=print)
        return 0
    started, steps, failures = time.monotonic(), 0, 0
    with ProcessPoolExecutor(options.processes) as pool:
        for count, failure in pool.map(outcome, range(options.first, options.first + options.schedules), chunksize=50):
            steps += count
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{options.schedules} schedules, {steps} steps, {failures} failed, in {time.monotonic() - started:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
