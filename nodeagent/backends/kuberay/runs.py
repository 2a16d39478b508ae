"""Makes, finds and ends jobs and clusters in one namespace."""

import base64
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from nodeagent.backends.executor import in_use, not_found
from nodeagent.backends.kuberay import streams
from nodeagent.backends.kuberay.api import Api, ConflictError
from nodeagent.backends.kuberay.manifests import RUN, STOP_FILE, owned, secret_name
from nodeagent.backends.kuberay.rules import Json
from nodeagent.backends.kuberay.states import PLURALS, STOPPED, VERDICT, Seen, Verdict, container, dig, is_over
from nodeagent.backends.kuberay.watching import changes
from nodeagent.backends.work import Kind, require_name
from nodeagent.errors import DeniedError, NodeagentError, NotFoundError, RefusedError, UnavailableError

_PATIENCE = 300  # Seconds for pods to end.
_STOP_PATIENCE = 30  # And for Ray to end a command.
_KEPT_LOG = 100_000  # Characters.
_LOG_KEY = "log"  # In the Secret, since a failed command may have printed one.


class Runs:
    def __init__(self, api: Api) -> None:
        self.api = api

    def find(self, kind: Kind, name: str) -> Seen:
        require_name(name)
        resource = self.api.get(PLURALS[kind], name)
        if resource is None or not _is_ours(resource):
            raise not_found(kind, name)
        return self._settled(Seen(resource, self._pods(f"{RUN}={_run(resource)}")))

    def find_all(self) -> list[Seen]:
        resources = [each for plural in PLURALS.values() for each in self.api.list(plural, labelSelector=RUN)["items"]]
        pods = self._pods(RUN)
        ours = filter(_is_ours, resources)
        return [self._settled(Seen(each, [pod for pod in pods if _run(pod) == _run(each)])) for each in ours]

    def follow(self, first: Seen, timeout: float | None = None) -> Iterator[Seen]:
        """Up to and including its end."""
        with closing(changes(self.api, first, timeout)) as all_seen:
            for seen in all_seen:
                if seen.status.state.ended:
                    # The pods' watch may lag behind, and the exit code is with the submitter.
                    lags = seen.has_result and not seen.gone
                    yield Seen(seen.resource, self._pods(f"{RUN}={seen.run}")) if lags else self._settled(seen)
                    return
                yield seen

    def create(self, kind: Kind, main: Json, dependents: list[Json]) -> Seen:
        resource = self._claim(kind, main)
        try:
            for each in dependents:
                with suppress(ConflictError):  # Its name is this run's alone: the request has arrived twice.
                    self.api.create(owned(each, resource, blocking=True))
        except BaseException:
            with suppress(NodeagentError):
                self.api.delete(PLURALS[kind], resource)
            raise
        return Seen(resource, [])

    def delete(self, seen: Seen) -> None:
        self.api.delete(seen.plural, seen.resource)
        self._until(seen, lambda now: now.gone)

    def cancel(self, job: Seen) -> None:
        """Ends a job, and keeps the RayJob and its submitter, which hold the status and the log."""
        if not job.status.state.ended:
            self._record(job, STOPPED)
        self._stop_command(job)  # First, so that the end of the log is copied while the cluster is still up.
        if not job.has_result:  # A suspended one too, or its queue could still start it.
            self._release(job)
            job = self._until(job, lambda now: now.is_settled)
            job = Seen(job.resource, self._pods(f"{RUN}={job.run}"))
        has_log = job.submitter and (is_over(job.submitter) or self._stop_command(job))
        batch = None if has_log else self.api.get("jobs", job.name)
        if batch and _run(batch["spec"]["template"]) == job.run:
            self.api.delete("jobs", batch)
        self._until(job, lambda now: now.is_idle)

    def secret(self, seen: Seen, key: str) -> str | None:
        value = dig(self.api.get("secrets", secret_name(seen.name, seen.run)), "data", key)
        return base64.b64decode(value).decode() if value else None

    def logs(self, first: Seen, follow: bool) -> Iterator[str]:
        """A job's is its submitter's, and a cluster's its head's."""
        seen, pod_id, log, sent, skip = first, None, None, 0, 0
        while True:
            if seen.false_start or (seen.recorded and seen.recorded != STOPPED):
                yield self._false_start_log(seen) if seen.false_start else self.secret(seen, _LOG_KEY) or ""
                return
            pod = _speaker(seen)
            if pod and pod["metadata"]["uid"] != pod_id:
                # A submitter that replaces another prints the log from its start.
                pod_id, log, skip = pod["metadata"]["uid"], streams.PodLog(self.api, pod), sent
            for text in log.read(follow=follow) if log else ():
                text, skip = text[skip:], max(0, skip - len(text))
                sent += len(text) if seen.kind is Kind.JOB else 0
                yield text
            if not (log and log.broke_off) and (not follow or seen.status.state.ended):
                return
            time.sleep(0.2)
            fresh = self.follow(seen)
            next(fresh)  # As it was before the log was read.
            seen = next((now for now in fresh if now.status.state.ended or _is_speaking(now)), seen)

    def _claim(self, kind: Kind, main: Json) -> Json:
        name = main["metadata"]["name"]
        for _ in range(3):
            with suppress(ConflictError):
                return self.api.create(main)
            other = self.api.get(PLURALS[kind], name)
            if other and _run(other) == _run(main):  # The request has arrived twice.
                return other
            if other and not _run(other):
                raise RefusedError(f"a {main['kind']} named {name} already exists, and is not nodeagent's")
            with suppress(NotFoundError):
                seen = self.find(kind, name)
                if not (seen.status.state.ended or "deletionTimestamp" in seen.resource["metadata"]):
                    break
                self.delete(seen)
        raise in_use(kind, name)

    def _pods(self, selector: str) -> list[Json]:
        return list(self.api.list("pods", labelSelector=selector)["items"])

    def _settled(self, seen: Seen) -> Seen:
        """Whoever first sees a false start ends it, since its pods cannot, and they hold GPUs."""
        if false_start := seen.false_start:
            with suppress(DeniedError, NotFoundError, ConflictError):
                if log := self._false_start_log(seen):
                    self.api.patch("secrets", secret_name(seen.name, seen.run), {"stringData": {_LOG_KEY: log}})
                self._release(seen, false_start[1])
        return seen

    def _false_start_log(self, seen: Seen) -> str:
        assert seen.false_start
        pod = seen.false_start[0]
        # In this order, since the container restarts at any moment.
        current, previous = ("".join(streams.PodLog(self.api, pod).read(previous=each)) for each in ("false", "true"))
        return (previous or current)[-_KEPT_LOG:] or self.secret(seen, _LOG_KEY) or ""

    def _record(self, seen: Seen, verdict: Verdict | None, **spec: object) -> None:
        annotations = {VERDICT: json.dumps(verdict)} if verdict else {}
        metadata = {"uid": seen.resource["metadata"]["uid"], "annotations": annotations}
        self.api.patch(seen.plural, seen.name, {"metadata": metadata, "spec": spec})

    def _release(self, seen: Seen, verdict: Verdict | None = None) -> None:
        """Has the operator take the Ray pods away. To suspend a job would take its submitter, and its log, as well."""
        self._record(seen, verdict, **({"activeDeadlineSeconds": 1} if seen.kind is Kind.JOB else {"suspend": True}))

    def _stop_command(self, job: Seen) -> bool:
        """Asks a running submitter to stop the command, and says whether it has ended."""
        if not (job.submitter and _is_speaking(job)):
            return False
        with suppress(UnavailableError):  # It may just have ended by itself.
            streams.execute(self.api, job.submitter, "touch", STOP_FILE)
        with suppress(UnavailableError):
            return bool(self._until(job, lambda now: not now.submitter or is_over(now.submitter), _STOP_PATIENCE))
        return False

    def _until(self, first: Seen, condition: Callable[[Seen], bool], timeout: float = _PATIENCE) -> Seen:
        try:
            with closing(changes(self.api, first, timeout)) as all_seen:
                return next(seen for seen in all_seen if seen.gone or condition(seen))
        except TimeoutError as error:
            raise UnavailableError(str(error), "check the KubeRay operator, and the nodes of its pods") from None


def _run(resource: Json) -> str | None:
    return dig(resource, "metadata", "labels", RUN) or None


def _is_ours(resource: Json) -> bool:
    """The cluster that the operator makes for a job has the job's labels, and is only a part of that job."""
    owners = resource["metadata"].get("ownerReferences", ())
    return bool(_run(resource)) and all(owner["kind"] != "RayJob" for owner in owners)


def _speaker(seen: Seen) -> Json | None:
    return seen.submitter if seen.kind is Kind.JOB else seen.head


def _is_speaking(seen: Seen) -> bool:
    pod = _speaker(seen)
    return pod is not None and "running" in container(pod).get("state", {})
