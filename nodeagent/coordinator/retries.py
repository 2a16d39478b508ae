"""Whether a failed attempt is followed by another, when, and where."""

from collections.abc import Sequence

from nodeagent.coordinator.attempt import Attempt
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import Failure

MAX_BACKOFF = 300.0

# The failures that are not the job's own.
_FAULTS = frozenset(
    {"gpu_fault", "host_rebooted", "node_lost", "node_forgotten", "lease_expired", "drained"}
    | {"supervisor_killed", "supervisor_failed", "stopped_by_agent", "state_lost", "no_ports"}
)
_FINAL = "time_limit"


def is_fault(failure: Failure | None) -> bool:
    return failure is not None and failure.code in _FAULTS


def explains(later: Failure, first: Failure) -> bool:
    """Workers often die of a fault, or of a peer's time limit, before that itself is known."""
    return (is_fault(later) or later.code == _FINAL) and not is_fault(first) and first.code != _FINAL


def backoff(spec: JobSpec, past: Sequence[Attempt], failure: Failure) -> float | None:
    """The seconds until the next attempt, or None if there is to be none. The first after a fault does not wait."""
    fault = is_fault(failure)
    used = sum(is_fault(attempt.failure) == fault for attempt in past if not attempt.preempted)
    if failure.code == _FINAL or used >= (spec.fault_retries if fault else spec.retries):
        return None
    return min(2.0**used - fault, MAX_BACKOFF)


def suspects(past: Sequence[Attempt]) -> frozenset[str]:
    """The nodes that a retry takes only if it cannot start without them."""
    return frozenset(attempt.failure.node for attempt in past if attempt.failure and is_fault(attempt.failure))
