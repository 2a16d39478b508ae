"""A result, and what it should come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Target:
    limit: float
    is_ratio: bool  # Of our median to the first peer's. Otherwise it is our median itself.


def within(ratio: float) -> Target:
    return Target(ratio, is_ratio=True)


def faster(times: float = 1) -> Target:
    return within(1 / times)


def under(limit: float) -> Target:
    return Target(limit, is_ratio=False)


@dataclass(frozen=True)
class Row:
    """`samples` is by side, ours first. Less is better. A peer that is missing has the reason in place of samples."""

    label: str
    samples: Mapping[str, Sequence[float] | str]
    target: Target | None = None
    unit: str = "s"

    @property
    def medians(self) -> list[float | None]:
        return [None if isinstance(values, str) else median(values) for values in self.samples.values()]

    @property
    def is_met(self) -> bool | None:
        """None if there is no target, or no peer to hold it against."""
        ours, theirs, *_ = *self.medians, None
        if self.target is None or ours is None:
            return None
        if not self.target.is_ratio:
            return ours <= self.target.limit
        return None if theirs is None else ours <= self.target.limit * theirs
