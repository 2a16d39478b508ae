"""The resource limits that jobs inherit. Only the hard ones count, as a supervisor raises the soft ones."""

import resource
from collections.abc import Iterator

from nodeagent.doctor import infiniband
from nodeagent.doctor.subject import Check, Subject
from nodeagent.model.status import Finding
from nodeagent.model.units import format_size

MIN_OPEN_FILES = 8192


def examine(check: Check, subject: Subject) -> Iterator[Finding]:
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < MIN_OPEN_FILES:
        detail = f"the hard limit on open files is {files}, and Ray and NCCL can need {MIN_OPEN_FILES}"
        yield check.failure(detail, _raise("LimitNOFILE=1048576", "nofile=1048576"))
    else:
        yield check.ok(f"{files} open files")

    _, locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if locked == resource.RLIM_INFINITY:
        yield check.ok("unlimited locked memory")
    elif any(port.active for port in infiniband.ports()):
        detail = f"locked memory is limited to {format_size(locked)}, and NCCL over InfiniBand needs it unlimited"
        yield check.failure(detail, _raise("LimitMEMLOCK=infinity", "memlock=-1"))
    else:
        yield check.ok(f"{format_size(locked)} of locked memory, with no InfiniBand in use")


def _raise(systemd: str, docker: str) -> str:
    return f"{systemd} in the agent's unit, --ulimit {docker} for Docker, or /etc/security/limits.conf for a shell"
