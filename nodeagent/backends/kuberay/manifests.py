"""The resources that a job or a cluster is made of."""

import base64
import getpass
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

from nodeagent import raynode
from nodeagent.backends.executor import DASHBOARD_PORT
from nodeagent.backends.kuberay import rules
from nodeagent.backends.kuberay.rules import ROOT, Json, require
from nodeagent.backends.kuberay.settings import KubeRayWorkerGroup, Settings
from nodeagent.backends.work import Kind, Work
from nodeagent.model.venv import VenvSpec

RUN = "nodeagent/run"  # A label on all that belongs to one start, which tells it from another with the same name.
USER = "nodeagent/user"
SUBMITTER = "ray-job-submitter"
FILES = f"{ROOT}/files"
STOP_FILE = f"{ROOT}/run/stop"
TOKEN_KEY = "auth_token"  # Where the operator looks.

MAX_NAME = {Kind.JOB: 47, Kind.CLUSTER: 53}
MAX_OBJECT = 900 << 10  # Of the 1 MiB that a ConfigMap or a Secret may hold.
MAX_CODE = 32 << 20  # It all goes into etcd, which the whole Kubernetes cluster shares.
_PORTS = {"gcs-server": 6379, "dashboard": DASHBOARD_PORT, "client": 10001, "serve": 8000}
# The operator's init container waits for a head with the image's version of Ray, which a venv's need not have. It gets
# our variables and our mounts, and runs bash.
_ANY_VERSION = 'ray() { command ray "$@" --skip-version-check; }\nunset BASH_ENV\n'
# The operator would choose its probes by the image's version of Ray too. Every version answers this one.
_HEALTHY = {"httpGet": {"path": "/api/local_raylet_healthz", "port": 52365}, "timeoutSeconds": 5}
_HERE = Path(__file__).parent


def secret_name(name: str, run: str) -> str:
    return f"{name}-{run}"


def owned(resource: Json, owner: Json, *, blocking: bool) -> Json:
    """It is then deleted with `owner`, which stays until it has gone if it is `blocking`."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"blockOwnerDeletion": blocking}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {**resource, "metadata": {**resource["metadata"], "ownerReferences": [reference]}}


@dataclass(frozen=True)
class Manifests:
    settings: Settings
    work: Work
    run: str

    def __post_init__(self) -> None:
        work, limit = self.work, MAX_NAME[self.work.kind]
        require(len(work.name) <= limit, f"{work.name} is too long: KubeRay allows a {work.kind} {limit} characters")
        rules.require_variables([*work.env, *work.secrets])
        size = len(work.archive or b"")
        message = f"the code packs to {size / 2**20:.1f} MiB, and KubeRay takes at most {MAX_CODE >> 20} MiB"
        require(size <= MAX_CODE, message, "put large files on a volume, and name them in .gitignore")
        for what, texts in (("command", self._files()), ("variables", self._env), ("secrets", work.secrets)):
            require(len(json.dumps(dict(texts))) <= MAX_OBJECT, f"the {what} cannot exceed {MAX_OBJECT >> 10} KiB")

    def main(self) -> Json:
        is_job = self.work.kind is Kind.JOB
        spec = self._job() if is_job else self._cluster()
        if not is_job:  # By default it would have the same name as the service of a job of this name.
            spec["headGroupSpec"]["headService"] = {"metadata": {"name": f"{self.work.name}-head"}}
        annotations = {"ray.io/overwrite-container-cmd": "true", USER: _user()}
        metadata = {**self._metadata(self.work.name), "annotations": annotations}
        kind = "RayJob" if is_job else "RayCluster"
        return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}

    def dependents(self, token: str, secrets: Mapping[str, str]) -> list[Json]:
        """What the pods mount or read. They wait for these, which can so be made second, with `main` as their owner."""
        values = {TOKEN_KEY: token, **{f"env.{name}": value for name, value in secrets.items()}}
        contents: list[tuple[str, str, Json]] = [
            ("Secret", self._own, {"stringData": values}),
            ("ConfigMap", self._own, {"immutable": True, "data": self._files()}),
        ]
        for key, part in self._parts().items():
            data = {key: base64.b64encode(part).decode()}
            contents.append(("ConfigMap", f"{self._own}-{key}", {"immutable": True, "binaryData": data}))
        return [{"apiVersion": "v1", "kind": k, "metadata": self._metadata(n), **rest} for k, n, rest in contents]

    @property
    def _own(self) -> str:
        return secret_name(self.work.name, self.run)

    @property
    def _env(self) -> dict[str, str]:
        both = {**self.settings.env_vars, **self.work.env}
        return {name: value for name, value in both.items() if name not in self.work.secrets}

    def _metadata(self, name: str) -> Json:
        return {"name": name, "namespace": self.settings.namespace, "labels": {**self.settings.labels, RUN: self.run}}

    def _parts(self) -> dict[str, memoryview]:
        code = memoryview(self.work.archive or b"")
        return {f"code-{at // MAX_OBJECT:02}": code[at : at + MAX_OBJECT] for at in range(0, len(code), MAX_OBJECT)}

    def _files(self) -> dict[str, str]:
        work = self.work
        files: dict[str, str] = {}
        if not work.cluster:
            files |= {"prepare.sh": work.prepare, "any-version.sh": _ANY_VERSION}
            files |= {path.name: path.read_text() for path in (_HERE / "pod.sh", Path(raynode.__path__[0], "start.py"))}
        if work.kind is Kind.JOB:
            runtime_env = dict(work.runtime_env)
            if work.cluster:
                runtime_env["env_vars"] = {**self._env, **runtime_env.get("env_vars", {})}
            job = {"entrypoint": self._entrypoint, "runtime_env": runtime_env, "time_limit": work.time_limit}
            rules.require_json("the runtime environment", runtime_env)
            files["job.json"] = json.dumps({**job, "ships_code": bool(work.cluster), "secrets": list(work.secrets)})
            files |= {"script.sh": work.script, "submit.py": (_HERE / "submit.py").read_text()}
        return files

    @property
    def _entrypoint(self) -> str:
        return f"exec bash {'.nodeagent' if self.work.cluster else FILES}/script.sh"

    def _job(self) -> Json:
        container = {
            "name": SUBMITTER,
            "command": ["python", f"{FILES}/submit.py"],
            "env": self._secrets(prefix="NODEAGENT_SECRET_") if self.work.cluster else [],
            "resources": {"requests": {"cpu": "100m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
            "terminationMessagePath": f"{ROOT}/result",
            **{k: v for k, v in self.settings.container_kwargs.items() if k in ("securityContext", "imagePullPolicy")},
        }
        submitter = self._template(container, (), (), restart="Never")
        submitter["spec"].pop("initContainers", None)  # They may mount volumes that only Ray's pods have.
        spec: Json = {
            "entrypoint": self._entrypoint,
            "submissionMode": "K8sJobMode",
            "submitterPodTemplate": submitter,
            "submitterConfig": {"backoffLimit": 6},
        }
        if self.work.cluster:
            return {**spec, "clusterSelector": {"ray.io/cluster": self.work.cluster}}
        return {**spec, "shutdownAfterJobFinishes": True, "rayClusterSpec": self._cluster()}

    def _cluster(self) -> Json:
        settings = self.settings
        size = {"cpu": str(settings.head_cpu), "memory": str(settings.head_memory)}
        head = self._ray_container("ray-head", size, size)
        head["ports"] = [{"name": name, "containerPort": port} for name, port in _PORTS.items()]
        return {
            "rayVersion": settings.ray_version,
            **({"authOptions": {"mode": "token", "secretName": self._own}} if settings.has_tokens else {}),
            "headGroupSpec": {
                # A pod that asks for no GPU may still see all those of its node.
                "rayStartParams": _start_params({"num-gpus": 0, **settings.ray_head_start_params}),
                "template": self._template(head, settings.volumes, settings.volume_mounts),
            },
            "workerGroupSpecs": [self._group(group) for group in settings.groups],
        }

    def _group(self, group: KubeRayWorkerGroup) -> Json:
        def size(cpu: object, memory: object) -> Json:
            amounts = {"cpu": cpu, "memory": memory, "nvidia.com/gpu": group.gpus_per_worker}
            return {name: str(value) for name, value in amounts.items() if value}

        requests, limits = size(group.cpu_requests, group.memory_requests), size(group.cpu_limits, group.memory_limits)
        template = self._template(self._ray_container("ray-worker", requests, limits), *self.settings.volumes_of(group))
        template["metadata"]["labels"] |= group.labels
        template["metadata"]["annotations"] = dict(group.annotations)
        params = {"num-gpus": group.gpus_per_worker or 0, **self.settings.ray_worker_start_params}
        return {
            "groupName": group.group_name,
            "replicas": group.replicas,
            "minReplicas": group._bounds[0],
            "maxReplicas": group._bounds[1],
            "rayStartParams": _start_params(params),
            "template": template,
        }

    def _ray_container(self, name: str, requests: Json, limits: Json) -> Json:
        has_own_ray = self.work.venv != VenvSpec() or self.work.setup
        variables = {
            **raynode.QUIET_ENV,
            **raynode.PATIENT_ENV,
            **({"BASH_ENV": f"{FILES}/any-version.sh"} if has_own_ray else {}),
            **self._env,
        }
        # Kubernetes would expand $(NAME), and turns $$ into $.
        env = [{"name": k, "value": v.replace("$", "$$")} for k, v in variables.items()]
        prepared = {"command": ["test", "-e", f"{ROOT}/run/prepared"]}
        return {
            "name": name,
            "command": ["bash", f"{FILES}/pod.sh"],
            "env": [*env, *self._secrets()],
            "resources": {"requests": requests, "limits": limits},
            # Or the liveness probe would kill pre-Ray commands after ten minutes.
            "startupProbe": {"exec": prepared, "periodSeconds": 2, "timeoutSeconds": 10, "failureThreshold": 1_000_000},
            "readinessProbe": {**_HEALTHY, "periodSeconds": 2, "failureThreshold": 25},
            "livenessProbe": {**_HEALTHY, "periodSeconds": 5, "failureThreshold": 120},
            **self.settings.container_kwargs,
        }

    def _secrets(self, prefix: str = "") -> list[Json]:
        return [
            {"name": prefix + name, "valueFrom": {"secretKeyRef": {"name": self._own, "key": f"env.{name}"}}}
            for name in self.work.secrets
        ]

    def _template(
        self, container: Json, volumes: Sequence[Any], mounts: Sequence[Any], restart: str = "Always"
    ) -> Json:
        """Ray's pods restart in place. The operator would replace one that had ended, and its log would be gone."""
        sources = [{"configMap": {"name": name}} for name in (self._own, *(f"{self._own}-{k}" for k in self._parts()))]
        own: Json = {"files": {"projected": {"sources": sources}}, "run": {"emptyDir": {}}}
        archive = [{"name": "NODEAGENT_ARCHIVE", "value": f"{FILES}/code-"}] if self.work.archive else []
        container = {
            **container,
            "image": self.settings.ray_image,
            "env": [*container["env"], *archive],
            "volumeMounts": [*mounts, *({"name": f"nodeagent-{name}", "mountPath": f"{ROOT}/{name}"} for name in own)],
        }
        spec = {
            **self.settings.spec_kwargs,
            "restartPolicy": restart,
            "containers": [container],
            "volumes": [*volumes, *({"name": f"nodeagent-{name}", **source} for name, source in own.items())],
        }
        return {"metadata": {"labels": {**self.settings.labels, RUN: self.run}}, "spec": spec}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a pod, the uid often has no name.
        return str(os.getuid())


def _start_params(params: Mapping[str, object]) -> dict[str, str]:
    """The operator pastes them into a shell command as they are."""
    return {
        name: str(value).lower() if isinstance(value, bool) else quote(str(value)) for name, value in params.items()
    }
