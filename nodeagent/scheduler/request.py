"""A job as the scheduler sees it: while it waits, and while it holds bundles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from nodeagent.model.spec import JobSpec, Shape
from nodeagent.scheduler.hosts import Resources


@dataclass(frozen=True, eq=False)
class Demand:
    """A gang's bundles. Equal demands are mostly one object, as they are looked up by the thousand."""

    shapes: tuple[Shape, ...]  # One for each worker group.
    hosts: tuple[int | None, ...]  # For each, the group that it is colocated with.

    @staticmethod
    def of(spec: JobSpec) -> "Demand":
        names = [group.name for group in spec.groups]
        hosts = tuple(None if group.colocate is None else names.index(group.colocate) for group in spec.groups)
        return _interned(tuple(group.shape for group in spec.groups), hosts)

    @staticmethod
    def of_shapes(*shapes: Shape) -> "Demand":
        return _interned(shapes, (None,) * len(shapes))

    @cached_property
    def own(self) -> tuple[tuple[int, Shape, Shape], ...]:
        """The groups that take room, the hardest to place first: the number, the shape, and the shape of one bundle."""
        groups = [(number, shape) for number, shape in enumerate(self.shapes) if self.hosts[number] is None]
        groups.sort(key=lambda group: _difficulty(group[1]), reverse=True)
        return tuple((number, shape, replace(shape, bundles=1, workers=None)) for number, shape in groups)


_interned = lru_cache(8192)(Demand)


def _difficulty(shape: Shape) -> tuple[bool, bool, float]:
    choosy = any((shape.gpu_model, shape.gpu_memory_bytes, shape.node_labels, shape.excluded_nodes))
    return bool(shape.only_nodes), choosy, math.inf if shape.gpus is None else shape.gpus


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    demand: Demand
    user: str = ""
    submitted_at: float = 0.0
    arrival: int = 0  # Rises from each submission to the next.
    time_limit: float | None = None
    grace: float = 0.0
    priority: int = 0
    preemptible: bool = False
    array: str | None = None  # With the next: how many of the jobs that name this array may run at once.
    max_running: int | None = None
    avoid: frozenset[str] = frozenset()  # Nodes that it takes only if it cannot start without them.
    venv: str = ""  # The same for a user's jobs that have the same venvs.

    @property
    def span(self) -> float:
        """The longest that it holds its bundles."""
        return math.inf if self.time_limit is None else self.time_limit + self.grace


@dataclass(frozen=True, slots=True)
class Holding:
    request: Request
    parts: Mapping[str, Resources]  # By node.
    since: float
    until: float  # At the latest.
    leaving: bool = False  # It is already being stopped.
    borrowed_from: str | None = None  # The job whose reserved GPUs it took, until that one can start.

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def gpus(self) -> int:
        return sum(len(part.gpus) for part in self.parts.values())
