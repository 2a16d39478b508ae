"""Gets a host its certificate."""

from contextlib import closing
from typing import Any

from nodeagent.client.connection import Connection
from nodeagent.client.locating import read_address, read_token
from nodeagent.errors import RefusedError
from nodeagent.statedir import StateDir, write_atomically
from nodeagent.wire.channel import Target
from nodeagent.wire.tls import REVOKED_KEY, certificate_request, fetch_ca, new_key
from nodeagent.wire.v1 import coordinator_pb2 as pb


def check(address: str, token: str) -> Target:
    """Raises unless the fleet that made the token answers there. It does not say whether the token is still good."""
    address, token = read_address(address, "the coordinator's address"), read_token(token, "the token")
    return Target(address, token, fetch_ca(address, token))


def enrol(address: str, token: str, name: str, state: StateDir) -> str:
    """Returns where the agent is to connect. The key is made here, never leaves, and is kept until it is revoked."""
    target = check(address, token)
    assert target.ca is not None
    ca_file, key_file = state.tls / "ca.pem", state.tls / "node.key"
    if ca_file.exists() and ca_file.read_text() != target.ca:
        raise RefusedError("this host has joined another fleet", hint=f"stop its agent and remove {state.tls}")
    state.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    state.tls.mkdir(mode=0o700, exist_ok=True)

    def join(*, with_a_new_key: bool) -> Any:
        if with_a_new_key:
            write_atomically(key_file, new_key(), durable=True)
        request = pb.JoinNodeRequest(name=name, certificate_request=certificate_request(key_file.read_text()))
        with closing(Connection(lambda: target, lambda sentence: None)) as connection:
            return connection.call("JoinNode", lambda: request)

    try:
        joined = join(with_a_new_key=not key_file.exists())
    except RefusedError as error:
        if error.message != REVOKED_KEY:
            raise
        joined = join(with_a_new_key=True)
    write_atomically(ca_file, target.ca, durable=True)
    write_atomically(state.tls / "node.pem", joined.certificate, durable=True)
    return f"{target.address.rpartition(':')[0]}:{joined.port}"
