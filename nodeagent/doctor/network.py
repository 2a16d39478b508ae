"""Whether this node can open a TCP connection to its peers, as a job's ranks must."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding
from nodeagent.model.units import counted

_CONNECT_SECONDS = 4.0  # long enough for a lost SYN to be sent again


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    if not (peers := subject.peers):
        return
    with ThreadPoolExecutor(len(peers)) as pool:
        errors = {name: error for name, error in zip(peers, pool.map(_dial, peers.values()), strict=True) if error}
    for name, error in errors.items():
        fix = f"allow TCP between the nodes in their firewalls, and check `address` under [agent] on {name}"
        yield check.failure(f"{subject.name} cannot reach {name} at {peers[name]}: {error}", fix)
    if not errors:
        yield check.ok(f"reaches {counted(len(peers), 'peer')}: {', '.join(peers)}")


def _dial(endpoint: str) -> str | None:
    """Return why no connection could be made. Nothing is sent on one that could."""
    host, _, port = endpoint.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except TimeoutError:
        return f"no answer within {_CONNECT_SECONDS:g} s"
    except OSError as error:
        return error.strerror or str(error)
    except ValueError:
        return "that is not ADDRESS:PORT"
    return None
