"""`join`: makes this host a node of a fleet."""

import os
import pwd
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.client import enrol
from nodeagent.errors import RefusedError
from nodeagent.gpus.simulated import Simulation
from nodeagent.home import host_name, user_name
from nodeagent.install import config_file, network, program, service
from nodeagent.install.places import Places
from nodeagent.install.plan import Step
from nodeagent.model.net import join_address
from nodeagent.statedir import write_atomically

_METRICS_PORT = 7704


@dataclass(frozen=True)
class Request:
    """What the flags said. A host that has joined before needs none of it."""

    coordinator: str | None = None
    token: str | None = None
    name: str | None = None
    address: str | None = None
    run_as: str | None = None
    gpus: str | None = None
    simulate: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def settings(self) -> config_file.Settings:
        keys = ("name", "address", "run_as", "gpus", "labels", "env")
        return {key: value for key in keys if (value := getattr(self, key))}


def plan(places: Places, request: Request) -> list[Step]:
    if places.system:
        program.check(program.parts())
    stored = config_file.stored(places, request.settings)
    _check_run_as(places, request.run_as)
    simulate = str(Simulation.parse(request.simulate)) if request.simulate else _simulation(places)

    if request.coordinator and request.token:
        steps = _enrolment(places, request.coordinator, request.token, request.settings, stored)
    elif request.token or stored is None:
        raise RefusedError("joining takes HOST:PORT and --token", hint="the line that `nodeagent init` printed")
    else:
        steps = []
    if simulate and simulate != _simulation(places):
        steps.append(Step(f"simulate a node of {simulate}", lambda: write_atomically(_simulated(places), simulate)))
    return [*steps, *service.steps(places, ("--simulate", simulate) if simulate else ())]


def shortcomings(places: Places) -> list[str]:
    missing = service.shortcomings(places)
    if not places.system:
        missing.append(f"without root, jobs are not isolated: all run as {user_name()}, and can read the node's key")
    if service.is_managed(places):
        if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
            missing.append("without cgroup v2, jobs' memory and CPU may not be limited; the agent's log will say")
    elif not (places.system and os.environ.get("NODEAGENT_CGROUPS")):
        missing.append("without a systemd service, jobs have no cgroups: nothing limits their memory or CPU")
    return [*missing, "CUDA_VISIBLE_DEVICES is not isolation: a job that changes it can use any GPU of its node"]


def _enrolment(
    places: Places, coordinator: str, token: str, asked: config_file.Settings, stored: config_file.Settings | None
) -> list[Step]:
    coordinator = enrol.check(coordinator, token).address
    settings = dict(_first_settings(places, asked, coordinator) if stored is None else stored)
    name = settings.get("name") or host_name()

    def get_certificate() -> None:
        places.state.path.mkdir(mode=0o711 if places.system else 0o700, parents=True, exist_ok=True)
        settings["coordinator"] = enrol.enrol(coordinator, token, name, places.state)
        config_file.stored(places, {"coordinator": settings["coordinator"]})  # It may name another address.

    steps = [Step(f"get a certificate for {name} from {coordinator}", get_certificate)]
    if stored is None:
        what = f"write {places.config}: {config_file.summary(settings)}"
        steps.append(Step(what, lambda: config_file.write(places, settings)))
    return steps


def _first_settings(places: Places, asked: config_file.Settings, coordinator: str) -> config_file.Settings:
    address = asked.get("address") or network.address_towards(coordinator)
    network.check_own(address)
    return {
        "name": host_name(),
        "address": address,
        "metrics_listen": join_address(address, _METRICS_PORT),
        "cache_dir": str(places.cache),
        **({"run_as": "submitter"} if places.system else {}),
        **asked,
    }


def _check_run_as(places: Places, run_as: str | None) -> None:
    if run_as is None:
        return
    if not places.system:
        raise RefusedError("only root can run jobs under other accounts", hint="sudo, or leave --run-as out")
    try:
        if run_as != "submitter" and pwd.getpwnam(run_as).pw_uid == 0:
            raise RefusedError("jobs never run as root", hint="--run-as submitter, or an ordinary account")
    except KeyError:
        raise RefusedError(f"this host has no account {run_as}", hint=f"useradd --create-home {run_as}") from None


def _simulated(places: Places) -> Path:
    return places.state.path / "simulate"


def _simulation(places: Places) -> str | None:
    return _simulated(places).read_text() if _simulated(places).exists() else None
