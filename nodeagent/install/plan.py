"""Setting up is planned first and done after, so that a refusal changes nothing and a dry run tells the truth."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    what: str  # Reads well after "would".
    do: Callable[[], object]
