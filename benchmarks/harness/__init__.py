"""What a work is written with."""

from benchmarks.harness.bench import Bench, Missing, columns, run, timed
from benchmarks.harness.rows import Row, Target, faster, under, within

__all__ = ["Bench", "Missing", "Row", "Target", "columns", "faster", "run", "timed", "under", "within"]
