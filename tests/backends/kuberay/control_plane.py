"""A real Kubernetes control plane on loopback: etcd, API server, scheduler, garbage collector and Job controller."""

import gzip
import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import urllib3
import yaml

from nodeagent.workers._ports import claim_port
from tests.support import kubernetes
from tests.support.waiting import until

NAMESPACE = "team"
GROUPS = {
    **dict.fromkeys(["rayjobs", "rayclusters"], "/apis/ray.io/v1"),
    **dict.fromkeys(["roles", "rolebindings"], "/apis/rbac.authorization.k8s.io/v1"),
    "jobs": "/apis/batch/v1",
}
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "users": ["user"]}],
}


def free_port():
    """Above those that the kernel hands out by itself, since Ray binds one only half a minute later."""
    return claim_port(range(61000, 65000), avoid=())


class ApiError(Exception):
    pass


class ControlPlane:
    """Calling it makes a request as the administrator. A path without a leading / is in the namespace."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.certificate, self.key = folder / "tls.crt", folder / "tls.key"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "user", "stranger")}
        self.http = urllib3.PoolManager(ca_certs=str(self.certificate), retries=False, maxsize=16)

    def __call__(self, method, path, body=None):
        reply = self.open(method, path, body)
        if reply.status >= 300:
            raise ApiError(reply.status, reply.data.decode())
        return reply.json()

    def open(self, method, path, body=None, accept="*/*", **query):
        if not path.startswith("/"):
            path = f"{GROUPS.get(path.partition('/')[0], '/api/v1')}/namespaces/{NAMESPACE}/{path}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.tokens['admin']}", "Content-Type": kind, "Accept": accept}
        query = "&".join(f"{key}={value}" for key, value in {"fieldValidation": "Strict", **query}.items())
        url = f"https://127.0.0.1:{self.port}{path}?{query}"
        return self.http.request(method, url, json=body, headers=headers, preload_content=False)

    def items(self, plural):
        return self("GET", plural)["items"]

    def kubeconfig(self, user, port=None, scheme="https"):
        port = port or self.port
        cluster = {"server": f"{scheme}://127.0.0.1:{port}", "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": user,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.tokens.get(user, "wrong")}}],
            "contexts": [{"name": user, "context": {"cluster": "test", "user": user}}],
        }
        path = self.folder / f"{user}-{scheme}-{port}.kubeconfig"
        if not path.exists():  # Another thread may be reading it.
            path.write_text(yaml.safe_dump(config))
        return path

    def advertises(self, *plurals):
        listing = self.open("GET", "/apis", accept=DISCOVERY).data.decode()
        return all(f'"{plural}"' in listing for plural in plurals)

    def requests(self):
        """The verb and the resource of each that the user has made."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        return [(event["verb"], event["objectRef"]["resource"]) for event in map(json.loads, lines)]

    def answers(self, path):
        with suppress(urllib3.exceptions.HTTPError):
            reply = self.open("GET", path)
            reply.drain_conn()
            return reply.status == 200
        return False


def definitions():
    paths = sorted(Path(folder).glob("ray.io_*.yaml*")) if (folder := os.environ.get("KUBERAY_CRDS")) else []
    if not paths:
        pytest.skip("KUBERAY_CRDS names no folder with KubeRay's ray.io_rayclusters.yaml and ray.io_rayjobs.yaml")
    texts = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths)
    return [yaml.load(text, yaml.CSafeLoader) for text in texts]


@contextmanager
def control_plane(folder):
    programs, crds, api = kubernetes.programs(), definitions(), ControlPlane(folder)
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "2"]
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", api.key]
    subprocess.run(
        ["openssl", "req", "-x509", *key, *subject, "-out", api.certificate], check=True, capture_output=True
    )
    rows = (f"{token},{user},{user}{',system:masters' * (user == 'admin')}\n" for user, token in api.tokens.items())
    (folder / "tokens.csv").write_text("".join(rows))
    (folder / "audit.json").write_text(json.dumps(AUDIT))
    with ExitStack() as stack:

        def start(name, **flags):
            command = [programs / name, *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
            with (folder / f"{name}.log").open("w") as log:
                process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
            stack.callback(process.kill)
            return process

        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        peers = {"listen_peer_urls": peer, "initial_advertise_peer_urls": peer, "initial_cluster": f"default={peer}"}
        start("etcd", listen_client_urls=etcd, advertise_client_urls=etcd, unsafe_no_fsync="true", **peers)
        server = start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=api.port,
            tls_cert_file=api.certificate,
            tls_private_key_file=api.key,
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=api.key,
            service_account_signing_key_file=api.key,
            service_cluster_ip_range="10.0.0.0/24",
            endpoint_reconciler_type="none",
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",  # As on OpenShift.
            audit_policy_file="audit.json",
            audit_log_path="audit.log",
            kubelet_preferred_address_types="InternalIP",
        )
        until(lambda: server.poll() is not None or api.answers("/readyz"), timeout=120)
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        for crd in crds:
            api("POST", DEFINITIONS, crd)
        api("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        until(
            lambda: api.answers("rayjobs") and api.answers("rayclusters") and api.advertises("rayjobs", "rayclusters")
        )
        _grant_documented_role(api)
        # Only now: the garbage collector looks for new kinds just twice a minute.
        common = {"kubeconfig": api.kubeconfig("admin"), "leader_elect": "false", "secure_port": 0, "kube_api_qps": 500}
        start("kube-controller-manager", controllers="garbagecollector,job", **common)
        start("kube-scheduler", **common)
        yield api


def _grant_documented_role(api):
    manual = (Path(__file__).parents[3] / "docs/kuberay.md").read_text()
    role = api("POST", "roles", yaml.safe_load(manual.partition("```yaml\n")[2].partition("```")[0]))
    reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": role["metadata"]["name"]}
    binding = {"metadata": {"name": "user"}, "roleRef": reference, "subjects": [{"kind": "User", "name": "user"}]}
    api("POST", "rolebindings", binding)


def events(api, plural):
    """The namespace's changes to that kind, until the server ends."""
    with suppress(urllib3.exceptions.HTTPError):
        while True:
            yield from map(json.loads, api.open("GET", plural, watch="true"))
