"""`init`: makes this host a fleet's coordinator."""

import os
import pwd
import shutil
import subprocess
from dataclasses import dataclass

from nodeagent.client.client import Client
from nodeagent.client.locating import in_folder
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.install import config_file, network, program, service
from nodeagent.install.places import Places
from nodeagent.install.plan import Step
from nodeagent.model.net import is_loopback, join_address

ACCOUNT = "nodeagent"

_FIRST_PORT = 7700
_HIDDEN_BY_THE_UNIT = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


@dataclass(frozen=True)
class Invitations:
    """Command lines, each with a new token."""

    join: str
    login: str


def plan(places: Places, address: str | None, port: int | None, output_root: str | None) -> list[Step]:
    if places.system:
        program.check(program.parts(), _HIDDEN_BY_THE_UNIT if service.is_managed(places) else ())
    asked = {key: value for key, value in {"address": address, "output_root": output_root}.items() if value}
    stored = config_file.stored(places, asked)
    address = address or (stored or {}).get("address") or network.own_address()
    if stored and port:
        config_file.stored(places, _listeners(address, port))

    steps = []
    if places.system:
        if not _account():
            steps.append(Step(f"create the system account {ACCOUNT}", lambda: _create_account(places)))
        if not places.state.path.exists():
            steps.append(Step(f"create {places.state.path}", lambda: _create_state_folder(places)))
    if stored is None:
        settings = {"address": address, **_listeners(address, port or _FIRST_PORT), **asked}
        steps.append(Step(f"write {places.config}: {config_file.summary(settings)}", lambda: _write(places, settings)))
    return [*steps, *service.steps(places, account=ACCOUNT if places.system else None)]


def invite(places: Places, admin: str) -> Invitations:
    with Client(_locate=in_folder(places.state)) as client:
        join, login = client.create_token("join"), client.create_token("admin", user=admin)
    return Invitations(
        join=f"{'sudo ' if places.system else ''}nodeagent join {join.address} --token {join.token}",
        login=f"nodeagent login {login.address} --token {login.token}",
    )


def shortcomings(places: Places) -> list[str]:
    shared = "without root, the coordinator has no account of its own: whatever you run here can read the fleet's keys"
    return [*service.shortcomings(places), *([] if places.system else [shared])]


def _listeners(address: str, port: int) -> dict[str, str]:
    host = address if is_loopback(address) else "::" if ":" in address else "0.0.0.0"
    return {key: join_address(host, port + n) for n, key in enumerate(("listen", "agent_listen", "http_listen"))}


def _write(places: Places, settings: config_file.Settings) -> None:
    config_file.write(places, settings, pwd.getpwnam(ACCOUNT).pw_gid if places.system else None)


def _account() -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(ACCOUNT)
    except KeyError:
        return None


def _create_account(places: Places) -> None:
    if not (useradd := shutil.which("useradd", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")):
        raise RefusedError("this host has no useradd", hint=f"create the system account {ACCOUNT} yourself")
    flags = ["--system", "--user-group", "--no-create-home", f"--home-dir={places.state.path}", "--shell=/bin/false"]
    result = subprocess.run([useradd, *flags, ACCOUNT], capture_output=True, text=True)
    if result.returncode != 0:
        raise NodeagentError(f"cannot create the account {ACCOUNT}: {result.stderr.strip()}")


def _create_state_folder(places: Places) -> None:
    account = pwd.getpwnam(ACCOUNT)
    places.state.path.mkdir(mode=0o700, parents=True)
    os.chown(places.state.path, account.pw_uid, account.pw_gid)
