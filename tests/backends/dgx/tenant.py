"""A stand-in for a Run:ai tenant's control plane, written from the official API and its client's models."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web
from runai import models

from tests.backends.dgx.pods import Workload

CLIENT_ID, CLIENT_SECRET = "nodeagent-tests", "s3cret+of/the-tests"
PROJECT, PROJECT_ID, CLUSTER_ID = "research", "4500", "71f69d83-ba66-4822-adf5-55ce55efd210"
MAX_ARGS_CHARS = 10_000
KINDS = {
    "distributed": (models.DistributedCreationRequest, "Distributed"),
    "workspaces": (models.WorkspaceCreationRequest, "Workspace"),
}
THEN = "2026-01-01T00:00:00Z"


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class Fault:
    """Answers the next `times` requests whose "METHOD /path" matches with `status`."""

    request: str
    status: int | None  # None: the connection is cut.
    times: int = 1
    after_acting: bool = False
    retry_after: str | None = None
    delay: float = 0
    message: str = "injected"
    meanwhile: Callable[[], object] = lambda: None


def unknown_fields(sent, known, path=""):
    if isinstance(sent, list):
        return [field for pair in zip(sent, known, strict=True) for field in unknown_fields(*pair, path)]
    if not isinstance(sent, dict):
        return []
    deeper = (unknown_fields(value, known[key], f"{path}{key}.") for key, value in sent.items() if key in known)
    return [f"{path}{key}" for key in sent if key not in known] + [field for fields in deeper for field in fields]


def check(kind, body):
    """Refuses what the official client's model would not send. The model itself drops unknown fields silently."""
    try:
        known = KINDS[kind][0].from_dict(body).to_dict()
    except ValueError as error:
        raise Refusal(400, str(error)) from None
    if unknown := unknown_fields(body, known):
        raise Refusal(400, f"unknown fields: {unknown}")
    if body.get("masterSpecSameAsWorker") and "masterSpec" in body:
        raise Refusal(400, "masterSpec and masterSpecSameAsWorker exclude each other")
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", body["name"]):
        raise Refusal(400, "the name is not a DNS label")
    if len(body["spec"].get("args", "")) > MAX_ARGS_CHARS:
        raise Refusal(400, "args is too long")


class Tenant:
    def __init__(self, image):
        self.image = image
        self.url = None
        self.workloads = {}  # By id.
        self.created = []  # Deleted ones too.
        self.requests = []  # As "METHOD /path".
        self.tokens = {}  # When each expires.
        self.faults = []
        self.token_life = 3600
        self.page_size = 500
        self.projects = [{"name": PROJECT, "id": PROJECT_ID, "clusterId": CLUSTER_ID}]
        self.ignores_filters = False
        self.unschedulable = set()  # The kinds of workload that stay pending.
        self.always_a_master = False
        self.listings_behind = 0  # How many listings leave out the workload that was made last.
        self.admit = lambda body: None  # Sees each new workload, and may change or refuse it.

    def routes(self):
        workload = "/api/v1/workloads/{kind:distributed|workspaces}"
        return [
            web.post("/api/v2/token", self.token),
            web.post("/api/v1/token", self.old_token),
            web.get("/api/v1/org-unit/projects", self.list_projects),
            web.get(f"/api/v1/clusters/{CLUSTER_ID}", self.cluster),
            web.get("/api/v1/workloads", self.list_workloads),
            web.post(workload, self.create),
            web.get(workload + "/{id}", self.get_spec),
            web.delete(workload + "/{id}", self.delete),
            web.post(workload + "/{id}/suspend", self.suspend),
            web.get("/api/v1/workloads/{id}", self.get),
            web.get("/api/v1/workloads/{id}/pods", self.list_pods),
        ]

    def expire_tokens(self):
        self.tokens = dict.fromkeys(self.tokens, 0)

    def is_authorized(self, request):
        return self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "), 0) > time.monotonic()

    def count(self, request):
        return sum(bool(re.search(request, line)) for line in self.requests)

    def named(self, name):
        return next((workload for workload in self.workloads.values() if workload.name == name), None)

    @web.middleware
    async def front(self, request, handler):
        self.requests.append(line := f"{request.method} {request.path}")
        try:
            if not request.path.endswith("/token") and not self.is_authorized(request):
                raise Refusal(401, "the token is missing or has expired")
            fault = next((fault for fault in self.faults if fault.times and re.search(fault.request, line)), None)
            if fault is None:
                return await handler(request)
            fault.times -= 1
            if fault.after_acting:
                await handler(request)
        except Refusal as refusal:
            return web.json_response({"code": refusal.status, "message": refusal.message}, status=refusal.status)
        fault.meanwhile()
        await asyncio.sleep(fault.delay)
        if fault.status is None:
            request.transport.abort()
        headers = {"Retry-After": fault.retry_after} if fault.retry_after else {}
        body = {"code": fault.status, "message": fault.message}
        return web.json_response(body, status=fault.status or 500, headers=headers)

    async def token(self, request):
        form = dict(await request.post())
        if form != {"grant_type": "client_credentials", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}:
            raise Refusal(401, f"invalid credentials: {form}")  # As careless as a server may be.
        reply = models.OAuth2TokenResponse(access_token=self.grant(), token_type="Bearer", expires_in=self.token_life)
        return web.json_response(reply.to_dict())

    async def old_token(self, request):
        wanted = {"grantType": "client_credentials", "clientId": CLIENT_ID, "clientSecret": CLIENT_SECRET}
        if await request.json() != wanted:
            raise Refusal(401, "invalid credentials")
        return web.json_response({"accessToken": self.grant(), "expiresIn": self.token_life})

    def grant(self):
        self.tokens[token := secrets.token_hex(16)] = time.monotonic() + self.token_life
        return token

    def page(self, request, key, items):
        for rule in filter(None, "" if self.ignores_filters else request.query.get("filterBy", "").split(",")):
            field, operator, value = re.fullmatch(r"(\w+)(==|=\^)(.*)", rule).groups()
            items = [item for item in items if (str.__eq__ if operator == "==" else str.startswith)(item[field], value)]
        start = int(request.query.get("offset", 0))
        end = start + min(int(request.query.get("limit", 50)), self.page_size)
        return web.json_response({key: items[start:end], **({"next": end} if end < len(items) else {})})

    async def list_projects(self, request):
        return self.page(request, "projects", self.projects)

    async def cluster(self, request):
        reply = {"uuid": CLUSTER_ID, "tenantId": 1, "name": "dgx", "createdAt": THEN, "domain": self.url}
        models.DisplayedCluster.from_dict(reply)
        return web.json_response(reply)

    async def list_workloads(self, request):
        listed = list(self.workloads.values())
        if listed and self.listings_behind:
            self.listings_behind -= 1
            listed.pop()
        return self.page(request, "workloads", [summary(workload) for workload in listed])

    async def create(self, request):
        kind, body = request.match_info["kind"], await request.json()
        check(kind, body)
        if (body["projectId"], body["clusterId"]) != (PROJECT_ID, CLUSTER_ID):
            raise Refusal(404, "no such project")
        self.admit(body)
        workload = Workload(kind, body, self.image)
        if self.named(workload.name):
            raise Refusal(409, f"the workload {workload.name} already exists")
        if kind in self.unschedulable:
            workload.message = "the project is over its quota"
        else:
            workload.start(master=self.always_a_master)
        self.workloads[workload.id] = workload
        self.created.append(workload)
        return web.json_response(details(workload), status=202)

    def find(self, request):
        workload = self.workloads.get(request.match_info["id"])
        if workload is None or request.match_info.get("kind", workload.kind) != workload.kind:
            raise Refusal(404, "no such workload")
        return workload

    async def get(self, request):
        return web.json_response(summary(self.find(request)))

    async def get_spec(self, request):
        return web.json_response(details(self.find(request)))

    async def list_pods(self, request):
        workload = self.find(request)
        same = {"workloadId": workload.id, "clusterId": CLUSTER_ID, "tenantId": 1, "containers": []}
        same |= {"priorityClassName": "train"} | dict.fromkeys(["createdAt", "updatedAt", "k8sPhaseUpdatedAt"], THEN)
        pods = [{**same, "name": pod.name, "id": pod.id, "k8sPhase": pod.phase} for pod in reversed(workload.pods)]
        models.ListPods200Response.from_dict({"pods": pods})
        return web.json_response({"pods": pods})

    async def suspend(self, request):
        workload = self.find(request)
        workload.shown = "Stopping"
        asyncio.get_running_loop().run_in_executor(None, workload.suspend)
        return web.json_response({"code": 202, "message": "accepted"}, status=202)

    async def delete(self, request):
        """Answers at once. The workload is listed, and holds its name, until its pods are gone."""
        workload = self.find(request)
        if workload.shown != "Deleting":
            workload.shown = "Deleting"
            closing = asyncio.get_running_loop().run_in_executor(None, workload.close, 5)
            closing.add_done_callback(lambda _: self.workloads.pop(workload.id))
        return web.json_response({"code": 202, "message": "accepted"}, status=202)


def summary(workload):
    reply = {
        "id": workload.id,
        "name": workload.name,
        "type": KINDS[workload.kind][1],
        "phase": workload.phase,
        "phaseMessage": workload.message,
        "k8sPhase": workload.phase,
        "conditions": [],
        "deletedAt": None,
        "projectId": PROJECT_ID,
        "projectName": PROJECT,
        "clusterId": CLUSTER_ID,
        "namespace": f"runai-{PROJECT}",
        "tenantId": 1,
        "departmentId": "1",
        "departmentName": "default",
        "source": "Control-plane",
        "priority": 50,
        "priorityClassName": "train",
        "category": "Train",
        "submittedBy": CLIENT_ID,
        **dict.fromkeys(["createdAt", "updatedAt", "phaseUpdatedAt", "k8sPhaseUpdatedAt"], THEN),
        "runningPods": sum(pod.phase == "Running" for pod in workload.pods),
    }
    models.Workload.from_dict(reply)
    return reply


def details(workload):
    """Without `actualPhase`, which is optional."""
    return {
        "name": workload.name,
        "requestedName": workload.body["name"],
        "workloadId": workload.id,
        "projectId": int(PROJECT_ID),
        "clusterId": CLUSTER_ID,
        "createdBy": CLIENT_ID,
        "createdAt": THEN,
        "desiredPhase": "Running",
        "spec": workload.body["spec"],
    }
