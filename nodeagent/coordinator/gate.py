"""Refuses the jobs and the agents that the core must never be given."""

from collections.abc import Mapping

from nodeagent.coordinator.core import Core
from nodeagent.errors import RefusedError
from nodeagent.model.node import Inventory, Observed
from nodeagent.model.spec import JobSpec, validate
from nodeagent.model.units import listed, natural_order
from nodeagent.scheduler.admission import admit
from nodeagent.scheduler.filters import suits_node
from nodeagent.scheduler.limits import within_limits


def check_job(core: Core, user: str, spec: JobSpec, secrets: Mapping[str, str]) -> JobSpec:
    """Refuses a job that could never run here; one that needs a GPU that is out of service waits for it.

    Returns the spec with the user's default time limit.
    """
    validate(spec, secrets)
    if spec.cluster and any(job.spec.cluster and job.spec.name == spec.name for job in core.jobs.values()):
        raise RefusedError(f"the cluster {spec.name} is already up", hint=f"nodeagent ray stop {spec.name}")
    floor = core.scheduler.floor
    if any(group.shape.gpus != 0 for group in spec.groups) and not any(host.gpus for host in floor.hosts.values()):
        blind = [node for node in core.members if node.inventory.problem and not node.inventory.gpus]
        if first := min(blind, key=lambda node: natural_order(node.name), default=None):
            raise RefusedError(f"the GPUs of {first.name} cannot be read: {first.inventory.problem}")
    if spec.terminal:
        _require_terminals(core, spec)
    admit(spec, floor)
    return within_limits(spec, user, core.settings.policy.limits(user), floor)


def check_newcomer(core: Core, newcomer: Observed) -> None:
    """Refuses an agent that would give a name, or a GPU, two owners. One may take over from its own dead connection."""
    name, uuids = newcomer.inventory.name, _present(newcomer.inventory)
    for node in core.nodes.values():
        if not node.connected or _same_agent(node.observed, newcomer):
            continue
        if node.name == name:
            raise RefusedError(f"an agent named {name} is already connected", hint="another --name")
        if shared := uuids & _present(node.inventory):
            raise RefusedError(f"{min(shared)} already belongs to {node.name}", hint="other --gpus for each agent")


def _require_terminals(core: Core, spec: JobSpec) -> None:
    def may_get_it(node: Inventory) -> bool:
        return any(suits_node(group.shape, node.name, node.labels) for group in spec.groups)

    if old := [node.name for node in core.members if not node.inventory.takes_visits and may_get_it(node.inventory)]:
        hint = "upgrade there, or choose other nodes with --on-node or --exclude-node"
        raise RefusedError(f"the agent on {listed(sorted(old, key=natural_order))} is too old for --tty", hint)


def _same_agent(one: Observed, other: Observed) -> bool:
    """The address too, since hosts that were cloned from one disk have the same state folder."""
    identities = {(each.agent, each.inventory.name, each.inventory.address) for each in (one, other)}
    return bool(one.agent) and len(identities) == 1


def _present(inventory: Inventory) -> set[str]:
    return {gpu.uuid for gpu in inventory.gpus}.difference(inventory.missing)
