"""What follows from the nodes' word, from their silence, and from what admins say of them. Part of the pure core."""

from dataclasses import replace

from nodeagent.coordinator import events as e
from nodeagent.coordinator.books import Books
from nodeagent.coordinator.job import Presence
from nodeagent.coordinator.node import Node, NodeRecord
from nodeagent.coordinator.orders import heartbeat_for
from nodeagent.coordinator.prefetch import Prefetch, Prefetches
from nodeagent.model.attempt import Phase, Report
from nodeagent.model.node import Observed
from nodeagent.model.status import Failure, JobState


class Watch:
    def __init__(self, books: Books, prefetches: Prefetches, node_timeout: float) -> None:
        self._books, self._prefetches, self._timeout = books, prefetches, node_timeout

    def start(self) -> None:
        """Every node's silence counts from now."""
        for node in self._books.nodes.values():
            self._books.effects.append(e.Remind(e.NodeTimedOut(node.name), self._timeout))
            self._restart_leases(node)
            self._books.offer(node)

    def handle(self, event: e.Event, now: float) -> None:
        nodes = self._books.nodes
        match event:
            case e.NodeConnected(observed):
                self._on_connected(observed, now)
            case e.NodeObserved(observed):
                node = nodes[observed.inventory.name]
                last = node.observed
                if node.connected and observed.session == last.session and observed.version >= last.version:
                    self._on_observed(node, observed, now)
            case e.NodeDisconnected(name, session) if session == nodes[name].observed.session:
                self._disconnect(nodes[name])
            case e.NodeTimedOut(name) if not nodes[name].connected:
                nodes[name].presence = Presence.GONE
                self._offer_anew(nodes[name])
                self._review(nodes[name], now)
            case e.LeaseRanOut(name, attempt_id):
                self._on_lease_ran_out(nodes[name], attempt_id, now)
            case e.DrainRequested(name, drain):
                with self._books.noting(nodes[name]) as node:
                    node.drain(drain)
                    self._enforce_drains(node, now)
            case e.DrainDue(name):
                with self._books.noting(nodes[name]) as node:
                    self._enforce_drains(node, now)
            case e.ResumeRequested(name, gpu):
                with self._books.noting(nodes[name]) as node:
                    node.resume(gpu)
            case e.ForgetRequested(name, user):
                self._forget(nodes[name], user, now)

    def _on_connected(self, observed: Observed, now: float) -> None:
        name = observed.inventory.name
        if name not in self._books.nodes:
            self._books.nodes[name] = Node(NodeRecord(observed.inventory), observed)
            self._books.effects.append(e.SaveNode(name))
        self._on_observed(self._books.nodes[name], observed, now)
        self._review(self._books.nodes[name], now)
        self._offer_anew(self._books.nodes[name])
        self._books.tell([name])

    def _on_observed(self, node: Node, observed: Observed, now: float) -> None:
        before = _offer(node)
        with self._books.noting(node):
            node.observe(observed)
            self._books.absent.discard(node.name)
            for report in observed.reports:
                self._on_report(node, report, now)
            self._enforce_drains(node, now)
        if _offer(node) != before:
            self._offer_anew(node)
        self._restart_leases(node)
        self._books.tell([node.name] if heartbeat_for(node) else [])

    def _on_report(self, node: Node, report: Report, now: float) -> None:
        ended, job = report.phase is Phase.ENDED, node.jobs.get(report.attempt_id)
        if job and job.attempt:
            if ended and not job.attempt.has_ended_on(node.name):
                self._keep_log_ends(node, report)
                self._books.await_stall(job)
            if job.held and (report.workers or not ended):
                with self._books.changing(job, now):
                    job.held = False
            if job.attempt and job.attempt.is_news(node.name, report):
                with self._books.changing(job, now):
                    job.observe(node.name, report, now)
                self._books.effects.append(e.Announce(job.id))
            return
        self._books.tell([node.name] if ended else [])
        if prefetch := self._prefetches.observe(node.name, report):
            self._on_prefetch_report(prefetch, now)
            self._books.reschedule |= ended
        elif ended and report.attempt_id in node.record.leftovers:
            self._keep_log_ends(node, report)
            node.bury(report.attempt_id)
        elif report.phase in (Phase.PREPARED, Phase.JOINED):  # No worker has run, and nobody would start one.
            node.condemn(report.attempt_id)

    def _on_prefetch_report(self, prefetch: Prefetch, now: float) -> None:
        self._books.effects.append(e.Announce(prefetch.id))
        # One node's full disk is not the job's fault: it may well run on another.
        failure = prefetch.failed_on_all([name for name in prefetch.nodes if self._books.nodes[name].connected])
        if failure and (job := self._books.jobs.get(prefetch.id)) and job.state is JobState.QUEUED:
            with self._books.changing(job, now):
                job.fail_in_queue(failure, now)
            self._books.reschedule = True

    def _disconnect(self, node: Node) -> None:
        if not node.connected:
            return
        node.presence = Presence.AWAY
        self._books.absent.add(node.name)
        self._offer_anew(node)
        self._books.effects.append(e.Remind(e.NodeTimedOut(node.name), self._timeout))
        self._books.effects += map(e.Announce, [*self._prefetches.requested, *(job.id for job in node.jobs.values())])
        for report in node.observed.reports:
            if report.attempt_id in node.jobs:
                self._keep_log_ends(node, report)

    def _offer_anew(self, node: Node) -> None:
        self._books.offer(node)
        self._books.effects.append(e.Remind(e.PlacementDue(), 0))

    def _review(self, node: Node, now: float) -> None:
        for job in list(node.jobs.values()):
            with self._books.changing(job, now):
                self._books.effects.append(e.Announce(job.id))

    def _restart_leases(self, node: Node) -> None:
        for attempt_id, job in node.jobs.items():
            self._books.restart_lease(job, attempt_id, node.name)

    def _on_lease_ran_out(self, node: Node, attempt_id: str, now: float) -> None:
        if (job := node.jobs.get(attempt_id)) is None:
            return
        self._disconnect(node)
        self._books.effects.append(e.HangUp(node.name))
        with self._books.changing(job, now):
            job.write_off(Failure(node.name, "the agent stopped answering, and the lease ran out", "lease_expired"))

    def _forget(self, node: Node, user: str, now: float) -> None:
        """A lease is a promise that no admin's mistake may break, so such a job still waits for it to run out."""
        with self._books.noting(node):
            node.record = replace(node.record, forgotten=True)
            for job in [job for job in node.jobs.values() if not job.spec.lease]:
                with self._books.changing(job, now):
                    job.write_off(Failure(node.name, f"the node was declared dead by {user}", "node_forgotten"))
                self._books.effects += [e.SaveJob(job.id), e.Announce(job.id)]

    def _enforce_drains(self, node: Node, now: float) -> None:
        """Only on a node that can hear the stop. One that is away is dealt with when it returns."""
        deadlines = {drain: drain.deadline for drain in node.record.drains if drain.deadline is not None}
        if later := [deadline for deadline in deadlines.values() if deadline > now]:
            self._books.effects.append(e.Remind(e.DrainDue(node.name), min(later) - now))
        for drain in (drain for drain, deadline in deadlines.items() if deadline <= now and node.connected):
            for job in node.jobs_on(drain.gpu):
                if job.outcome is None:
                    with self._books.changing(job, now):
                        what = "a GPU of the job's" if drain.gpu else "the node"
                        job.interrupt(Failure(node.name, f"{what} was {drain.reason}", "drained"))
            for report in node.strangers():
                if drain.gpu in report.gpu_uuids or (drain.gpu is None and (report.gpu_uuids or report.workers)):
                    node.condemn(report.attempt_id)

    def _keep_log_ends(self, node: Node, report: Report) -> None:
        if report.log_ends:
            self._books.effects.append(e.SaveLogEnds(report.attempt_id, node.name, report.log_ends))


def _offer(node: Node) -> object:
    """What placement depends on, besides the jobs."""
    strangers = [report.gpu_uuids for report in node.strangers() if report.gpu_uuids]
    return node.state, node.record.inventory, node.inventory.foreign, strangers
