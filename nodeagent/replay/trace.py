"""A trace of jobs, from its file."""

import math
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent.errors import RefusedError
from nodeagent.gpus.simulated import Simulation
from nodeagent.model.units import counted
from nodeagent.replay.numbers import decimal_mark, parse_number
from nodeagent.replay.sheet import Row, Sheet, read_sheet
from nodeagent.scheduler.replay import TraceJob

UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}
MAX_NUMBER = 1e10  # Room for a Unix time.
_NO_LIMIT = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null", "inf", "unlimited")


class Fleet(Simulation):
    max_nodes = 10_000  # These are no processes.


@dataclass(frozen=True)
class Trace:
    path: Path
    jobs: tuple[TraceJob, ...]  # By arrival, in seconds since the first. Those of one moment keep the file's order.
    lines: tuple[int, ...]  # Where each of them is in the file.
    without_gpus: int  # How many rows were left out for that.

    def check_fits(self, fleet: Fleet) -> None:
        if not fleet.gpus:
            raise RefusedError("nodes without GPUs can run no trace", f"--simulate {fleet.nodes}x8")
        capacity = fleet.nodes * fleet.gpus
        too_large = [(job.gpus, line) for job, line in zip(self.jobs, self.lines, strict=True) if job.gpus > capacity]
        if not too_large:
            return
        gpus, line = max(too_large, key=lambda each: each[0])
        others = f"; {counted(len(too_large) - 1, 'other job')} cannot fit either" if len(too_large) > 1 else ""
        nodes = math.ceil(gpus / fleet.gpus)
        raise RefusedError(
            f"{self.path}, line {line}: the job needs {gpus} GPUs, and the fleet has {capacity}{others}",
            f"--simulate {nodes}x{fleet.gpus}" if nodes <= fleet.max_nodes else "leave that job out",
        )


def read_trace(path: Path, unit: str) -> Trace:
    try:
        sheet = read_sheet(path, required=("submit", "duration", "gpus"), optional=("time_limit", "user"))
    except OSError as error:
        raise RefusedError(f"cannot read {path}: {error.strerror}") from None
    reader = _JobReader(sheet, UNIT_SECONDS[unit])
    listed = [(reader.job(row), row.line) for row in sheet.rows]
    kept = sorted((each for each in listed if each[0].gpus), key=lambda each: each[0].submit)
    if not kept:
        raise RefusedError(f"{path} has no job that uses a GPU")
    origin = kept[0][0].submit
    jobs = tuple(replace(job, submit=job.submit - origin) for job, _ in kept)
    return Trace(path, jobs, tuple(line for _, line in kept), without_gpus=len(listed) - len(kept))


class _JobReader:
    def __init__(self, sheet: Sheet, unit_seconds: int) -> None:
        self._sheet, self._unit_seconds = sheet, unit_seconds
        self._mark = decimal_mark(cell for row in sheet.rows for name, cell in row.cells.items() if name != "user")
        self._users: dict[str, str] = {}  # The first spelling of each.

    def job(self, row: Row) -> TraceJob:
        submit, duration, gpus = self._seconds(row, "submit"), self._seconds(row, "duration"), self._number(row, "gpus")
        if not gpus.is_integer():
            raise self._sheet.refusal(row, "gpus", "is not a whole number")
        limit = None if row.cells.get("time_limit", "").lower() in _NO_LIMIT else self._seconds(row, "time_limit")
        if limit == 0 < duration:
            raise self._sheet.refusal(row, "time_limit", "leaves the job no time", "an empty cell for no limit")
        return TraceJob(submit, duration, int(gpus), limit, self._user(row.cells.get("user", "")))

    def _user(self, name: str) -> str:
        return self._users.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)

    def _seconds(self, row: Row, name: str) -> float:
        # Rounded, or a job submitted at 0.1 hours that takes 0.2 would end a hair after one arrives at 0.3.
        return round(self._number(row, name) * self._unit_seconds, 6)

    def _number(self, row: Row, name: str) -> float:
        cell, mark = row.cells[name], self._mark
        if mark is None and "," not in cell and self._sheet.delimiter != ";":
            mark = "."  # 1.234 is in doubt only where semicolons suggest decimal commas.
        try:
            number = parse_number(cell, mark)
        except ValueError as problem:
            raise self._sheet.refusal(row, name, str(problem), "plain numbers, such as 1500 or 2.5") from None
        if not 0 <= number <= MAX_NUMBER:
            raise self._sheet.refusal(row, name, f"is not between 0 and {MAX_NUMBER:,.0f}")
        return number
