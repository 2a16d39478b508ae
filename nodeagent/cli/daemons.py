"""The daemons, in the foreground. Flags override the config file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_PATH = click.Path(path_type=Path, readable=False)
_ABSOLUTE = click.Path(resolve_path=True, readable=False)


def _daemon_flags(command: F) -> F:
    for flag in (
        click.option("--lifeline-fd", type=int, hidden=True),
        click.option("--ready-fd", type=int, hidden=True),
        click.option("--listen", metavar="ADDRESS:PORT", help="Where to serve gRPC."),
        click.option("--state-dir", type=_PATH, metavar="DIR", help="By default, the local fleet's."),
        click.option("--config", type=_PATH, metavar="FILE", help="By default, the user's config.toml."),
    ):
        command = flag(command)
    return command


def _overridden(config: T, flags: dict[str, Any]) -> T:
    from nodeagent.model.options import as_flag
    from nodeagent.model.tables import read_values

    return replace(config, **read_values(type(config), flags, as_flag))  # type: ignore[type-var]


@click.command()
@_daemon_flags
@click.option(
    "--address", metavar="HOST", help="By which others reach it. This turns TLS on, which a port beyond loopback needs."
)
@click.option("--agent-listen", metavar="ADDRESS:PORT", help="Where agents connect.")
@click.option("--http-listen", metavar="ADDRESS:PORT", help="For /metrics and Ray's Jobs API.")
@click.option("--output-root", type=_ABSOLUTE, metavar="DIR", help="Storage that all nodes share, for jobs' outputs.")
def coordinator(
    config: Path | None, state_dir: Path | None, ready_fd: int | None, lifeline_fd: int | None, **flags: Any
) -> None:
    """Run the coordinator."""
    import asyncio

    from nodeagent.config import load_config
    from nodeagent.coordinator.main import run
    from nodeagent.home import Home
    from nodeagent.statedir import StateDir

    settings = _overridden(load_config(config).coordinator, flags)
    if lifeline_fd is not None:  # Any number of embedded fleets run beside the one whose ports the config names.
        settings = replace(settings, address=None, listen=None, agent_listen=None, http_listen=None)
    state = StateDir(state_dir or Home.current().local_fleet / "coordinator")
    asyncio.run(run(settings, state, ready_fd, lifeline_fd))


@click.command()
@_daemon_flags
@click.option("--metrics-listen", metavar="ADDRESS:PORT", help="Where to serve /metrics.")
@click.option("--name", metavar="NAME", help="The node's name. By default, the host's.")
@click.option("--address", metavar="IP", help="Where other nodes' workers reach this node's.")
@click.option("--coordinator", metavar="ADDRESS:PORT", help="Its port for agents. By default, the local fleet's.")
@click.option("--token-file", type=_ABSOLUTE, metavar="FILE", help="`agent-token` in the coordinator's state folder.")
@click.option("--cache-dir", type=_ABSOLUTE, metavar="DIR", help="For venvs and jobs' caches.")
@click.option("--gpus", metavar="LIST", help="Manage only these, by index or UUID, as in CUDA_VISIBLE_DEVICES.")
@click.option("--simulate", metavar="NxG[:PROFILE]", help="Be one node of such a fleet, with G made-up GPUs.")
@click.option("--coordinator-dir", type=_PATH, hidden=True)
def agent(
    config: Path | None,
    state_dir: Path | None,
    simulate: str | None,
    coordinator_dir: Path | None,
    ready_fd: int | None,
    lifeline_fd: int | None,
    **flags: Any,
) -> None:
    """Run this node's agent."""
    import asyncio

    from nodeagent.agent.main import run
    from nodeagent.config import load_config
    from nodeagent.gpus.simulated import Simulation
    from nodeagent.home import Home, host_name
    from nodeagent.statedir import StateDir

    simulation = None if simulate is None else Simulation.parse(simulate)
    stored = load_config(config).agent
    if coordinator_dir is not None:  # Part of a local or embedded fleet, whatever other one the config names.
        gpus = None if simulation else stored.gpus
        stored = replace(stored, listen=None, metrics_listen=None, coordinator=None, token_file=None, gpus=gpus)
    settings = _overridden(stored, flags)
    local = Home.current().local_fleet
    state = StateDir(state_dir or local / "agents" / (settings.name or host_name()))
    asyncio.run(
        run(settings, state, simulation, StateDir(coordinator_dir or local / "coordinator"), ready_fd, lifeline_fd)
    )


COMMANDS = (coordinator, agent)
