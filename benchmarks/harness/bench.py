"""Taking turns, and the clock."""

import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Missing(Exception):
    """A program that is not installed here. The message names it."""


@dataclass(frozen=True)
class Bench:
    folder: Path  # Empty, and removed afterwards.
    rounds: int | None  # If the user chose them.

    def turns(self, sides: Mapping[str, Callable[[], T]], rounds: int, warm_up: int = 1) -> dict[str, list[T] | str]:
        """What each side returned in each round. The order alternates. A side that raises Missing gets the reason."""
        results: dict[str, list[T]] = {name: [] for name in sides}
        missing: dict[str, str] = {}
        for number in range(-warm_up, self.rounds or rounds):
            for name in [name for name in sides if name not in missing][:: -1 if number % 2 else 1]:
                try:
                    results[name].append(sides[name]())
                except Missing as reason:
                    missing[name] = str(reason)
        return {name: missing.get(name) or values[warm_up:] for name, values in results.items()}


def columns(samples: Mapping[str, Any]) -> list[dict[str, list[float] | str]]:
    """The samples of several rows, from turns that each returned a figure for every row."""
    count = len(next(values[0] for values in samples.values() if not isinstance(values, str)))
    return [
        {
            name: values if isinstance(values, str) else [each[row] for each in values]
            for name, values in samples.items()
        }
        for row in range(count)
    ]


def run(*command: object, **options: Any) -> str:
    """Its output. If it fails, the error shows why."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{done.args} exited with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
