"""What a resource and its pods mean, in the words of every backend. Nothing here contacts anything."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from nodeagent.backends.executor import EXIT_CANCELLED, EXIT_TIMED_OUT, RayStatus
from nodeagent.backends.kuberay.manifests import RUN, SUBMITTER, USER
from nodeagent.backends.kuberay.rules import Json
from nodeagent.backends.work import Kind
from nodeagent.model.status import JobState

VERDICT = "nodeagent/verdict"  # An annotation: why a client ended it.
PLURALS = {Kind.JOB: "rayjobs", Kind.CLUSTER: "rayclusters"}
_USUAL_WAITS = ("ContainerCreating", "PodInitializing")


class Verdict(NamedTuple):
    state: JobState
    reason: str
    exit_code: int | None = None


STOPPED = Verdict(JobState.CANCELLED, "it was stopped", EXIT_CANCELLED)


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = (value or {}).get(key)
    return value


def container(pod: Json) -> Json:
    """The status of our container. Others may have been injected, and the list is sorted by name."""
    name = pod["spec"]["containers"][0]["name"]
    return next((each for each in dig(pod, "status", "containerStatuses") or () if each["name"] == name), {})


def is_over(pod: Json) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


@dataclass(frozen=True)
class Seen:
    resource: Json  # A RayJob or a RayCluster.
    pods: list[Json]
    gone: bool = False  # It has been deleted since.

    @property
    def kind(self) -> Kind:
        return Kind.JOB if self.resource["kind"] == "RayJob" else Kind.CLUSTER

    @property
    def plural(self) -> str:
        return PLURALS[self.kind]

    @property
    def name(self) -> str:
        return str(self.resource["metadata"]["name"])

    @property
    def run(self) -> str:
        return str(self.resource["metadata"]["labels"][RUN])

    @property
    def host(self) -> str | None:
        """The existing cluster that a job runs on."""
        return dig(self.resource, "spec", "clusterSelector", "ray.io/cluster") or None

    @property
    def ray_pods(self) -> list[Json]:
        """Those that are neither over nor on their way out, the head first."""
        pods = [pod for pod in self.pods if _role(pod) and not is_over(pod) and not _is_deleted(pod)]
        return sorted(pods, key=lambda pod: (_role(pod), pod["metadata"]["name"]))

    @property
    def head(self) -> Json | None:
        return next((pod for pod in self.ray_pods if _role(pod) == "head"), None)

    @property
    def submitter(self) -> Json | None:
        pods = [pod for pod in self.pods if pod["spec"]["containers"][0]["name"] == SUBMITTER]
        return max(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], not is_over(pod)), default=None)

    @property
    def deployment(self) -> str:
        return dig(self.resource, "status", "jobDeploymentStatus") or ""

    @property
    def has_result(self) -> bool:
        return self.deployment in ("Complete", "Failed", "ValidationFailed")

    @property
    def is_settled(self) -> bool:
        """The operator is making no more pods for this job."""
        return self.gone or self.has_result or self.deployment == "Suspended"

    @property
    def is_idle(self) -> bool:
        return self.is_settled and all(map(is_over, self.pods))

    @property
    def recorded(self) -> Verdict | None:
        if text := dig(self.resource, "metadata", "annotations", VERDICT):
            state, reason, exit_code = json.loads(text)
            return Verdict(JobState(state), reason, exit_code)
        return None

    @property
    def false_start(self) -> tuple[Json, Verdict] | None:
        """A pod that failed before the cluster was ever whole. The operator would wait for it for ever."""
        was_whole = _condition(self._cluster_status, "RayClusterProvisioned").get("status") == "True"
        if was_whole or self.recorded or self.deployment not in ("", "Initializing") or _is_deleted(self.resource):
            return None
        for pod in self.ray_pods:
            if end := dig(container(pod), "lastState", "terminated") or dig(container(pod), "state", "terminated"):
                how = "ran out of memory" if end.get("reason") == "OOMKilled" else f"exited with code {end['exitCode']}"
                reason = f"pod {pod['metadata']['name']} {how} in its venv, its pre-Ray commands or Ray's start"
                return pod, Verdict(JobState.FAILED, reason, end["exitCode"] or 1)
        return None

    @cached_property
    def status(self) -> RayStatus:
        metadata = self.resource["metadata"]
        created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
        user = dig(metadata, "annotations", USER)
        return RayStatus(metadata["uid"], self.name, self.kind, *self._verdict(), user, 1, created)

    @property
    def _cluster_status(self) -> Json:
        return dig(self.resource, "status", *["rayClusterStatus"] * (self.kind is Kind.JOB)) or {}

    def _verdict(self) -> Verdict:
        if recorded := self.recorded:
            is_stopping = recorded == STOPPED and not (self.is_idle or self.gone)
            return Verdict(JobState.STOPPING, "its pods are ending") if is_stopping else recorded
        if self.has_result:
            return self._result()
        if self.gone:
            return Verdict(JobState.CANCELLED, "it was deleted", EXIT_CANCELLED)
        if _is_deleted(self.resource):
            return Verdict(JobState.STOPPING, "it is being deleted")
        if false_start := self.false_start:
            return false_start[1]
        if self.resource["spec"].get("suspend"):
            return Verdict(JobState.QUEUED, "it is suspended, as by a queue that has yet to admit it")
        if dig(self.resource, "status", "jobStatus") not in (None, "", "PENDING"):
            return Verdict(JobState.RUNNING, "the command is running")
        return self._progress()

    def _result(self) -> Verdict:
        status = self.resource["status"]
        text = self.submitter and dig(container(self.submitter), "state", "terminated", "message")
        if text and text.startswith('{"exit_code"'):  # Or it is the container runtime's.
            result = json.loads(text)
            state = JobState.FAILED if result["exit_code"] else JobState.SUCCEEDED
            return STOPPED if result["cancelled"] else Verdict(state, result["reason"], result["exit_code"])
        if status.get("jobStatus") == "SUCCEEDED":
            return Verdict(JobState.SUCCEEDED, "the command exited with code 0", 0)
        if status.get("jobStatus") == "STOPPED":
            return STOPPED
        message = status.get("message", "").partition(", last available logs")[0]
        match = re.search(r"command failed with exit code (\d+)", message)
        code = int(match[1]) if match else EXIT_TIMED_OUT if status.get("reason") == "DeadlineExceeded" else 1
        return Verdict(JobState.FAILED, f"{status.get('reason') or self.deployment}: {message}", code)

    def _progress(self) -> Verdict:
        pods = [*self.ray_pods, *filter(None, [self.submitter])]
        if obstacle := next(filter(None, map(_obstacle, pods)), None):
            return obstacle
        if (failure := _condition(self._cluster_status, "ReplicaFailure")).get("status") == "True":
            return Verdict(JobState.QUEUED, f"KubeRay cannot make a pod: {failure.get('message')}")
        if self.deployment == "Running" and not self.submitter:
            why = f"if that lasts, as over a quota, `kubectl describe job {self.name}` says why"
            return Verdict(JobState.PREPARING, f"Kubernetes has yet to make its submitter pod; {why}")
        if not pods:
            awaited = f"the cluster {self.host}" if self.host else "the KubeRay operator to make its pods"
            return Verdict(JobState.QUEUED, f"it waits for {awaited}")
        if self.submitter:
            return Verdict(JobState.PREPARING, "the command is being submitted to Ray")
        spec = self.resource["spec"].get("rayClusterSpec", self.resource["spec"])
        wanted = 1 + sum(group.get("replicas", 0) for group in spec.get("workerGroupSpecs") or ())
        ready = [pod for pod in pods if _condition(pod.get("status"), "Ready").get("status") == "True"]
        if self.kind is Kind.CLUSTER and len(ready) >= wanted and self.head in ready:
            return Verdict(JobState.RUNNING, f"all {wanted} pods are ready")
        state = JobState.PREPARING if any(pod["spec"].get("nodeName") for pod in pods) else JobState.QUEUED
        return Verdict(state, f"{len(ready)} of {wanted} pods are ready")


def _obstacle(pod: Json) -> Verdict | None:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if (scheduled := _condition(status, "PodScheduled")).get("status") == "False":
        return Verdict(JobState.QUEUED, f"pod {name} cannot be scheduled: {_why(scheduled)}")
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if (waiting := dig(each, "state", "waiting")) and waiting.get("reason") not in _USUAL_WAITS:
            verb = f"pull the image {each['image']}" if "Image" in waiting.get("reason", "") else "start"
            return Verdict(JobState.PREPARING, f"pod {name} cannot {verb}: {_why(waiting)}")
    return None


def _why(status: Json) -> str:
    return ": ".join(filter(None, (status.get("reason"), status.get("message"))))


def _condition(status: Json | None, name: str) -> Json:
    return next((each for each in dig(status, "conditions") or () if each["type"] == name), {})


def _role(pod: Json) -> str:
    return dig(pod, "metadata", "labels", "ray.io/node-type") or ""


def _is_deleted(resource: Json) -> bool:
    return "deletionTimestamp" in resource["metadata"]
