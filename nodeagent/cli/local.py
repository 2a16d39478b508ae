"""The commands about the local fleet."""

import time
from typing import TYPE_CHECKING

import click

from nodeagent.cli.common import json_option, print_json, say
from nodeagent.errors import UnavailableError
from nodeagent.model.units import counted

if TYPE_CHECKING:
    from nodeagent.statedir import StateDir

_REJOIN_TIMEOUT = 30.0


@click.group()
def local() -> None:
    """A fleet on this machine, in the background."""


@local.command()
@click.option("--simulate", metavar="NxG[:PROFILE]", help="N nodes with G made-up GPUs each.")
@json_option
def up(simulate: str | None, as_json: bool) -> None:
    """Start the local fleet, or whichever of its daemons is missing."""
    from nodeagent.client.local import LocalFleet

    fleet = LocalFleet()
    layout = fleet.up(simulate)
    coordinator, agents = layout.coordinator(fleet.folder).state, layout.agents(fleet.folder)
    with fleet.client() as client:
        deadline = time.monotonic() + _REJOIN_TIMEOUT
        # Agents that outlived their coordinator find the new one by themselves.
        while away := {agent.name for agent in agents} - {n.name for n in client.nodes() if n.state != "unreachable"}:
            if time.monotonic() > deadline:
                raise UnavailableError(f"{min(away)} has not joined", hint=f"its log, under {fleet.folder}")
            time.sleep(0.05)
        count = len(client.gpus())
    if as_json:
        endpoints = coordinator.endpoints()
        print_json(
            {
                "coordinator": {**_described(coordinator), "url": endpoints and endpoints.url},
                "agents": [{"name": agent.name, **_described(agent.state)} for agent in agents],
            }
        )
        return
    found = counted(count, "simulated GPU" if layout.simulate else "GPU")
    click.echo(f"the local fleet is up: {counted(len(agents), 'node')}, {found}")
    if not count and not layout.simulate:
        say("this machine has no GPU; for made-up ones: nodeagent local down; nodeagent local up --simulate 2x4")


def _described(daemon: "StateDir") -> dict[str, object]:
    endpoints = daemon.endpoints()
    return {"pid": daemon.owner(), "metrics": endpoints and endpoints.metrics}


@local.command()
def down() -> None:
    """Cancel the local fleet's jobs, and stop its daemons."""
    from nodeagent.client.local import LocalFleet

    say("the local fleet is down" if LocalFleet().down(say) else "the local fleet is not up")


@local.command()
@click.argument("target", metavar="NODE:GPU")
@click.argument("kind")
def fault(target: str, kind: str) -> None:
    """Inject a fault into a simulated GPU.

    KIND is xid=N, lost, ecc, remap, foreign, display, hang, mismatch or clear.
    """
    from nodeagent.client.local import LocalFleet

    LocalFleet().fault(target, kind)
