"""Stands in for the KubeRay 1.7 operator: its two controllers, as far as K8sJobMode without autoscaling goes.

Pods here share one network, so there are no services: each pod gets a loopback address and ports of its own.
"""

import base64
import itertools
import json
import math
import time
import urllib.error
import urllib.request
from copy import deepcopy
from datetime import datetime

from kubernetes.utils.quantity import parse_quantity

from tests.backends.kuberay.control_plane import ApiError, free_port
from tests.backends.kuberay.loop import Loop, now

ADDRESS = "test/address"
OVERWRITE = "ray.io/overwrite-container-cmd"
FINALIZER = "ray.io/rayjob-finalizer"
_OWN_PORTS = ("metrics-export-port", "dashboard-agent-listen-port")
_addresses = (f"127.{20 + n // 62500}.{n // 250 % 250}.{n % 250 + 2}" for n in itertools.count())


class Operator(Loop):
    WATCHES = ("rayjobs", "rayclusters", "pods", "jobs")

    def __init__(self, api):
        super().__init__(api)
        self.heads = {}  # A cluster's uid: its head's address and port, which outlast the pod as a service would.
        self.refusals = {}  # A job's name: why it is invalid, for rules that a later operator may have.

    def reconcile(self):
        self.each("rayjobs", self.job)
        self.each("rayclusters", self.cluster)

    def cluster(self, cluster):
        name, spec = cluster["metadata"]["name"], cluster["spec"]
        if "deletionTimestamp" in cluster["metadata"] or _invalid_cluster(spec):
            return
        head = self.heads.setdefault(cluster["metadata"]["uid"], (next(_addresses), free_port()))
        groups = {"headgroup": spec["headGroupSpec"], **{g["groupName"]: g for g in spec.get("workerGroupSpecs", [])}}
        pods, conditions = [], []
        for group_name, group in groups.items():
            for index in range(group.get("replicas", 1)):
                pod_name = f"{name[:30]}-{group_name[:20]}-{cluster['metadata']['uid'][:4]}{index}"
                pods.append(pod := self.seen["pods"].get(pod_name))
                if pod and (spec.get("suspend") or pod["status"]["phase"] in ("Failed", "Succeeded")):
                    if "deletionTimestamp" not in pod["metadata"]:
                        self.api("DELETE", f"pods/{pod_name}")
                elif not pod and not spec.get("suspend"):
                    try:
                        self.api("POST", "pods", _pod(cluster, pod_name, group_name, group, head))
                    except ApiError as error:
                        if error.args[0] != 409:
                            conditions = [_condition(cluster, "ReplicaFailure", json.loads(error.args[1])["message"])]
        ready = all(pod and _has(pod, "Ready") for pod in pods)
        if ready or _has(cluster, "RayClusterProvisioned"):
            conditions.append(_condition(cluster, "RayClusterProvisioned", "All Ray Pods are ready for the first time"))
        self.set_status("rayclusters", cluster, conditions=conditions or None, **({"state": "ready"} if ready else {}))

    def job(self, job):
        metadata, spec, status = job["metadata"], job["spec"], job.get("status", {})
        name, phase = metadata["name"], status.get("jobDeploymentStatus")
        cluster = self.seen["rayclusters"].get(status.get("rayClusterName"))

        def become(phase, **more):
            self.set_status("rayjobs", job, jobDeploymentStatus=phase, **more)

        def set_finalizers(finalizers):
            changes = {"resourceVersion": metadata["resourceVersion"], "finalizers": finalizers}
            self.api("PATCH", f"rayjobs/{name}", {"metadata": changes})

        if "deletionTimestamp" in metadata:
            if FINALIZER in metadata.get("finalizers", []):
                if cluster and phase == "Running":
                    self.ask(cluster, f"{status['jobId']}/stop", method="POST")
                set_finalizers([each for each in metadata["finalizers"] if each != FINALIZER])
        elif problem := self.refusals.get(name) or _invalid_job(spec):
            become("ValidationFailed", reason="ValidationFailed", message=problem)
        elif FINALIZER not in metadata.get("finalizers", []):
            set_finalizers([FINALIZER])
        elif spec.get("suspend"):
            become("Suspended")  # Only from its creation on, as with Kueue.
        elif phase in (None, "Suspended"):
            own = f"{name}-{metadata['uid'][:5]}"
            chosen = spec.get("clusterSelector", {}).get("ray.io/cluster", own)
            become("Initializing", jobId=own, rayClusterName=chosen, startTime=now())
        elif phase in ("Complete", "Failed"):
            if cluster and spec.get("shutdownAfterJobFinishes") and "clusterSelector" not in spec:
                self.api("DELETE", f"rayclusters/{status['rayClusterName']}")
        elif time.time() - _seconds(status["startTime"]) >= spec.get("activeDeadlineSeconds", math.inf):
            become("Failed", reason="DeadlineExceeded", message="The RayJob has passed the activeDeadlineSeconds.")
        elif not cluster:
            if "clusterSelector" not in spec:
                inherited = {key: metadata[key] for key in ("labels", "annotations")}
                self.make("RayCluster", status["rayClusterName"], job, spec["rayClusterSpec"], **inherited)
        elif phase == "Running":
            self.check(job, cluster, become)
        elif cluster.get("status", {}).get("state") != "ready":
            become("Initializing", rayClusterStatus=cluster.get("status"))
        else:
            if name not in self.seen["jobs"]:
                self.make("Job", name, job, self.submitter(job, cluster))
            else:
                become("Running")

    def check(self, job, cluster, become):
        submitter = self.seen["jobs"].get(job["metadata"]["name"], {})
        if _has(submitter, "Failed"):
            return become("Failed", reason="SubmissionFailed", message="Job submission has failed.")
        info, finished = self.ask(cluster, job["status"]["jobId"]), _has(submitter, "Complete")
        if not info:
            message = "Submitter completed but Ray job not found in RayCluster."
            return become("Failed", reason="AppFailed", message=message) if finished else None
        ends = {"SUCCEEDED": "Complete", "STOPPED": "Complete", "FAILED": "Failed"} if finished else {}
        phase = ends.get(info["status"], "Running")
        reason = "AppFailed" if phase == "Failed" else None
        return become(phase, jobStatus=info["status"], reason=reason, message=info.get("message") or None)

    def submitter(self, job, cluster):
        template = deepcopy(job["spec"]["submitterPodTemplate"])
        container = template["spec"]["containers"][0]
        assert container["command"], "the operator's own `ray job submit` is not imitated"
        dashboard = f"{self.heads[cluster['metadata']['uid']][0]}:8265"
        _add_variables(
            container, cluster, RAY_DASHBOARD_ADDRESS=dashboard, RAY_JOB_SUBMISSION_ID=job["status"]["jobId"]
        )
        return {"backoffLimit": job["spec"].get("submitterConfig", {}).get("backoffLimit", 2), "template": template}

    def make(self, kind, name, owner, spec, **metadata):
        resource = {"apiVersion": "batch/v1" if kind == "Job" else "ray.io/v1", "kind": kind, "spec": spec}
        self.api("POST", f"{kind.lower()}s", {**resource, "metadata": {"name": name, **_owned(owner), **metadata}})

    def ask(self, cluster, path, method="GET"):
        headers = {}
        if auth := cluster["spec"].get("authOptions"):
            token = self.api("GET", f"secrets/{auth['secretName']}")["data"]["auth_token"]
            headers["Authorization"] = f"Bearer {base64.b64decode(token).decode()}"
        url = f"http://{self.heads[cluster['metadata']['uid']][0]}:8265/api/jobs/{path}"
        try:
            with urllib.request.urlopen(
                urllib.request.Request(url, headers=headers, method=method), timeout=10
            ) as reply:
                return json.load(reply)
        except OSError:
            return None


def _pod(cluster, name, group_name, group, head):
    is_head, template = group_name == "headgroup", deepcopy(group["template"])
    address = head[0] if is_head else next(_addresses)
    container = template["spec"]["containers"][0]
    params = {"address": "{}:{}".format(*head)}
    if is_head:
        params = {"head": "true", "port": head[1], "dashboard-host": address, "ray-client-server-port": free_port()}
    limits, requests = (container.get("resources", {}).get(key, {}) for key in ("limits", "requests"))
    amounts = {"num-cpus": limits.get("cpu") or requests.get("cpu"), "memory": limits.get("memory")}
    amounts["num-gpus"] = limits.get("nvidia.com/gpu")
    params |= {key: math.ceil(parse_quantity(value)) for key, value in amounts.items() if value}
    params |= {"node-ip-address": address, "min-worker-port": 0, "max-worker-port": 0, "object-store-memory": 100 << 20}
    params |= {**{key: free_port() for key in _OWN_PORTS}, **group.get("rayStartParams", {}), "block": "true"}
    flags = (f"--{key}" if value == "true" else f"--{key}={value}" for key, value in params.items() if value != "false")
    start = f"ray start {' '.join(flags)}"
    if cluster["metadata"].get("annotations", {}).get(OVERWRITE) != "true":
        own = " ".join([*container.get("command", []), *container.get("args", [])])
        container |= {"command": ["/bin/bash", "-c", "--"], "args": [f"{own} && {start}" if own else start]}
    gcs = "{}:{}".format(*head)
    _add_variables(container, cluster, KUBERAY_GEN_RAY_START_CMD=start, RAY_ADDRESS=gcs)
    if not is_head:
        # The real one sleeps for 5 s. To look at the port first saves starting Python for nothing.
        listens = f": 2> /dev/null < /dev/tcp/{head[0]}/{head[1]}"
        wait = f"until {listens} && ray health-check --address {gcs}; do sleep 0.2; done"
        init = {key: container[key] for key in ("image", "env", "volumeMounts")}
        init |= {"name": "wait-gcs-ready", "command": ["/bin/bash", "-c", "--"], "args": [wait]}
        template["spec"].setdefault("initContainers", []).append(init)
    probe = container["readinessProbe"]["httpGet"]  # The operator's own probes are not imitated.
    probe["port"] = {52365: params["dashboard-agent-listen-port"]}[probe["port"]]
    labels = {"ray.io/cluster": cluster["metadata"]["name"], "ray.io/group": group_name}
    labels |= {"ray.io/node-type": "head" if is_head else "worker"}
    given = template.get("metadata", {})
    metadata = {
        "labels": given.get("labels", {}) | labels,
        "annotations": given.get("annotations", {}) | {ADDRESS: address},
    }
    return {"metadata": {"name": name, **metadata, **_owned(cluster)}, "spec": template["spec"]}


def _add_variables(container, cluster, **variables):
    env = container.setdefault("env", [])
    env += [{"name": name, "value": value} for name, value in variables.items()]
    if auth := cluster["spec"].get("authOptions"):
        token = {"secretKeyRef": {"name": auth["secretName"], "key": "auth_token"}}
        env += [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]


def _invalid_cluster(spec):
    if any(not 0 <= group["minReplicas"] <= group["maxReplicas"] for group in spec.get("workerGroupSpecs", [])):
        return "a worker group has minReplicas greater than maxReplicas"
    if "authOptions" in spec and [*map(int, spec["rayVersion"].split("."))] < [2, 52]:
        return "authOptions.mode is 'token' but minimum Ray version is 2.52.0"
    return None


def _invalid_job(spec):
    if spec.get("suspend") and ("clusterSelector" in spec or not spec.get("shutdownAfterJobFinishes")):
        return "this RayJob is not allowed to be suspended"
    if spec.get("activeDeadlineSeconds", 1) <= 0:
        return "activeDeadlineSeconds must be a positive integer"
    return None if "clusterSelector" in spec else _invalid_cluster(spec["rayClusterSpec"])


def _owned(owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {k: owner["metadata"][k] for k in ("name", "uid")}
    return {"ownerReferences": [{**reference, "controller": True, "blockOwnerDeletion": True}]}


def _condition(cluster, kind, message):
    since = cluster["metadata"]["creationTimestamp"]
    return {"type": kind, "status": "True", "reason": kind, "message": message, "lastTransitionTime": since}


def _has(resource, kind):
    return any(
        (each["type"], each["status"]) == (kind, "True") for each in resource.get("status", {}).get("conditions", [])
    )


def _seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()
