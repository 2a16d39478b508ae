"""Keeps a daemon running by the best means that the host and the user have."""

from collections.abc import Sequence

from nodeagent.client import daemons
from nodeagent.install import program, systemd
from nodeagent.install.places import Places
from nodeagent.install.plan import Step


def is_managed(places: Places) -> bool:
    return places.system and systemd.is_running()


def steps(places: Places, flags: Sequence[str] = (), account: str | None = None) -> list[Step]:
    """A daemon that is running is restarted. That costs its jobs nothing, and applies a new config or release."""
    if is_managed(places):
        return systemd.steps(places, flags)
    name = f"the {places.role}"
    daemon = daemons.Daemon(name, places.state, (*places.arguments, *flags), places.log, account, program.command())
    what = f"{'restart' if places.state.owner() else 'start'} {name} in the background, with its log in {places.log}"
    return [Step(what, lambda: daemons.restart(daemon))]


def shortcomings(places: Places) -> list[str]:
    if is_managed(places):
        return []
    lack = "systemd" if places.system else "root"
    pid = f" (pid {owner})" if (owner := places.state.owner()) else ""
    return [f"without {lack}, nothing starts the {places.role}{pid} after a crash or a reboot; repeat this command"]
