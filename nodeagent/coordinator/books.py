"""The jobs and the nodes, and what must be saved and sent when one of them changes. Part of the pure core."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nodeagent.coordinator import events as e
from nodeagent.coordinator import retries
from nodeagent.coordinator.attempt import Attempt
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.line import Line
from nodeagent.coordinator.node import Node, NodeRecord
from nodeagent.coordinator.orders import certain_death
from nodeagent.model.attempt import Goal
from nodeagent.model.node import Observed


class Books:
    def __init__(self, nodes: Iterable[NodeRecord], line: Line) -> None:
        self.nodes = {record.inventory.name: Node(record, Observed(record.inventory)) for record in nodes}
        self.absent = set(self.nodes)  # Those that are not connected.
        self.jobs: dict[str, Job] = {}  # In order of arrival. One that has ended stays until it is dropped.
        self.effects: list[e.Effect] = []  # Of the event in hand, like the next.
        self.reschedule = False
        self.ended: list[Job] = []  # Those whose end the jobs that wait for them have yet to hear of.
        self._line = line

    @contextmanager
    def changing(self, job: Job, now: float) -> Iterator[Job]:
        """Draws the consequences of whatever is done to the job inside."""
        attempt, before = None if job.state.ended else job.attempt, _decisions(job)
        yield job
        if attempt is not None:
            job.advance({name: self.nodes[name].presence for name in attempt.nodes.keys() & self.absent}, now)
        if _decisions(job) == before:
            return
        self.effects += [e.SaveJob(job.id), e.Announce(job.id)]
        self.effects += [e.Announce(job.array_id)] if job.array_id else []
        self.ended += [job] if job.state.ended else []
        self._line.sync(job, now)
        self.tell(attempt.nodes if attempt else ())
        if attempt is not None and attempt.ended_at is not None:
            self._release(attempt)
            self.back_off(job, now)

    @contextmanager
    def noting(self, node: Node) -> Iterator[Node]:
        """The same for a node's record."""
        before = node.record
        yield node
        if node.record != before:
            self.effects += [e.SaveNode(node.name), e.SendDesired(node.name)]
            self.offer(node)

    def offer(self, node: Node) -> None:
        """Tells the scheduler what the node now has."""
        self._line.scheduler.floor.set_host(node.name, None if node.record.forgotten else node.host())

    def tell(self, nodes: Iterable[str]) -> None:
        self.effects += map(e.SendDesired, nodes)

    def back_off(self, job: Job, now: float) -> None:
        if job.retry_at is not None:
            self.effects.append(e.Remind(e.BackoffOver(job.id), min(job.retry_at - now, retries.MAX_BACKOFF)))

    def restart_lease(self, job: Job, attempt_id: str, node: str) -> None:
        if seconds := certain_death(job.spec):
            self.effects.append(e.Remind(e.LeaseRanOut(node, attempt_id), seconds))

    def await_stall(self, job: Job) -> None:
        if job.spec.stall:
            self.effects.append(e.Remind(e.StallDue(job.id), job.spec.stall))

    def _release(self, attempt: Attempt) -> None:
        self.reschedule = True
        for name in attempt.nodes:
            with self.noting(self.nodes[name]) as node:
                del node.jobs[attempt.id]
                if not attempt.has_ended_on(name):
                    node.condemn(attempt.id)
            if node.strangers():
                self.offer(node)


def _decisions(job: Job) -> object:
    """What must be saved, and sent to the nodes, when it changes. The rest they would report again."""
    of_job = (
        job.state,
        job.outcome,
        job.failure,
        job.spec.time_limit,
        job.spec.priority,
        job.held,
        job.retry_at,
        job.awaits,
    )
    if (attempt := job.attempt) is None:
        return of_job
    return of_job, attempt.goal, attempt.resolution, attempt.restored, job.spec.ray and _sparing(attempt)


def _sparing(attempt: Attempt) -> bool:
    return attempt.goal is Goal.STOP and attempt.driver_running
