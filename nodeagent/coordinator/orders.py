"""What each node is told to do. Part of the pure core."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import Node
from nodeagent.model.attempt import Goal, Launch, Order, Phase
from nodeagent.model.limits import Policy
from nodeagent.model.spec import JobSpec

_RENEWALS_PER_LEASE = 5
_MAX_HEARTBEAT = 10.0
_LEASE_MARGIN = 5.0  # Seconds for SIGKILL to take effect.
_CLOCK_DRIFT = 0.01


@dataclass(frozen=True)
class FleetSettings:
    env: Mapping[str, str] = field(default_factory=dict)
    output_root: str | None = None
    node_timeout: float = 20.0
    max_jobs_per_user: int = 10_000
    policy: Policy = field(default_factory=Policy)


def order_for(job: Job, node: Node, settings: FleetSettings, secrets: Mapping[str, str]) -> Order:
    attempt, spec = job.attempt, job.spec
    assert attempt is not None
    several = len(spec.groups) > 1
    if attempt.goal is not Goal.PREPARE:
        running = attempt.report_of(node.name).phase >= Phase.RUNNING
        knows_better = attempt.restored and running
        return Order(
            attempt.id,
            attempt.goal_for(node.name, spec.ray),
            master_address=attempt.master_address,
            master_port=attempt.first.port,
            time_limit=None if knows_better else spec.time_limit,
            lease_until=_lease_until(job, node),
            save_stacks=attempt.stalled,
            addresses=attempt.addresses if several and attempt.goal is Goal.RUN and not running else (),
        )
    launch = Launch(
        job_id=job.id,
        attempt=attempt.number,
        spec=spec if several else _for_any_agent(spec),
        bundles=tuple(attempt.nodes[node.name]),
        bundle_count=len(attempt.bundles),
        node_count=len(attempt.nodes),
        world_size=attempt.world_size,
        fleet_env=settings.env,
        output_root=settings.output_root,
        secrets=secrets,
        ray_token=job.ray_token,
        user=job.user,
        spans=attempt.spans if several else (),
    )
    return Order(attempt.id, attempt.goal, None if job.held else launch, attempt.resolution)


def renewed(order: Order, node: Node) -> Order:
    job = node.jobs.get(order.attempt_id)
    return replace(order, lease_until=_lease_until(job, node)) if job and order.lease_until else order


def heartbeat_for(node: Node) -> float | None:
    leases = [job.spec.lease for job in node.jobs.values() if job.spec.lease]
    return min(min(leases) / _RENEWALS_PER_LEASE, _MAX_HEARTBEAT) if leases else None


def certain_death(spec: JobSpec) -> float | None:
    """The seconds of a node's silence after which a leased attempt cannot be running there."""
    return (spec.lease + spec.grace) * (1 + _CLOCK_DRIFT) + _LEASE_MARGIN if spec.lease else None


def _for_any_agent(spec: JobSpec) -> JobSpec:
    """An older agent does not know that a group has variables of its own."""
    return replace(spec, env={**spec.env, **spec.group.env}) if spec.group.env else spec


def _lease_until(job: Job, node: Node) -> float | None:
    """From a moment before we last heard of the node, so the lease ends there before it does here."""
    return node.observed.clock + job.spec.lease if job.spec.lease else None
