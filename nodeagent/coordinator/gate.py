"""Refuses the jobs and the agents that the core must never be given."""

from collections.abc import Mapping
from dataclasses import replace

from nodeagent.coordinator.core import Core
from nodeagent.errors import RefusedError
from nodeagent.model.node import Inventory, Observed
from nodeagent.model.spec import JobSpec, validate
from nodeagent.model.units import natural_order
from nodeagent.scheduler.admission import admit


def check_job(core: Core, spec: JobSpec, secrets: Mapping[str, str]) -> None:
    """Refuses a job that could never run here. One that needs a GPU that is out of service waits for it."""
    validate(spec, secrets)
    if spec.cluster and any(job.spec.cluster and job.spec.name == spec.name for job in core.jobs.values()):
        raise RefusedError(f"the cluster {spec.name} is already up", hint=f"nodeagent ray stop {spec.name}")
    nodes = sorted(core.members, key=lambda node: natural_order(node.name))
    rooms = [replace(node.room(), out=frozenset()) for node in nodes]
    blind = [node for node in nodes if node.inventory.problem and not node.inventory.gpus]
    if blind and spec.group.shape.gpus != 0 and not any(room.total.gpus for room in rooms):
        raise RefusedError(f"the GPUs of {blind[0].name} cannot be read: {blind[0].inventory.problem}")
    admit(spec.group.shape, rooms)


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


def _same_agent(one: Observed, other: Observed) -> bool:
    """The address too, since hosts that were cloned from one disk have the same state folder."""
    identities = {(each.agent, each.inventory.name, each.inventory.address) for each in (one, other)}
    return bool(one.agent) and len(identities) == 1


def _present(inventory: Inventory) -> set[str]:
    return {gpu.uuid for gpu in inventory.gpus}.difference(inventory.missing)
