"""Calls to Run:ai: the token, timeouts and back-off. No body is ever logged, and no error repeats a secret."""

import json
import logging
import math
import os
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote_plus

import httpx

from nodeagent.backends.dgx.settings import Settings
from nodeagent.backends.executor import MASK
from nodeagent.errors import DeniedError, NotFoundError, RefusedError, UnavailableError, UnknownCallerError

T = TypeVar("T")
_log = logging.getLogger(__name__)
_LONGEST_PAUSE = 30
_GRANT = "client_credentials"


class ConflictError(RefusedError):
    """The name is taken, or the workload is in no state for that."""


class PassingError(UnavailableError):
    """One try failed, and the server may or may not have acted."""

    retry_after = 0.0


class ExpiredError(UnknownCallerError):
    """The server did not take the token."""


class Api:
    """Many threads may share it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        try:
            self.tls = ssl.create_default_context(cafile=settings.ca_file and os.path.expanduser(settings.ca_file))
        except OSError as error:
            raise RefusedError(f"cannot read certificates from the ca_file {settings.ca_file}: {error}") from None
        self._http = httpx.Client(base_url=settings.base_url, timeout=settings.request_timeout, verify=self.tls)
        self._hidden: set[str] = set()
        self.hide(settings.client_secret)
        self._lock = threading.Lock()
        self._token = ""
        self._renew_at = -math.inf

    def get(self, path: str, **query: Any) -> Any:
        return self.retrying(lambda: table_in(self.once("GET", path, params=query)))

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """For requests that do no harm when repeated."""
        return self.retrying(lambda: self.once(method, path, **options))

    def pages(self, path: str, key: str, **query: Any) -> Iterator[dict[str, Any]]:
        offset = 0
        while True:
            page = self.get(path, offset=offset, limit=500, **query)
            yield from page.get(key) or []
            if (following := page.get("next") or 0) <= offset:
                return
            offset = following

    def once(self, method: str, path: str, **options: Any) -> httpx.Response:
        return self.authorized(lambda headers: self._request(method, path, headers=headers, **options))

    def authorized(self, call: Callable[[dict[str, str]], T]) -> T:
        token = self._fresh_token()
        try:
            return call({"Authorization": f"Bearer {token}"})
        except ExpiredError:
            return call({"Authorization": f"Bearer {self._fresh_token(instead_of=token)}"})

    def retrying(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._settings.retry_time
        pause = min(0.5, self._settings.poll_interval)
        while True:
            try:
                return call()
            except PassingError as error:
                wait = max(error.retry_after, pause * random.uniform(0.5, 1))
                if time.monotonic() + wait > deadline:
                    raise UnavailableError(error.message, "again later") from None
                _log.info("%s; trying again in %.1f s", error.message, wait)
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def hide(self, *secrets: str) -> None:
        """From errors, since a server may quote the request that it refuses, in any of the forms that it had there."""
        for secret in filter(None, secrets):
            variable = secret.replace("$", "$$")
            in_json = [json.dumps(variable, ensure_ascii=each)[1:-1] for each in (True, False)]
            self._hidden.update([secret, quote_plus(secret, errors="replace"), variable, *in_json])

    def error(self, request: str, status: int, body: str, retry_after: str | None = None) -> Exception:
        for secret in sorted(self._hidden.copy(), key=len, reverse=True):
            body = body.replace(secret, MASK)
        message = f"Run:ai answered {request} with {status}: {' '.join(body.split()):.500}"
        if status in (408, 429) or status >= 500:
            passing = PassingError(message)
            passing.retry_after = float(retry_after) if retry_after and retry_after.isdecimal() else 0
            return passing
        if status == 403:
            return DeniedError(message, f"give {self._settings.client_id} a role in {self._settings.project_name}")
        return {401: ExpiredError, 404: NotFoundError, 409: ConflictError}.get(status, RefusedError)(message)

    def unreachable(self, url: object, error: BaseException) -> Exception:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return RefusedError(f"the certificate of {url} is not trusted: {error}", "set ca_file")
        return PassingError(f"cannot reach Run:ai at {url}: {str(error) or type(error).__name__}")

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.RequestError as error:
            raise self.unreachable(error.request.url.netloc.decode(), error) from None
        if response.is_success:
            return response
        body = response.text
        with suppress(ValueError, KeyError, TypeError):
            body = f"{response.json()['message']} {response.json().get('details') or ''}"
        request = f"{method} {response.url.path}"
        raise self.error(request, response.status_code, body, response.headers.get("Retry-After"))

    def _fresh_token(self, instead_of: str | None = None) -> str:
        with self._lock:
            if self._token == instead_of or time.time() >= self._renew_at:  # By the clock that runs on during sleep.
                self._token, life = self._grant()
                self._renew_at = time.time() + 0.8 * life
                self.hide(self._token)
            return self._token

    def _grant(self) -> tuple[str, float]:
        """A token, and the seconds for which it lasts."""
        try:
            response = self._ask_for_token(self._settings.client_id, self._settings.client_secret)
        except RefusedError as error:
            hint = error.hint or "check base_url, client_id and client_secret"
            raise UnknownCallerError(error.message, hint) from None
        reply = table_in(response)
        if not (token := reply.get("access_token") or reply.get("accessToken")):
            raise RefusedError(f"{response.url} gave no token", "check base_url")
        return token, reply.get("expires_in") or reply.get("expiresIn") or math.inf

    def _ask_for_token(self, client: str, secret: str) -> httpx.Response:
        try:
            form = {"grant_type": _GRANT, "client_id": client, "client_secret": secret}
            return self._request("POST", "/api/v2/token", data=form)
        except NotFoundError:  # An older tenant.
            body = {"grantType": _GRANT, "clientId": client, "clientSecret": secret}
            return self._request("POST", "/api/v1/token", json=body)


def table_in(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(reply := response.json(), dict):
            return reply
    raise RefusedError(f"{response.url.copy_with(query=None)} did not answer as Run:ai does", "check base_url")
