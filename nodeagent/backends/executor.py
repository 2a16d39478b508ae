"""What every backend does, in the same words. `tests/backends/contract.py` holds each of them to it."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nodeagent.backends.work import Kind, Work
from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.model.status import JobState

DASHBOARD_PORT = 8265
EXIT_TIMED_OUT = 124
EXIT_CANCELLED = 143
MASK = "***"


@dataclass(frozen=True)
class RayStatus:
    """A job or a cluster, on any backend.

    It is queued until it has machines, and preparing while images, code, the venv, the pre-Ray commands and Ray come
    up. A job is running once its command is, and a cluster once the head and every worker have joined.

    `exit_code` is None until the end. Then it is the command's, or that of a failed `Work.prepare`; EXIT_TIMED_OUT
    (failed) at the time limit; EXIT_CANCELLED after `stop`; and 1 for a failure that has no code of its own.
    """

    id: str  # The backend's own. It differs between two that had the same name.
    name: str  # As the user gave it.
    kind: Kind
    state: JobState
    reason: str  # A sentence, never empty: why it waits, or why it ended.
    exit_code: int | None = None
    user: str | None = None
    attempt: int | None = None
    submitted_at: float | None = None


class Executor(ABC):
    """A place where Ray runs, and the size of the clusters that it makes there.

    The constructor checks its arguments, and contacts nothing. All state lives in the backend, so that an executor in
    another process sees the same. Jobs and clusters have separate names, and a name means the latest that had it.

    Methods raise NotFoundError (see `not_found`) for an unknown name; UnknownCallerError or DeniedError for bad
    credentials; RefusedError for whatever else can never work; UnavailableError once a backend has stayed out of
    reach; and no library's own errors.
    """

    @abstractmethod
    def plan(self, work: Work) -> list[dict[str, Any]]:
        """The resources or requests that `start` would send, as JSON's types, with MASK for each secret's value.

        It refuses the same input as `start`, and needs no credentials, no network and no cluster.
        """

    @abstractmethod
    def start(self, work: Work) -> RayStatus:
        """Sends `work`, and returns once it needs nothing more from this process, which may be before it runs.

        It raises `in_use` while one of that kind and name has not ended, and replaces one that has. For a job on an
        existing cluster, it raises `not_found` if there is none, and RefusedError if that is not running.
        """

    @abstractmethod
    def status(self, kind: Kind, name: str) -> RayStatus:
        """One that has ended keeps its status and its logs, except for a stopped cluster, which is not found."""

    @abstractmethod
    def watch(self, kind: Kind, name: str, timeout: float | None = None) -> Iterator[RayStatus]:
        """The status now and after each change, up to and including one that has ended.

        One that is deleted meanwhile ends as cancelled. After `timeout` seconds in all this raises the built-in
        TimeoutError, and stops nothing.
        """

    @abstractmethod
    def logs(self, kind: Kind, name: str, follow: bool = False) -> Iterator[str]:
        """The output from its start, in pieces of any size: the command's, and that of a failed `Work.prepare`.

        Without `follow`, what there is so far, which may be nothing. With it, all until the end, however far off.
        """

    @abstractmethod
    def stop(self, kind: Kind, name: str) -> None:
        """Ends it, and returns once its processes are gone.

        A job is then cancelled, unless it had ended already, and an existing cluster that it ran on stays up. A cluster
        that had not ended is then not found.
        """

    @abstractmethod
    def list_all(self) -> list[RayStatus]:
        """Every job and cluster that `status` would find, oldest first."""

    @abstractmethod
    def connect(self, kind: Kind, name: str, port: int) -> socket.socket:
        """A new, blocking stream to `port` of the head, as it is now. DASHBOARD_PORT always means Ray's dashboard.

        The caller closes it, which frees whatever carries it. It may be one end of a `socket.socketpair()`. Many
        threads call this at once. It raises UnavailableError while there is no head to reach.
        """

    def token(self, kind: Kind, name: str) -> str | None:
        """The token that the cluster's Ray asks of its callers, if it asks for one."""
        return None

    def resized(self, *, nodes: int | None = None, gpus_per_node: int | None = None) -> "Executor":
        """A copy whose clusters have that many machines with GPUs, and GPUs on each. None keeps what this one has."""
        raise RefusedError(f"{type(self).__name__} cannot honour {'--gpus-per-node' if nodes is None else '--nodes'}")


def not_found(kind: Kind, name: str) -> NotFoundError:
    return NotFoundError(f"there is no {kind} named {name}")


def in_use(kind: Kind, name: str) -> RefusedError:
    return RefusedError(f"a {kind} named {name} already exists, and has not ended", "stop it, or choose another name")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the imports of a backend's own libraries."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this backend needs the package {str(error.name).partition('.')[0]}, which is not installed"
        raise RefusedError(message, f"pip install 'nodeagent[{extra}]'") from None
