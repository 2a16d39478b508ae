"""A job or a cluster that has a distributed workload of its own."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

from nodeagent.backends.dgx import movers
from nodeagent.backends.dgx.bodies import DISTRIBUTED, FOLDER_VARIABLE, GRACE, PREFIXES, TOKEN_VARIABLE
from nodeagent.backends.dgx.cluster_api import PodApi
from nodeagent.backends.dgx.pod.output import OUTPUT_FILE, report_mark
from nodeagent.backends.dgx.project import Project, Workload
from nodeagent.backends.dgx.transcript import Place, last_report, whole_lines, without_reports
from nodeagent.backends.executor import EXIT_CANCELLED, RayStatus, not_found
from nodeagent.backends.work import Kind
from nodeagent.errors import NotFoundError, RefusedError, UnavailableError
from nodeagent.model.status import JobState

# In the other phases the head knows best. Degraded and Unknown are among those: a workload can recover from them.
_STATES = {
    **dict.fromkeys(["Creating", "Pending", "Resuming"], JobState.QUEUED),
    **dict.fromkeys(["Stopping", "Deleting", "Terminating"], JobState.STOPPING),
    "Initializing": JobState.PREPARING,
    "Stopped": JobState.CANCELLED,
}
_TAIL_BYTES = 1 << 17  # More than any report.
_TAIL_LINES = _TAIL_BYTES >> 14  # The kubelet counts each 16 KiB of a long line as a line.


class Gang:
    def __init__(self, project: Project, kind: Kind, workload: Workload) -> None:
        self._project, self._settings, self._workload = project, project.settings, workload
        self.kind, self.id, self.name = kind, workload["id"], workload["name"].removeprefix(PREFIXES[kind])

    def status(self) -> RayStatus:
        workload = self._project.get(self.id)
        state, reason, code = self._judge(workload) if workload else (JobState.CANCELLED, "it was deleted", None)
        code = EXIT_CANCELLED if state is JobState.CANCELLED else code
        created = self._workload.get("createdAt")
        submitted_at = datetime.fromisoformat(created).timestamp() if created else None
        user = self._workload.get("submittedBy")
        return RayStatus(self.id, self.name, self.kind, state, reason, code, user, submitted_at=submitted_at)

    def watch(self, timeout: float | None) -> Iterator[RayStatus]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        yield (status := self.status())
        while not status.state.ended:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            time.sleep(min(left, self._settings.poll_interval))
            if (now := self.status()) != status:
                yield (status := now)

    def logs(self, follow: bool) -> Iterator[str]:
        read = self._from_pvc if self._settings.launched_from_cluster else self._from_pod
        return without_reports(read(follow), self._mark)

    def stop(self) -> None:
        if self.kind is Kind.CLUSTER:
            self.delete()
        elif not self.status().state.ended:
            self._project.suspend(DISTRIBUTED, self.id)
            self._await("stopped", lambda: self.status().state.ended)

    def delete(self) -> None:
        self._project.delete(DISTRIBUTED, self.id)
        self._await("gone", lambda: self._project.get(self.id) is None)

    def connect(self, port: int) -> socket.socket:
        with suppress(NotFoundError):
            if (head := self._head()) and head["k8sPhase"] == "Running":
                return self._api(head).connect(port)
        if self._project.get(self.id) is None:
            raise not_found(self.kind, self.name)
        raise UnavailableError(f"the head of {self.name} is not running")

    @property
    def token(self) -> str | None:
        return self._variables.get(TOKEN_VARIABLE)

    @cached_property
    def _variables(self) -> dict[str, str]:
        return self._project.variables(DISTRIBUTED, self.id)

    @property
    def _output(self) -> Path:
        if FOLDER_VARIABLE not in self._variables:
            raise RefusedError(f"the workload {self._workload['name']} was not made by nodeagent")
        return Path(self._variables[FOLDER_VARIABLE], OUTPUT_FILE)

    @property
    def _mark(self) -> str:
        return report_mark(self._output.parent.name)

    def _judge(self, workload: Workload) -> tuple[JobState, str, int | None]:
        phase, message = workload["phase"], workload.get("phaseMessage")
        seen = f"the workload is {phase}" + (f": {message}" if message else "")
        if phase in _STATES:
            return _STATES[phase], seen, None
        if phase == "Completed":
            return JobState.SUCCEEDED, "the command exited with code 0", 0
        head = self._head()
        report = self._report(head)
        if phase != "Failed":
            reason = report.get("reason", seen) if phase == "Running" else seen
            return JobState(report.get("state", "queued")), reason, None
        if "exit_code" in report:
            return JobState.FAILED if report["exit_code"] else JobState.SUCCEEDED, report["reason"], report["exit_code"]
        if head and head["k8sPhase"] == "Running":  # Another pod has failed, and the head is about to say why.
            return JobState.STOPPING, seen, None
        return JobState.FAILED, f"the head's pod died; {seen}", 1

    def _head(self) -> Mapping[str, Any] | None:
        """Its pod, once that has started."""
        pods = {pod["name"].removeprefix(self._workload["name"]): pod for pod in self._project.pods(self.id)}
        head = pods.get("-master-0") or pods.get("-worker-0")
        return head if head and head["k8sPhase"] != "Pending" else None

    def _api(self, head: Mapping[str, Any]) -> PodApi:
        return PodApi(self._project, DISTRIBUTED, self._workload["name"], head["name"])

    def _report(self, head: Mapping[str, Any] | None) -> dict[str, Any]:
        with suppress(NotFoundError, FileNotFoundError):
            if self._settings.launched_from_cluster:
                with self._output.open("rb") as file:
                    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                    return last_report(file.read(), self._mark)
            if head:
                return last_report(self._api(head).log(tailLines=_TAIL_LINES), self._mark)
        return {}

    def _passes(self, follow: bool) -> Iterator[bool]:
        """A turn for each look at the log, which says whether it is the last. That one comes after the end."""
        while follow and not self.status().state.ended:
            yield False
            time.sleep(self._settings.poll_interval)
        yield True

    def _from_pvc(self, follow: bool) -> Iterator[bytes]:
        offset = 0
        for _ in self._passes(follow):
            with suppress(FileNotFoundError), self._output.open("rb") as file:  # Anew, or NFS would show old data.
                file.seek(offset)
                yield from iter(lambda: file.read(1 << 20), b"")
                offset = file.tell()

    def _from_pod(self, follow: bool) -> Iterator[bytes]:
        place, had_pod = Place(), False
        for is_last in self._passes(follow):
            with suppress(NotFoundError):
                if head := self._head():
                    api, query = self._api(head), place.query
                    yield from place.beyond([whole_lines(api.log(**query))] if is_last else api.follow(**query))
                    had_pod = True
        if not had_pod and self.status().state.ended:  # Suspending deletes the pods, and their logs.
            yield movers.download(self._project, self._output, uuid4().hex[:12])

    def _await(self, goal: str, is_reached: Callable[[], bool]) -> None:
        deadline = time.monotonic() + (limit := GRACE + self._settings.retry_time)
        while not is_reached():
            if time.monotonic() > deadline:
                raise UnavailableError(f"the workload {self._workload['name']} is not {goal} after {limit:g} s")
            time.sleep(self._settings.poll_interval)
