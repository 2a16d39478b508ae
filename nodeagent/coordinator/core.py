"""The coordinator's decisions: events in, effects out. No clock, socket, disk or random source."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from nodeagent.coordinator import events as e
from nodeagent.coordinator import retries
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.job import Job, Presence
from nodeagent.coordinator.node import Node, NodeRecord
from nodeagent.coordinator.orders import FleetSettings, certain_death, heartbeat_for, order_for
from nodeagent.coordinator.prefetch import Prefetch, Prefetches
from nodeagent.model.attempt import Bundle, Goal, Order, Phase, Report
from nodeagent.model.node import Desired, Observed
from nodeagent.model.status import Failure, JobState
from nodeagent.scheduler.placement import number
from nodeagent.scheduler.queue import BEHIND, Start, schedule


class Core:
    def __init__(
        self, epoch: str, settings: FleetSettings, nodes: Iterable[NodeRecord] = (), jobs: Iterable[e.Submitted] = ()
    ) -> None:
        self.settings = settings
        self.nodes = {record.inventory.name: Node(record, Observed(record.inventory)) for record in nodes}
        self.jobs: dict[str, Job] = {}  # In order of arrival. One that has ended stays until `drop`.
        self.secrets: dict[str, Mapping[str, str]] = {}
        self.prefetches = Prefetches(self._new_id)
        self._epoch = epoch
        self._counter = 0  # Numbers both desired states and attempts.
        self._explained: list[Job] = []  # Queued jobs whose reason is not BEHIND.
        self._effects: list[e.Effect] = []  # Of the event in hand, like the next.
        self._reschedule = False
        for stored in jobs:
            self._add(stored)

    @property
    def members(self) -> list[Node]:
        """A forgotten node is still known, for the sake of what must be stopped there should it return."""
        return [node for node in self.nodes.values() if not node.record.forgotten]

    def handle(self, event: e.Event, now: float) -> list[e.Effect]:
        self._effects, self._reschedule = [], not isinstance(event, e.NodeObserved)
        self._dispatch(event, now)
        if self._reschedule:
            self._place(now)
            self._tell(self.prefetches.plan(self.jobs, self.secrets, self.members))
        return list(dict.fromkeys(self._effects))

    def drop(self, job_id: str) -> None:
        """Forgets a job that has ended and been saved."""
        del self.jobs[job_id], self.secrets[job_id]

    def desired(self, name: str) -> Desired:
        node = self.nodes[name]
        orders = [order_for(job, node, self.settings, self.secrets[job.id]) for job in node.jobs.values()]
        orders += [Order(attempt_id, Goal.STOP) for attempt_id in node.record.leftovers]
        orders += self.prefetches.orders(name)
        ended = (report.attempt_id for report in node.observed.reports if report.phase is Phase.ENDED)
        done = tuple(attempt_id for attempt_id in ended if attempt_id not in node.jobs)
        session, cleared = node.observed.session, node.record.cleared
        return Desired(self._epoch, self._count(), tuple(orders), done, session, cleared, heartbeat_for(node))

    def _dispatch(self, event: e.Event, now: float) -> None:
        match event:
            case e.Started():
                self._on_started(now)
            case e.Submitted():
                self._add(event)
            case e.CancelRequested(job_id, user):
                with self._changing(self.jobs[job_id], now) as job:
                    job.cancel(user, now)
            case e.UpdateRequested(job_id, time_limit, release):
                with self._changing(self.jobs[job_id], now) as job:
                    job.spec = replace(job.spec, time_limit=time_limit or job.spec.time_limit)
                    job.held &= not release
            case e.BackoffOver(job_id) if job_id in self.jobs:
                with self._changing(self.jobs[job_id], now) as job:
                    job.retry_at = None
            case e.PrefetchRequested(prefetch):
                self.prefetches.requested[prefetch.id] = prefetch
            case e.PrefetchWithdrawn(prefetch_id):
                self._tell(self.prefetches.withdraw(prefetch_id))
                self._effects.append(e.Announce(prefetch_id))
            case e.NodeConnected(observed):
                self._on_connected(observed, now)
            case e.NodeObserved(observed):
                node = self.nodes[observed.inventory.name]
                last = node.observed
                if node.connected and observed.session == last.session and observed.version >= last.version:
                    self._on_observed(node, observed, now)
            case e.NodeDisconnected(name, session) if session == self.nodes[name].observed.session:
                self._disconnect(self.nodes[name])
            case e.NodeTimedOut(name) if not self.nodes[name].connected:
                self.nodes[name].presence = Presence.GONE
                self._review(self.nodes[name], now)
            case e.LeaseRanOut(name, attempt_id):
                self._on_lease_ran_out(self.nodes[name], attempt_id, now)
            case e.DrainRequested(name, drain):
                with self._noting(self.nodes[name]) as node:
                    node.drain(drain)
                    self._enforce_drains(node, now)
            case e.DrainDue(name):
                with self._noting(self.nodes[name]) as node:
                    self._enforce_drains(node, now)
            case e.ResumeRequested(name, gpu):
                with self._noting(self.nodes[name]) as node:
                    node.resume(gpu)
            case e.ForgetRequested(name, user):
                self._forget(self.nodes[name], user, now)

    @contextmanager
    def _changing(self, job: Job, now: float) -> Iterator[Job]:
        """Draws the consequences of whatever is done to the job inside."""
        attempt, before = job.attempt, _decisions(job)
        yield job
        if attempt is not None:
            job.advance(lambda name: self.nodes[name].presence, now)
        if _decisions(job) == before:
            return
        self._effects += [e.SaveJob(job.id), e.Announce(job.id)]
        self._tell(attempt.nodes if attempt else ())
        if attempt is not None and attempt.ended_at is not None:
            self._release(attempt)
            self._back_off(job, now)

    @contextmanager
    def _noting(self, node: Node) -> Iterator[Node]:
        """The same for a node's record."""
        before = node.record
        yield node
        if node.record != before:
            self._effects += [e.SaveNode(node.name), e.SendDesired(node.name)]

    def _on_started(self, now: float) -> None:
        for node in self.members:
            self._effects.append(e.Remind(e.NodeTimedOut(node.name), self.settings.node_timeout))
            self._restart_leases(node)
        for job in self.jobs.values():
            self._back_off(job, now)

    def _add(self, submitted: e.Submitted) -> None:
        job = submitted.job
        self.jobs[job.id], self.secrets[job.id] = job, submitted.secrets
        if job.attempt:
            for name in job.attempt.nodes:
                self.nodes[name].jobs[job.attempt.id] = job
        else:
            job.reason = BEHIND

    def _on_connected(self, observed: Observed, now: float) -> None:
        name = observed.inventory.name
        if name not in self.nodes:
            self.nodes[name] = Node(NodeRecord(observed.inventory), observed)
            self._effects.append(e.SaveNode(name))
        self._on_observed(self.nodes[name], observed, now)
        self._review(self.nodes[name], now)
        self._tell([name])

    def _on_observed(self, node: Node, observed: Observed, now: float) -> None:
        before = _offer(node)
        with self._noting(node):
            node.observe(observed)
            for report in observed.reports:
                self._on_report(node, report, now)
            self._enforce_drains(node, now)
        self._reschedule |= _offer(node) != before
        self._restart_leases(node)
        self._tell([node.name] if heartbeat_for(node) else [])

    def _on_report(self, node: Node, report: Report, now: float) -> None:
        ended, job = report.phase is Phase.ENDED, node.jobs.get(report.attempt_id)
        if job and job.attempt:
            if ended and not job.attempt.has_ended_on(node.name):
                self._keep_log_ends(node, report)
            if job.attempt.is_news(node.name, report):
                with self._changing(job, now):
                    job.observe(node.name, report, now)
                self._effects.append(e.Announce(job.id))
            return
        self._tell([node.name] if ended else [])
        if prefetch := self.prefetches.observe(node.name, report):
            self._on_prefetch_report(prefetch, now)
            self._reschedule |= ended
        elif ended and report.attempt_id in node.record.leftovers:
            self._keep_log_ends(node, report)
            node.bury(report.attempt_id)
        elif report.phase is Phase.PREPARED:  # Nothing of it has run, and nobody is left who would start it.
            node.condemn(report.attempt_id)

    def _on_prefetch_report(self, prefetch: Prefetch, now: float) -> None:
        self._effects.append(e.Announce(prefetch.id))
        # One node's full disk is not the job's fault: it may well run on another.
        failure = prefetch.failed_on_all([name for name in prefetch.nodes if self.nodes[name].connected])
        if failure and (job := self.jobs.get(prefetch.id)) and job.state is JobState.QUEUED:
            with self._changing(job, now):
                job.fail_in_queue(failure, now)

    def _disconnect(self, node: Node) -> None:
        if not node.connected:
            return
        node.presence = Presence.AWAY
        self._effects.append(e.Remind(e.NodeTimedOut(node.name), self.settings.node_timeout))
        self._effects += map(e.Announce, [*self.prefetches.requested, *(job.id for job in node.jobs.values())])
        for report in node.observed.reports:
            if report.attempt_id in node.jobs:
                self._keep_log_ends(node, report)

    def _review(self, node: Node, now: float) -> None:
        for job in list(node.jobs.values()):
            with self._changing(job, now):
                self._effects.append(e.Announce(job.id))

    def _restart_leases(self, node: Node) -> None:
        for attempt_id, job in node.jobs.items():
            if seconds := certain_death(job.spec):
                self._effects.append(e.Remind(e.LeaseRanOut(node.name, attempt_id), seconds))

    def _on_lease_ran_out(self, node: Node, attempt_id: str, now: float) -> None:
        if (job := node.jobs.get(attempt_id)) is None:
            return
        self._disconnect(node)
        self._effects.append(e.HangUp(node.name))
        with self._changing(job, now):
            job.write_off(Failure(node.name, "the agent stopped answering, and the lease ran out", "lease_expired"))

    def _forget(self, node: Node, user: str, now: float) -> None:
        with self._noting(node):
            node.record = replace(node.record, forgotten=True)
            for job in list(node.jobs.values()):
                with self._changing(job, now):
                    job.write_off(Failure(node.name, f"the node was declared dead by {user}", "node_forgotten"))

    def _enforce_drains(self, node: Node, now: float) -> None:
        """Only on a node that can hear the stop. One that is away is dealt with when it returns."""
        deadlines = {drain: drain.deadline for drain in node.record.drains if drain.deadline is not None}
        if later := [deadline for deadline in deadlines.values() if deadline > now]:
            self._effects.append(e.Remind(e.DrainDue(node.name), min(later) - now))
        for drain in (drain for drain, deadline in deadlines.items() if deadline <= now and node.connected):
            for job in node.jobs_on(drain.gpu):
                if job.outcome is None:
                    with self._changing(job, now):
                        what = "a GPU of the job's" if drain.gpu else "the node"
                        job.interrupt(Failure(node.name, f"{what} was {drain.reason}", "drained"))
            for report in node.strangers():
                if drain.gpu in report.gpu_uuids or (drain.gpu is None and (report.gpu_uuids or report.workers)):
                    node.condemn(report.attempt_id)

    def _release(self, attempt: Attempt) -> None:
        self._reschedule = True
        for name in attempt.nodes:
            with self._noting(self.nodes[name]) as node:
                del node.jobs[attempt.id]
                if not attempt.has_ended_on(name):
                    node.condemn(attempt.id)

    def _back_off(self, job: Job, now: float) -> None:
        if job.retry_at is not None:
            self._effects.append(e.Remind(e.BackoffOver(job.id), min(job.retry_at - now, retries.MAX_BACKOFF)))

    def _place(self, now: float) -> None:
        reasons = {job.id: job.reason for job in self._explained if job.state is JobState.QUEUED}
        for job_id in reasons:
            self.jobs[job_id].reason = BEHIND
        self._explained = []
        waiting = [job for job in self.jobs.values() if job.may_start]
        queue = ((job.id, job.spec.group.shape) for job in waiting)
        suspects = {job.id: retries.suspects(job.past) for job in waiting if job.past}
        for decision in schedule(queue, [node.room() for node in self.members], suspects) if waiting else ():
            job = self.jobs[decision.job_id]
            if isinstance(decision, Start):
                with self._changing(job, now):
                    self._start(job, decision.bundles)
            else:
                job.reason = decision.reason
                reasons.setdefault(job.id, BEHIND)
                self._explained.append(job)
        self._effects += [e.Announce(job_id) for job_id, was in reasons.items() if self.jobs[job_id].reason != was]

    def _start(self, job: Job, bundles: tuple[Bundle, ...]) -> None:
        if job.spec.ray:
            drivers = 0 if job.spec.cluster else 1
            bundles = number(replace(bundle, workers=drivers if bundle.index == 0 else 0) for bundle in bundles)
        first = self.nodes[bundles[0].node].inventory
        attempt = Attempt(self._new_id(), len(job.past) + 1, bundles, first.address, first.simulated)
        job.start(attempt)
        self._tell(attempt.nodes)
        for name in attempt.nodes:
            self.nodes[name].jobs[attempt.id] = job
            if seconds := certain_death(job.spec):
                self._effects.append(e.Remind(e.LeaseRanOut(name, attempt.id), seconds))

    def _keep_log_ends(self, node: Node, report: Report) -> None:
        if report.log_ends:
            self._effects.append(e.SaveLogEnds(report.attempt_id, node.name, report.log_ends))

    def _tell(self, nodes: Iterable[str]) -> None:
        self._effects += map(e.SendDesired, nodes)

    def _new_id(self) -> str:
        """The epoch is random, so these are too: not even a restored database repeats one."""
        return hashlib.sha256(f"{self._epoch}/{self._count()}".encode()).hexdigest()[:16]

    def _count(self) -> int:
        self._counter += 1
        return self._counter


def _decisions(job: Job) -> object:
    """What must be saved, and sent to the nodes, when it changes. The rest they would report again."""
    of_job = (job.state, job.outcome, job.failure, job.spec.time_limit, job.held, job.retry_at)
    if (attempt := job.attempt) is None:
        return of_job
    return of_job, attempt.goal, attempt.resolution, attempt.written_off, job.spec.ray and _sparing(attempt)


def _sparing(attempt: Attempt) -> bool:
    return attempt.goal is Goal.STOP and attempt.driver_running


def _offer(node: Node) -> object:
    """What placement depends on, besides the jobs."""
    return node.record.inventory, node.inventory.foreign, [report.gpu_uuids for report in node.strangers()]
