"""How the groups of one job find each other: each worker has a port, and each group a rendezvous of its own."""

from collections.abc import Sequence

from nodeagent.agent.assignment import Assignment
from nodeagent.model.attempt import Endpoint, GroupAddress, Launch


def port_count(launch: Launch) -> int:
    return sum(bundle.workers for bundle in launch.bundles) + sum(map(launch.leads, launch.groups))


def hand_out(assignment: Assignment, ports: Sequence[int]) -> tuple[Endpoint, ...]:
    launch, free = assignment.launch, iter(ports)
    firsts = {span.first_rank for span in launch.spans}
    return tuple(
        Endpoint(rank, assignment.node.address, next(free), next(free) if rank in firsts else None)
        for bundle in launch.bundles
        for rank in bundle.ranks
    )


def variables(launch: Launch, addresses: Sequence[GroupAddress], own: Endpoint | None) -> dict[str, str]:
    """A job of one group has none of these."""
    env = {"NODEAGENT_PORT": str(own.port)} if own else {}
    for group, span, found in zip(launch.spec.groups, launch.spans, addresses, strict=False):
        values = {"SIZE": span.workers, "ADDR": found.address, "PORT": found.port, "ENDPOINTS": found.endpoints}
        prefix = f"NODEAGENT_GROUP_{group.name.upper().replace('-', '_')}"
        env |= {f"{prefix}_{name}": str(value) for name, value in values.items() if value}
    return env
