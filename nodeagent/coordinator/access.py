"""Who may do what. Every RPC and every route passes through here, and one that is not listed is for admins alone."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from nodeagent.coordinator.audit import AuditLog
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.keyring import Keyring
from nodeagent.errors import DeniedError, NodeagentError, ThrottledError
from nodeagent.model.status import Credential, Role
from nodeagent.wire.server import Call

# These only look, and are audited only when they are refused.
_GLANCES = frozenset(
    {"GetFleet", "CheckJob", "HasSnapshot", "GetJob", "WatchJob", "ListJobs", "ListNodes", "ListGpus", "ListVenvs"}
    | {"WatchFleet", "GetUsage", "ListCredentials", "ServerReflectionInfo"}
    | {"GET /api/version", "GET /api/packages/gcs/{name}", "GET /api/jobs/", "GET /api/jobs/{id}"}
    | {"GET /web/", "GET /web/{name}", "GET /web/api/fleet", "GET /web/api/timeline", "GET /web/api/ended"}
    | {"GET /web/api/jobs/{id}"}
)
_UPLOADS = frozenset({"UploadSnapshot", "PUT /api/packages/gcs/{name}"})
# Of these, those that name a job ask `Caller.require_own`.
_DEEDS = _UPLOADS | {
    *("SubmitJob", "CancelJob", "UpdateJob", "ReadLogs", "ReadFiles", "GetRayCluster"),
    *("Exec", "Forward", "GetStacks", "PrefetchVenvs", "PruneVenvs", "RevokeCredentials"),
    *("POST /api/jobs/", "DELETE /api/jobs/{id}", "POST /api/jobs/{id}/stop"),
    *("GET /api/jobs/{id}/logs", "GET /api/jobs/{id}/logs/tail"),
    *("GET /web/api/jobs/{id}/logs", "POST /web/api/jobs/{id}/cancel"),
}
_ALLOWED = {Role.MEMBER: _GLANCES | _DEEDS, Role.MONITOR: {"GET /discovery"}, Role.JOIN: {"JoinNode"}}

_BURST_SECONDS = 20
MAX_OPEN_CALLS, MAX_OPEN_UPLOADS = 1000, 8


@dataclass(frozen=True)
class Caller:
    credential: Credential
    notes: dict[str, str] = field(default_factory=dict)  # For the audit log: what the call was about.

    @property
    def name(self) -> str:
        return self.credential.name

    @property
    def is_admin(self) -> bool:
        return self.credential.role is Role.ADMIN

    def may_enter(self, job: Job) -> bool:
        return self.is_admin or job.user == self.name

    def require_own(self, job: Job) -> Job:
        self.notes["job"] = job.id
        if not self.may_enter(job):
            raise DeniedError(f"job {job.id} is {job.user}'s, and you are {self.name}", hint="ask them, or an admin")
        return job


_caller: ContextVar[Caller] = ContextVar("caller")


def caller() -> Caller:
    """Of the call that is being served."""
    return _caller.get()


class Access:
    """The guard of the servers for users."""

    def __init__(self, keyring: Keyring, audit: AuditLog, requests_per_second: int) -> None:
        self._keyring, self._audit, self._rate = keyring, audit, requests_per_second
        self._busy_until: dict[str, float] = {}  # By user: when their allowance will be whole again.
        self._open: Counter[tuple[str, bool]] = Counter()  # By user, and by whether they are uploads.

    def recognize(self, token: str) -> Credential:
        return self._keyring.holder_of_token(token)

    @contextmanager
    def admit(self, call: Call) -> Iterator[Callable[[], None]]:
        who = Caller(credential := self.recognize(call.token))
        _caller.set(who)
        is_person = credential.role in (Role.ADMIN, Role.MEMBER)
        kind = (credential.name if is_person else f"the token {credential.id}", call.action in _UPLOADS)
        if credential is not self._keyring.owner:
            self._throttle(*kind)
        unrecorded = call.action not in _GLANCES and call.action != "GET /discovery"

        def record(outcome: str) -> None:
            nonlocal unrecorded
            unrecorded = False
            identity = {"user": credential.name, "role": credential.role, "credential": credential.id}
            self._audit.record(**identity, peer=call.peer, action=call.action, **who.notes, outcome=outcome)

        def check() -> None:
            self.recognize(call.token)
            if unrecorded:  # A stream may last for days.
                record("ok")

        self._open[kind] += 1
        try:
            if not who.is_admin and call.action not in _ALLOWED[credential.role]:
                raise DeniedError(f"that is not open to a {credential.role}'s token", hint="ask an admin")
            yield check
            if unrecorded:
                record("ok")
        except NodeagentError as error:
            if unrecorded or isinstance(error, DeniedError):
                record(f"{'denied' if isinstance(error, DeniedError) else 'failed'}: {error.message}")
            raise
        finally:
            self._open[kind] -= 1
            if unrecorded:
                record("interrupted")

    def _throttle(self, user: str, upload: bool) -> None:
        now, most = time.monotonic(), MAX_OPEN_UPLOADS if upload else MAX_OPEN_CALLS
        if self._open[user, upload] >= most:
            raise ThrottledError(f"{user} already has {most} {'uploads' if upload else 'calls'} under way")
        busy_until = max(self._busy_until.get(user, now), now) + 1 / self._rate
        if busy_until > now + _BURST_SECONDS:
            raise ThrottledError(f"{user} is over the limit of {self._rate} requests a second")
        self._busy_until[user] = busy_until
