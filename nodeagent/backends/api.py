"""Ray jobs and clusters by name, on whichever backend their executor stands for."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal, overload

from nodeagent.backends.describe import StrPath, describe
from nodeagent.backends.executor import DASHBOARD_PORT, Executor, RayStatus
from nodeagent.backends.runtime_env import Source
from nodeagent.backends.work import Kind, require_name
from nodeagent.client.forwarding import PortForward
from nodeagent.errors import NodeagentError, NotFoundError, RefusedError
from nodeagent.model.status import JobState

Plan = list[dict[str, Any]]


class _Named:
    """It holds no state of the backend's, so one that is made later with the same name finds the same thing."""

    _kind: ClassVar[Kind]

    def __init__(self, name: str, executor: Executor) -> None:
        require_name(name)
        if not isinstance(executor, Executor):
            kinds = "a FleetExecutor, a KubeRayExecutor or a DGXCloudExecutor"
            raise RefusedError(f"the executor must be {kinds}, not {type(executor).__name__}")
        self.name, self.executor = name, executor

    def status(self) -> RayStatus:
        return self.executor.status(self._kind, self.name)

    def logs(self, follow: bool = False, *, display: bool = True) -> str:
        """Prints and returns the output so far or, with `follow`, all of it until the end."""
        pieces = []
        for piece in self.executor.logs(self._kind, self.name, follow):
            pieces.append(piece)
            if display:
                print(piece, end="", flush=True)
        return "".join(pieces)


class RayCluster(_Named):
    """A Ray cluster that stays up until it is stopped."""

    _kind = Kind.CLUSTER

    def __init__(self, name: str, executor: Executor) -> None:
        super().__init__(name, executor)
        self._forwards: list[PortForward] = []

    @overload
    def start(
        self,
        *,
        timeout: float | None = ...,
        pre_ray_start_commands: Sequence[str] | None = ...,
        workdir: StrPath | None = ...,
        dryrun: Literal[False] = ...,
    ) -> RayStatus: ...
    @overload
    def start(
        self,
        *,
        timeout: float | None = ...,
        pre_ray_start_commands: Sequence[str] | None = ...,
        workdir: StrPath | None = ...,
        dryrun: Literal[True],
    ) -> Plan: ...
    def start(
        self,
        *,
        timeout: float | None = 1000,
        pre_ray_start_commands: Sequence[str] | None = None,
        workdir: StrPath | None = None,
        dryrun: bool = False,
    ) -> RayStatus | Plan:
        """Returns once the head and every worker are up, in the venv of `workdir` if there is one.

        After `timeout` seconds this raises TimeoutError, with the reason, and the cluster goes on starting.
        """
        timeout = _seconds(timeout)
        work = describe(Kind.CLUSTER, self.name, "", workdir, pre_ray_start_commands=pre_ray_start_commands)
        if dryrun:
            return self.executor.plan(work)
        status = self.executor.start(work)
        with suppress(TimeoutError):
            for status in self.executor.watch(Kind.CLUSTER, self.name, timeout):
                if status.state is JobState.RUNNING:
                    return status
                if status.state.ended:
                    raise NodeagentError(f"the cluster {self.name} did not start: {status.reason}", "its logs()")
        raise TimeoutError(f"the cluster {self.name} is still {status.state} after {timeout}s: {status.reason}")

    def port_forward(
        self, port: int = DASHBOARD_PORT, target_port: int = DASHBOARD_PORT, wait: bool = False
    ) -> PortForward:
        """Leads `port` of 127.0.0.1, or a free one for 0, to `target_port` of the head.

        It lasts until it is closed, or `stop` is called. With `wait`, this returns only then, or on Ctrl-C.
        """
        for argument, value, least in (("port", port, 0), ("target_port", target_port, 1)):
            if type(value) is not int or not least <= value <= 65535:
                raise RefusedError(f"{argument} must be a whole number from {least} to 65535, not {value!r:.80}")
        if (status := self.status()).state.ended:
            raise RefusedError(f"the cluster {self.name} has ended: {status.reason}")
        forward = PortForward(port, lambda: self.executor.connect(Kind.CLUSTER, self.name, target_port))
        self._forwards.append(forward)
        if wait:
            with forward, suppress(KeyboardInterrupt):
                forward.wait()
        return forward

    def token(self) -> str | None:
        """What Ray's tools need as RAY_AUTH_TOKEN, if the cluster asks for a token."""
        return self.executor.token(Kind.CLUSTER, self.name)

    def stop(self) -> None:
        """Closes this object's forwards, and returns once the cluster is gone. It need not exist."""
        while self._forwards:
            self._forwards.pop().close()
        with suppress(NotFoundError):
            self.executor.stop(Kind.CLUSTER, self.name)


class RayJob(_Named):
    """One command, as the driver of a cluster of its own, or on the running cluster `cluster_name`."""

    _kind = Kind.JOB

    def __init__(self, name: str, executor: Executor, cluster_name: str | None = None) -> None:
        super().__init__(name, executor)
        if cluster_name is not None:
            require_name(cluster_name)
        self.cluster_name = cluster_name

    @overload
    def start(
        self,
        command: str,
        workdir: StrPath | None = ...,
        runtime_env_yaml: Source | None = ...,
        pre_ray_start_commands: Sequence[str] | None = ...,
        dryrun: Literal[False] = ...,
    ) -> RayStatus: ...
    @overload
    def start(
        self,
        command: str,
        workdir: StrPath | None = ...,
        runtime_env_yaml: Source | None = ...,
        pre_ray_start_commands: Sequence[str] | None = ...,
        *,
        dryrun: Literal[True],
    ) -> Plan: ...
    def start(
        self,
        command: str,
        workdir: StrPath | None = None,
        runtime_env_yaml: Source | None = None,
        pre_ray_start_commands: Sequence[str] | None = None,
        dryrun: bool = False,
    ) -> RayStatus | Plan:
        """Sends `workdir`, and a line of shell to run in it. Returns once the backend has both."""
        work = describe(
            Kind.JOB,
            self.name,
            command,
            workdir,
            cluster=self.cluster_name,
            runtime_env_yaml=runtime_env_yaml,
            pre_ray_start_commands=pre_ray_start_commands,
        )
        return self.executor.plan(work) if dryrun else self.executor.start(work)

    def wait(self, timeout: float | None = None) -> RayStatus:
        """The last status, of a failure too. After `timeout` seconds this raises TimeoutError, and the job runs on."""
        try:
            return deque(self.executor.watch(Kind.JOB, self.name, _seconds(timeout)), maxlen=1)[0]
        except TimeoutError:
            raise TimeoutError(f"the job {self.name} has not ended after {timeout}s") from None

    def stop(self) -> None:
        """Cancels it, unless it has ended, and returns once its processes are gone."""
        self.executor.stop(Kind.JOB, self.name)


def _seconds(timeout: float | None) -> float | None:
    """None for no limit, and so for one that is too far off for a lock to wait for."""
    if timeout is None:
        return None
    if not isinstance(timeout, int | float) or math.isnan(timeout):
        raise RefusedError(f"timeout must be a number of seconds, or None, not {timeout!r:.80}")
    return timeout if timeout < threading.TIMEOUT_MAX else None
