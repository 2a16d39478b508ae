"""The coordinator's decisions: events in, effects out. No clock, socket, disk or random source."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nodeagent.coordinator import events as e
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.books import Books
from nodeagent.coordinator.chains import Chains
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.line import Line
from nodeagent.coordinator.node import Node, NodeRecord
from nodeagent.coordinator.orders import FleetSettings, heartbeat_for, order_for, renewed
from nodeagent.coordinator.prefetch import Prefetches
from nodeagent.coordinator.watch import Watch
from nodeagent.model.attempt import Goal, Order, Phase, Report
from nodeagent.model.node import Desired
from nodeagent.model.status import Reason
from nodeagent.scheduler.placement import number
from nodeagent.scheduler.scheduler import Pause, Preempt
from nodeagent.scheduler.state import Start

_CHANGE_THE_QUEUE = (
    *(e.Started, e.PlacementDue, e.BackoffOver, e.PrefetchRequested, e.PrefetchWithdrawn, e.Submitted),
    *(e.ArraySubmitted, e.CancelRequested, e.UpdateRequested, e.DrainRequested, e.ResumeRequested, e.ForgetRequested),
)


class Core:
    def __init__(
        self, epoch: str, settings: FleetSettings, nodes: Iterable[NodeRecord] = (), jobs: Iterable[e.Submitted] = ()
    ) -> None:
        self.settings = settings
        self.line, self.chains = Line(settings.policy), Chains()
        self.scheduler = self.line.scheduler
        self._books = Books(nodes, self.line)
        self.job_counts: Counter[str] = Counter()  # By user.
        self.nodes, self.jobs = self._books.nodes, self._books.jobs
        self.secrets: dict[str, Mapping[str, str]] = {}
        self.prefetches = Prefetches(self._new_id, self.scheduler)
        self._watch = Watch(self._books, self.prefetches, settings.node_timeout)
        self._epoch = epoch
        self._counter = 0  # Numbers both desired states and attempts.
        for stored in jobs:
            self._add(stored)

    @property
    def members(self) -> list[Node]:
        """A forgotten node is still known, for the sake of what must be stopped there should it return."""
        return [node for node in self.nodes.values() if not node.record.forgotten]

    def handle(self, event: e.Event, now: float) -> list[e.Effect]:
        self._books.effects, self._books.reschedule = [], isinstance(event, _CHANGE_THE_QUEUE)
        self._dispatch(event, now)
        self._follow_chains(now)
        if self._books.reschedule:
            self._place(now)
            self._books.tell(self.prefetches.plan(self.jobs, self.secrets, now))
        return list(dict.fromkeys(self._books.effects))

    def drop(self, job_id: str) -> None:
        """Forgets a job that has ended and been saved."""
        self.job_counts[self.jobs[job_id].user] -= 1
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

    def renewal(self, name: str, last: Desired) -> Desired:
        """Says nothing new but that the leases go on, so it needs no commit."""
        orders = tuple(renewed(order, self.nodes[name]) for order in last.orders)
        return replace(last, version=self._count(), orders=orders)

    def named(self, job_or_array_id: str) -> list[Job]:
        job = self.jobs.get(job_or_array_id)
        return [job] if job else list(self.chains.arrays.get(job_or_array_id, {}).values())

    def strays_of(self, job_id: str) -> list[tuple[Node, Report]]:
        """Where the job is running in an attempt that this database has no record of."""
        found = ((node, report) for node in self.members for report in node.strangers() if report.job_id == job_id)
        return [(node, report) for node, report in found if report.gpu_uuids or report.workers]

    def _dispatch(self, event: e.Event, now: float) -> None:
        match event:
            case e.Started():
                self._watch.start()
                for job in self.jobs.values():
                    self.line.sync(job, now)
                    self._books.back_off(job, now)
                    self._books.await_stall(job)
            case e.Submitted() | e.ArraySubmitted():
                for submitted in event.members if isinstance(event, e.ArraySubmitted) else [event]:
                    self._add(submitted)
                    self.line.sync(submitted.job, now)
            case e.CancelRequested(name, user):
                for job in self.named(name):
                    self._cancel(job, user, now)
            case e.UpdateRequested(name, time_limit, release, priority):
                for job in self.named(name):
                    with self._books.changing(job, now):
                        job.update(time_limit, release, priority)
            case e.BackoffOver(job_id) if job_id in self.jobs:
                with self._books.changing(self.jobs[job_id], now) as job:
                    job.retry_at = None
            case e.StallDue(job_id) if job_id in self.jobs and (attempt := self.jobs[job_id].attempt):
                with self._books.changing(self.jobs[job_id], now):
                    attempt.finishing = False
            case e.PrefetchRequested(prefetch):
                self.prefetches.requested[prefetch.id] = prefetch
            case e.PrefetchWithdrawn(prefetch_id):
                self._books.tell(self.prefetches.withdraw(prefetch_id))
                self._books.effects.append(e.Announce(prefetch_id))
            case _:
                self._watch.handle(event, now)

    def _add(self, submitted: e.Submitted) -> None:
        job = submitted.job
        self.jobs[job.id], self.secrets[job.id] = job, submitted.secrets
        self.job_counts[job.user] += 1
        self.chains.add(job)
        if job.attempt:
            for name in job.attempt.nodes:
                self.nodes[name].jobs[job.attempt.id] = job

    def _cancel(self, job: Job, user: str, now: float) -> None:
        with self._books.changing(job, now):
            job.cancel(Reason("cancelled", f"cancelled by {user}"), now)
        for node, stray in self.strays_of(job.id) if job.held else ():
            with self._books.noting(node):
                node.condemn(stray.attempt_id)

    def _follow_chains(self, now: float) -> None:
        """In the same commit as the end that they waited for."""
        while self._books.ended:
            for job, awaited, cancellation in self.chains.end(self._books.ended.pop()):
                self._books.reschedule = True
                with self._books.changing(job, now):
                    job.awaits = tuple(name for name in job.awaits if name != awaited)
                    if cancellation:
                        job.cancel(cancellation, now)

    def _place(self, now: float) -> None:
        for decision in self.scheduler.decide(now):
            match decision:
                case Start(job_id):
                    with self._books.changing(self.jobs[job_id], now) as job:
                        self._start(job, decision, now)
                case Preempt(job_id, for_job):
                    with self._books.changing(self.jobs[job_id], now) as job:
                        job.preempt(Reason("preempted", f"preempted for job {for_job}"))
                case Pause(seconds):
                    self._books.effects.append(e.Remind(e.PlacementDue(), seconds))
        if self.scheduler.queue.requests:
            self._books.effects.append(e.AnnounceQueue())

    def _start(self, job: Job, start: Start, now: float) -> None:
        bundles = start.bundles
        if job.spec.ray:
            drivers = 0 if job.spec.cluster else 1
            bundles = number(replace(bundle, workers=drivers if bundle.index == 0 else 0) for bundle in bundles)
        first = self.nodes[bundles[0].node].inventory
        attempt = Attempt(self._new_id(), len(job.past) + 1, bundles, first.address, first.simulated)
        attempt.borrowed_from, attempt.placed_at = start.borrowed_from, now
        job.start(attempt)
        self._books.tell(attempt.nodes)
        for name in attempt.nodes:
            self.nodes[name].jobs[attempt.id] = job
            self._books.restart_lease(job, attempt.id, name)

    def _new_id(self) -> str:
        """The epoch is random, so these are too: not even a restored database repeats one."""
        return hashlib.sha256(f"{self._epoch}/{self._count()}".encode()).hexdigest()[:16]

    def _count(self) -> int:
        self._counter += 1
        return self._counter
