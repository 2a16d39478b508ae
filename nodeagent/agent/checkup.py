"""The agent's answer to `nodeagent doctor --all`."""

from collections.abc import AsyncGenerator

from nodeagent.agent.assignment import NodeSettings
from nodeagent.config import AgentConfig
from nodeagent.doctor.checkup import examine
from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.node import DoctorQuery, Inventory, Piece


async def check_up(
    query: DoctorQuery, config: AgentConfig, node: NodeSettings, inventory: Inventory
) -> AsyncGenerator[Piece]:
    """The checks run in a child of the agent, and so meet the limits and mounts that its jobs do."""
    subject = Subject(
        node.name,
        folders=(node.state_dir, node.cache_dir),
        min_free_disk=config.min_free_disk,
        gpu_timeout=config.gpu_timeout,
        uv=node.build_settings.get("NODEAGENT_UV"),
        shared=node.run_as is not None,
        inventory=inventory,
        peers=query.peers,
    )
    for finding in await examine(subject):
        yield Piece(finding=finding)
    if script := config.health_script:
        check, fix = Check(node.name, "health"), f"see to what {script} reports; its next success resumes the node"
        yield Piece(
            finding=check.failure(inventory.unhealthy, fix) if inventory.unhealthy else check.ok(f"{script} passes")
        )
    yield Piece()
