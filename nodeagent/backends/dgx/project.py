"""The workloads of one Run:ai project, through the control plane."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from nodeagent.backends.dgx.api import Api, ConflictError, PassingError, table_in
from nodeagent.backends.dgx.bodies import WORKLOADS, variables_of
from nodeagent.backends.dgx.settings import Settings, origin
from nodeagent.errors import NotFoundError, RefusedError

Workload = Mapping[str, Any]


class Project:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.api = settings, Api(settings)

    @cached_property
    def ids(self) -> dict[str, str]:
        name = self.settings.project_name
        listed = self.api.pages("/api/v1/org-unit/projects", "projects", filterBy=f"name=={name}")
        found = [project for project in listed if project["name"] == name]
        if len(found) > 1 and (url := self.settings.cluster_url):
            found = [project for project in found if self._url_of(project["clusterId"]) == url] or found
        if not found:
            raise RefusedError(f"{self.settings.client_id} sees no project named {name}", "check project_name")
        if len(found) > 1:
            raise RefusedError(f"{len(found)} clusters have a project named {name}", "set cluster_url to one of them")
        return {"projectId": str(found[0]["id"]), "clusterId": found[0]["clusterId"]}

    @cached_property
    def cluster_url(self) -> str:
        if url := self.settings.cluster_url or self._url_of(self.ids["clusterId"]):
            return url
        raise RefusedError("Run:ai gives no https address for the project's cluster", "set cluster_url")

    def workloads(self, name: str = "") -> Iterator[Workload]:
        project = self.ids["projectId"]
        rules = f"projectId=={project}" + (f",name=={name}" if name else "")
        for workload in self.api.pages(WORKLOADS, "workloads", filterBy=rules):
            is_ours = str(workload["projectId"]) == project and not workload.get("deletedAt")
            if is_ours and name in ("", workload["name"]):
                yield workload

    def named(self, name: str) -> Workload | None:
        return next(self.workloads(name), None)

    def get(self, workload_id: str) -> Workload | None:
        with suppress(NotFoundError):
            workload: Workload = self.api.get(f"{WORKLOADS}/{workload_id}")
            return None if workload.get("deletedAt") else workload
        return None

    def variables(self, kind: str, workload_id: str) -> dict[str, str]:
        return variables_of(self.api.get(f"{WORKLOADS}/{kind}/{workload_id}").get("spec") or {})

    def pods(self, workload_id: str) -> list[Mapping[str, Any]]:
        with suppress(NotFoundError):
            pods = self.api.get(f"{WORKLOADS}/{workload_id}/pods").get("pods") or []
            return [pod for pod in pods if not pod.get("deletedAt")]
        return []

    def create(self, kind: str, body: Mapping[str, Any], unique: str) -> str:
        """Makes the workload once, however many answers are lost, and returns its id.

        The name is exact, never a prefix, so that a repeated request collides with the first. The variable `unique`
        then tells ours from somebody else's, for which this raises ConflictError.
        """
        ours, sent = variables_of(body["spec"])[unique], False

        def attempt() -> str:
            nonlocal sent
            if sent and (found := self.named(body["name"])):
                if self.variables(kind, found["id"]).get(unique) != ours:
                    raise ConflictError(f"somebody else has just made a workload named {body['name']}")
                return str(found["id"])
            sent = True
            try:
                return str(table_in(self.api.once("POST", f"{WORKLOADS}/{kind}", json={**body, **ids}))["workloadId"])
            except ConflictError as error:
                raise PassingError(error.message) from None  # The listing may be behind.

        ids = self.ids
        return self.api.retrying(attempt)

    def suspend(self, kind: str, workload_id: str) -> None:
        with suppress(NotFoundError, ConflictError):
            self.api.send("POST", f"{WORKLOADS}/{kind}/{workload_id}/suspend")

    def delete(self, kind: str, workload_id: str) -> None:
        with suppress(NotFoundError):
            self.api.send("DELETE", f"{WORKLOADS}/{kind}/{workload_id}")

    def _url_of(self, cluster_id: str) -> str | None:
        domain = self.api.get(f"/api/v1/clusters/{cluster_id}").get("domain") or ""
        with suppress(ValueError):
            return origin(domain if "://" in domain else f"https://{domain}")
        return None
