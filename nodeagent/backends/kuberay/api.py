"""One namespace of a Kubernetes API server, through the official client, in plain dicts and with our errors."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from nodeagent.backends.executor import needs_extra
from nodeagent.backends.kuberay.rules import Json
from nodeagent.backends.kuberay.settings import Settings
from nodeagent.errors import DeniedError, NotFoundError, RefusedError, UnavailableError, UnknownCallerError

with needs_extra("kuberay"):
    import urllib3
    import websocket
    from kubernetes import client, config
    from kubernetes.stream import ws_client

BROKEN = (urllib3.exceptions.HTTPError, websocket.WebSocketException, client.ApiException, OSError)
_PAUSES = (0.1, 0.4, 1.5, 3)
_GROUPS = {"rayjobs": "/apis/ray.io/v1", "rayclusters": "/apis/ray.io/v1", "jobs": "/apis/batch/v1"}


class ConflictError(RefusedError):
    """It exists already, or is no longer the one that was meant."""


class Api:
    def __init__(self, settings: Settings) -> None:
        self._namespace = settings.namespace
        self._configuration = _configuration(settings)
        # The client's connections, with its TLS and proxy settings. Its `call_api` differs from release to release.
        self._http = client.rest.RESTClientObject(self._configuration).pool_manager

    def get(self, plural: str, name: str) -> Json | None:
        try:
            return self._json("GET", f"{plural}/{name}")
        except NotFoundError:
            return None

    def list(self, plural: str, **query: str) -> Json:
        return self._json("GET", plural, None, **query)

    def create(self, resource: Json) -> Json:
        return self._json("POST", f"{resource['kind'].lower()}s", resource, fieldValidation="Strict")

    def patch(self, plural: str, name: str, changes: Json) -> None:
        self._json("PATCH", f"{plural}/{name}", changes, fieldValidation="Strict")

    def delete(self, plural: str, resource: Json) -> None:
        """Starts to delete that very one. It stays until all that it owns has gone."""
        metadata = resource["metadata"]
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": metadata["uid"]}}
        with suppress(NotFoundError, ConflictError):
            self._json("DELETE", f"{plural}/{metadata['name']}", options)

    def open(self, method: str, path: str, body: Json | None = None, *, patience: float = 60, **query: str) -> Any:
        """The reply, unread. A request may arrive twice, since it is sent again if the server is busy or silent."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"timeout": urllib3.Timeout(connect=10, read=patience), "preload_content": False, "retries": False}
        data = None if body is None else json.dumps(body)
        for pause in (*_PAUSES, 0):
            try:
                headers = {**self._credentials(), "Content-Type": kind, "User-Agent": "nodeagent"}
                reply = self._http.request(method, self._url(path, query), body=data, headers=headers, **options)
                if reply.status < 300:
                    return reply
                problem = _message(reply.data)
            except BROKEN as error:
                problem = str(getattr(error, "reason", None) or error)
            else:
                self._refuse(reply.status, problem)
            time.sleep(pause)
        raise self._unavailable(problem)

    def channels(self, path: str, **query: Any) -> websocket.WebSocket:
        """A WebSocket whose messages each start with the number of a channel."""
        url = self._url(path, query).replace("http", "ws", 1)
        try:
            headers = {**self._credentials(), "sec-websocket-protocol": "v4.channel.k8s.io"}
            stream: websocket.WebSocket = ws_client.create_websocket(self._configuration, url, headers)
        except BROKEN as error:
            if isinstance(error, websocket.WebSocketBadStatusException) and error.status_code in (401, 403):
                self._refuse(error.status_code, _message(error.resp_body or b""))
            raise self._unavailable(f"{path}: {str(error).partition(' -+-+- ')[0]}") from None
        return stream

    def _json(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        reply = self.open(method, path, body, **query)
        try:
            return dict(json.loads(reply.data))
        except (*BROKEN, ValueError) as error:
            raise self._unavailable(f"its answer is unreadable: {error}") from None

    def _url(self, path: str, query: dict[str, Any]) -> str:
        group = _GROUPS.get(path.partition("/")[0], "/api/v1")
        return f"{self._configuration.host}{group}/namespaces/{self._namespace}/{path}?{urlencode(query, doseq=True)}"

    def _credentials(self) -> dict[str, str]:
        """Asked for each time, since the client renews a token that has expired."""
        return {each["key"]: each["value"] for each in self._configuration.auth_settings().values() if each["value"]}

    def _refuse(self, status: int, problem: str) -> None:
        if status == 401:
            raise UnknownCallerError(f"{self._configuration.host} does not accept the credentials", "log in again")
        if status == 403:
            raise DeniedError(f"Kubernetes refused: {problem}", "docs/kuberay.md has the Role that nodeagent needs")
        if status == 404 and problem.startswith(("404 page not found", "the server could not find the requested")):
            raise RefusedError(f"{self._configuration.host} does not serve ray.io/v1", "install the KubeRay operator")
        if status < 500 and status != 429:
            raise {404: NotFoundError, 409: ConflictError}.get(status, RefusedError)(f"Kubernetes refused: {problem}")

    def _unavailable(self, problem: str) -> UnavailableError:
        return UnavailableError(f"cannot reach Kubernetes at {self._configuration.host}: {problem}")


def lines(reply: Any) -> Iterator[bytes]:
    """Those of a streamed reply, as they come. The last has no end only if the reply was complete."""
    rest = b""
    try:
        for piece in reply.stream(1 << 16):
            *whole, rest = (rest + piece).split(b"\n")
            yield from (line + b"\n" for line in whole)
        if rest:
            yield rest
    finally:
        reply.close()


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])[:2000]
    except (ValueError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()


def _configuration(settings: Settings) -> Any:
    result = client.Configuration()
    path = os.path.expanduser(settings.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    found = any(Path(each).is_file() for each in path.split(os.pathsep))
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not (settings.kubeconfig or settings.context)
    if not (found or in_pod):
        raise RefusedError(f"there is no kubeconfig at {path}", "set KUBECONFIG, or the kubeconfig argument")
    try:
        if found:
            config.load_kube_config(path, settings.context, result, persist_config=False)
        else:
            config.load_incluster_config(result)
    except Exception as error:  # The loader lets anything through. A parser's message would quote the file's secrets.
        problem = str(error) if isinstance(error, config.ConfigException | OSError) else "it is malformed"
        raise RefusedError(f"cannot use {path if found else 'the service account'}: {problem}") from None
    return result
