"""Which fleet a command is for."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nodeagent.errors import RefusedError, UnavailableError
from nodeagent.home import Home
from nodeagent.model import codec
from nodeagent.model.net import endpoint, is_loopback
from nodeagent.statedir import StateDir, write_atomically
from nodeagent.wire.channel import Target
from nodeagent.wire.tls import fetch_ca, is_pinned

# It raises UnavailableError if there is no point in waiting for the coordinator.
Locate = Callable[[], Target]

SYSTEM_COORDINATOR = Path("/var/lib/nodeagent/coordinator")


def default_fleet() -> Locate:
    if target := _from_variables() or login():
        return lambda: target
    return in_folder(_running_here() or local_coordinator())


def fleet_is_up() -> bool:
    return bool(os.environ.get("NODEAGENT_COORDINATOR") or login() or _running_here())


def local_coordinator() -> StateDir:
    return StateDir(Home.current().local_fleet / "coordinator")


def in_folder(state: StateDir) -> Locate:
    def locate() -> Target:
        if (endpoints := state.endpoints()) is None:
            raise UnavailableError("no fleet is up", hint="nodeagent local up, or nodeagent login")
        ca = state.tls / "ca.pem"
        return Target(endpoints.grpc, _owners_token(state), ca.read_text() if ca.exists() else None)

    return locate


def verified(address: str, token: str) -> Target:
    """A token never goes beyond loopback in the clear."""
    if is_loopback(address) and not is_pinned(token):
        return Target(address, token)
    return Target(address, token, fetch_ca(address, token))


def login() -> Target | None:
    path = Home.current().login_file
    try:
        return codec.loads(Target, path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise RefusedError(f"{path} is damaged", hint="nodeagent login") from None


def save_login(target: Target) -> None:
    path = Home.current().login_file
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, codec.dumps(target), durable=True)


def read_address(text: str, source: str) -> str:
    try:
        return endpoint(text)
    except ValueError as error:
        raise RefusedError(f"{source} must be {error}, not {text!r:.80}") from None


def read_token(text: str, source: str) -> str:
    token = "".join(text.replace("\ufeff", "").split())  # A terminal or a mail may have wrapped it.
    if not (token.isascii() and token.isalnum()):
        raise RefusedError(f"{source} does not hold a token", hint="one from an admin: nodeagent token create")
    return token


def _owners_token(state: StateDir) -> str:
    """Root reads this in another account's folder, so it follows no link there, and makes no file."""
    with open(os.open(state.path / "token", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        return read_token(file.read(4096), str(state.path / "token"))


def _from_variables() -> Target | None:
    if not (address := os.environ.get("NODEAGENT_COORDINATOR")):
        return None
    address = read_address(address, "NODEAGENT_COORDINATOR")
    return verified(address, read_token(os.environ.get("NODEAGENT_TOKEN", ""), "NODEAGENT_TOKEN"))


def _running_here() -> StateDir | None:
    """The local fleet's coordinator, or else an installed one whose folder this user may read."""
    folders = [local_coordinator().path, Home.current().state / "installed" / "coordinator"]
    folders += [] if os.environ.get("NODEAGENT_HOME") else [SYSTEM_COORDINATOR]
    for state in map(StateDir, folders):
        with suppress(PermissionError):
            if state.owner() is not None:
                return state
    return None
