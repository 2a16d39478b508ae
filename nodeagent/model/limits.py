"""What admins allow each user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nodeagent.model import tables
from nodeagent.model.spec import MAX_PRIORITY, MAX_SECONDS
from nodeagent.model.tables import reads


def _time_limit(value: Any) -> float:
    if not 1 <= (seconds := tables.duration(value)) <= MAX_SECONDS:
        raise ValueError("between 1s and 366d")
    return seconds


@dataclass(frozen=True)
class Limits:
    """None is no limit."""

    gpu_quota: int | None = field(default=None, metadata=reads(tables.whole_number(0, 1_000_000)))
    max_priority: int | None = field(default=None, metadata=reads(tables.whole_number(-MAX_PRIORITY, MAX_PRIORITY)))
    default_time: float | None = field(default=None, metadata=reads(_time_limit))
    max_time: float | None = field(default=None, metadata=reads(_time_limit))


@dataclass(frozen=True)
class Policy:
    everyone: Limits = Limits()
    users: Mapping[str, Limits] = field(default_factory=dict)  # In place of `everyone`'s.

    def limits(self, user: str) -> Limits:
        return self.users.get(user, self.everyone)
