"""Whether the InfiniBand ports are up."""

from collections.abc import Iterator

from nodeagent.doctor import infiniband
from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding

_UNMANAGED = ("INIT", "ARMED")  # the link is up, and no subnet manager has finished with it


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    ports = infiniband.ports()
    active = sum(port.active for port in ports)
    if active or not ports:
        yield check.ok(f"{active} of {len(ports)} ports are active" if ports else "no adapters")
    for port in (port for port in ports if not port.active):
        detail = f"{port.device} port {port.port} is {port.state}"
        if port.state in _UNMANAGED:
            yield check.failure(detail, "start a subnet manager: opensm, or the switch's own")
        else:
            judge = check.warning if active else check.failure  # many hosts have a spare port with no cable
            yield judge(detail, f"if it is meant to be in use, check its cable and switch port: ibstat {port.device}")
