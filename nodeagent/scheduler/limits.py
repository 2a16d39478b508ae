"""Refuses what a user is not allowed."""

from dataclasses import replace

from nodeagent.errors import RefusedError
from nodeagent.model.limits import Limits
from nodeagent.model.spec import JobSpec
from nodeagent.model.units import counted, format_duration
from nodeagent.scheduler.floor import Floor
from nodeagent.scheduler.request import Demand


def within_limits(spec: JobSpec, user: str, limits: Limits, floor: Floor) -> JobSpec:
    """The spec with the time limit that it gets if it has none."""
    check_limits(user, limits, spec.priority, spec.time_limit)
    if limits.gpu_quota is not None and (gpus := floor.size(Demand.of(spec))) > limits.gpu_quota:
        raise RefusedError(
            f"the job needs {counted(gpus, 'GPU')}, and {user}'s quota is {limits.gpu_quota}", "ask an admin"
        )
    usual = min(filter(None, [limits.default_time, limits.max_time]), default=None)
    return spec if spec.time_limit else replace(spec, time_limit=usual)


def check_limits(user: str, limits: Limits, priority: int | None, time_limit: float | None) -> None:
    if priority is not None and limits.max_priority is not None and priority > limits.max_priority:
        message = f"the highest priority that {user} may give is {limits.max_priority}, not {priority}"
        raise RefusedError(message, hint=f"--priority {limits.max_priority}")
    if time_limit and limits.max_time and time_limit > limits.max_time:
        longest = format_duration(limits.max_time)
        message = f"the longest time limit that {user} may give is {longest}, not {format_duration(time_limit)}"
        raise RefusedError(message, hint="a shorter --time")
