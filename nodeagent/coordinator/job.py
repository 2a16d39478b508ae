"""One job's life. Its fields are what the database stores.

queued --> preparing --> running --> stopping --> succeeded, failed or cancelled
  ^ |          |                       ^  |
  | |          +-----------------------+  |
  | +--> cancelled, or failed in prefetch |
  +---------------------------------------+   a retry; preemption; or nothing had run, and a node fell away
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from nodeagent.coordinator import ranks, retries
from nodeagent.coordinator.attempt import Attempt
from nodeagent.model.attempt import Goal, Phase, Report
from nodeagent.model.spec import JobSpec
from nodeagent.model.status import Failure, JobState, Reason
from nodeagent.model.units import format_duration, natural_order

QUEUED = Reason("queued", "queued")  # The scheduler says more, when it is asked.
EXIT_FAILED = 1  # Where no worker's own code says more.
EXIT_CANCELLED = 143  # As if by SIGTERM, even for workers that caught it and exited with 0.


class Presence(Enum):
    CONNECTED = auto()
    AWAY = auto()  # For no longer than an agent's restart may take.
    GONE = auto()


@dataclass
class Job:
    id: str
    request_id: str
    user: str
    spec: JobSpec
    submitted_at: float
    ray_token: str = field(default="", repr=False)
    state: JobState = JobState.QUEUED
    reason: Reason = QUEUED
    attempt: Attempt | None = None
    outcome: JobState | None = None  # While stopping: the state that follows once every node is clean, retries aside.
    failure: Failure | None = None
    exit_code: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    past: tuple[Attempt, ...] = ()  # Those that failed and were retried, or were preempted.
    retry_at: float | None = None  # While it backs off.
    held: bool = False  # It comes from a backup, and may have run since.
    awaits: tuple[str, ...] = ()  # The ids, among the spec's `after` and `after_any`, that have yet to end.
    array_id: str | None = None

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return (*self.past, self.attempt) if self.attempt else self.past

    @property
    def may_start(self) -> bool:
        return self.state is JobState.QUEUED and self.retry_at is None and not self.held and not self.awaits

    def start(self, attempt: Attempt) -> None:
        self.attempt, self.state = attempt, JobState.PREPARING
        self.reason = Reason("preparing", f"preparing {attempt.where}")

    def cancel(self, reason: Reason, now: float) -> None:
        may_run_again = self.outcome is JobState.FAILED and self._may_retry()
        if self.state.ended or not (self.outcome in (None, JobState.QUEUED) or may_run_again):
            return
        self.failure = None
        self._stop(JobState.CANCELLED, reason)
        if self.attempt is None:
            self._end(now)

    def preempt(self, reason: Reason) -> None:
        if self.outcome is None:
            self._stop(JobState.QUEUED, reason)

    def update(self, time_limit: float | None, release: bool, priority: int | None = None) -> None:
        self.held &= not release
        if priority is not None:
            self.spec = replace(self.spec, priority=priority)
        if time_limit:
            self.spec = replace(self.spec, time_limit=time_limit)
            if self.attempt:
                self.attempt.restored = False

    def fail_in_queue(self, failure: Failure, now: float) -> None:
        self._fail(failure)
        self._end(now)

    def observe(self, node: str, report: Report, now: float) -> None:
        """Draws what follows from one node's report alone."""
        self._attempt.record(node, report)
        self._attempt.finishing |= report.phase is Phase.ENDED
        if any(worker.pid for worker in report.workers):
            self._mark_started(now)
        if self._only_services_are_left:  # What becomes of them is no longer the job's result.
            return
        if report.failure:
            report = replace(report, failure=ranks.for_users(self.spec, self._attempt, report.failure))
        if report.failure and report.failure.code == "state_lost" and self.held:
            self.interrupt(replace(report.failure, message="it ended after the backup was made; its result is unknown"))
        elif report.failure and report.failure.code in ("state_lost", "gpu_fault"):
            self.interrupt(report.failure)
        elif report.failure:
            self._blame(report.failure)
        elif report.declined:
            self.interrupt(Failure(node, f"its part could not be taken: {report.declined}", "state_lost"))
        elif report.phase is Phase.ENDED and self.outcome is None and not _all_succeeded(report):
            self._fail(Failure(node, "the attempt was stopped by its agent", "stopped_by_agent"))

    def interrupt(self, fault: Failure) -> None:
        """Stops the attempt through no fault of its own. If nothing has run, that costs the job nothing."""
        if self._attempt.launched:
            self._blame(fault)
        elif self.outcome is None:
            self._stop(JobState.QUEUED, Reason("declined", f"on {fault.node}, {fault.message}"))

    def write_off(self, fault: Failure) -> None:
        """Gives up on the fault's node. What is left there is stopped when it returns."""
        attempt = self._attempt
        if not attempt.has_ended_on(fault.node) and fault.node not in attempt.written_off:
            attempt.written_off += (fault.node,)
            if self.failure is None or self.failure.node != fault.node:
                self.interrupt(fault)

    def advance(self, absent: Mapping[str, Presence], now: float) -> None:
        """Draws what follows from all nodes together. `absent` has those of its nodes that are not connected."""
        attempt = self._attempt
        missed = list(filter(attempt.awaits, absent))
        gone = sorted((node for node in missed if absent[node] is Presence.GONE), key=natural_order)
        if self.outcome is None and not attempt.launched and gone:
            self.interrupt(_lost(gone[0]))
        if self.outcome is None:
            self._move_on(not missed, now)
        if self.outcome is None:
            return
        headless = self.spec.ray and attempt.bundles[0].node in gone  # The others are being kept up for it.
        if (
            gone
            and (headless or all(absent.get(node) is Presence.GONE for node in attempt.awaited()))
            and self._can_do_without_word()
        ):
            for node in gone:
                self.write_off(_lost(node))
        if attempt.is_over_everywhere:
            self._close_attempt(now)

    @property
    def _attempt(self) -> Attempt:
        assert self.attempt is not None
        return self.attempt

    @property
    def _only_services_are_left(self) -> bool:
        attempt, groups = self._attempt, self.spec.groups
        at_work = (bundle.node for bundle in attempt.bundles if not groups[bundle.group].service)
        has_services = any(group.service for group in groups)
        return has_services and self.outcome is None and all(attempt.report_of(node).finished for node in at_work)

    def _move_on(self, in_touch: bool, now: float) -> None:
        attempt = self._attempt
        if self._only_services_are_left:
            self._stop(JobState.SUCCEEDED, Reason("succeeded", "every worker that is not a service exited with code 0"))
        elif self.spec.cluster is None and attempt.exited_cleanly:
            who = "the driver" if self.spec.ray else "every worker"
            self._stop(JobState.SUCCEEDED, Reason("succeeded", f"{who} exited with code 0"))
        elif in_touch and attempt.goal is Goal.PREPARE and attempt.all_reached(Phase.PREPARED):
            self._launch(now)
        elif in_touch and attempt.goal is Goal.JOIN and attempt.all_reached(Phase.JOINED):
            attempt.goal, attempt.joined_at = Goal.RUN, now
        if self.state is JobState.PREPARING and attempt.goal is Goal.RUN and attempt.all_reached(Phase.RUNNING):
            self.state, self.reason = JobState.RUNNING, Reason("running", f"running {attempt.where}")
            self._mark_started(now)
        if self.spec.stall and self.state is JobState.RUNNING and in_touch:
            self._check_for_stall(self.spec.stall)

    def _launch(self, now: float) -> None:
        attempt = self._attempt
        attempt.prepared_at = now
        for node, report in attempt.reports.items():
            if report.versions != attempt.first.versions:
                message = f"{report.versions} cannot join the head's {attempt.first.versions}"
                self._fail(Failure(node, message, "ray_mismatch", hint="--python with a full version, such as 3.12.8"))
                return
        attempt.launched, attempt.goal = True, Goal.JOIN if self.spec.ray else Goal.RUN
        if self.spec.ray:
            self.reason = Reason("starting_ray", f"starting Ray {attempt.where}")

    def _check_for_stall(self, stall: float) -> None:
        attempt = self._attempt
        may_be_stuck = not (attempt.is_over_everywhere or attempt.finishing)
        if may_be_stuck and all(attempt.reports[node].quiet for node in attempt.awaited()):
            attempt.stalled = True
            message = f"the job stalled: no worker on any node showed progress for {format_duration(stall)}"
            message += ", and every rank's stack was saved"
            hint = f"nodeagent cp {self.id}:stacks/attempt-{attempt.number} ."
            self._fail(Failure(next(attempt.awaited()), message, "stalled", hint=hint))

    def _can_do_without_word(self) -> bool:
        """Whether the attempt may end although silent nodes could still be running it."""
        attempt = self._attempt
        runs_again = self.outcome is JobState.QUEUED or (self.outcome is JobState.FAILED and self._may_retry())
        if not attempt.launched or not runs_again:
            return True
        return self.spec.lease is None and any(map(attempt.has_ended_on, attempt.nodes))

    def _may_retry(self) -> bool:
        """A fault that is yet to be heard of may still change which budget the failure draws on."""
        assert self.failure is not None
        fault = _lost(self.failure.node)
        possible = [self.failure, fault] if retries.explains(fault, self.failure) else [self.failure]
        return any(retries.backoff(self.spec, self.past, failure) is not None for failure in possible)

    def _mark_started(self, now: float) -> None:
        self._attempt.started_at = self._attempt.started_at or now
        self.started_at = self.started_at or now

    def _blame(self, failure: Failure) -> None:
        if self.outcome is None:
            self._fail(failure)
        elif (first := self.failure) and retries.explains(failure, first):
            message = failure.message if first.node == failure.node else f"{failure.message}; {_told(first)}"
            exit_code, lines = failure.exit_code or first.exit_code, failure.last_lines or first.last_lines
            self._fail(replace(failure, message=message, exit_code=exit_code, last_lines=lines))

    def _fail(self, failure: Failure) -> None:
        self.failure = failure
        self._stop(JobState.FAILED, Reason(failure.code, _told(failure)))

    def _stop(self, outcome: JobState, reason: Reason) -> None:
        self.state, self.outcome, self.reason = JobState.STOPPING, outcome, reason
        if (attempt := self.attempt) is not None:
            attempt.goal = Goal.STOP
            if self.failure or not attempt.failure:  # A cancel spares it the retry, and is not why it stopped.
                attempt.reason, attempt.failure = reason, self.failure

    def _close_attempt(self, now: float) -> None:
        attempt = self._attempt
        attempt.ended_at, attempt.resolution = now, None
        if self.failure and (wait := retries.backoff(self.spec, self.past, self.failure)) is not None:
            self.past, self.retry_at = (*self.past, attempt), now + wait if wait else None
        elif self.outcome is not JobState.QUEUED:
            self._end(now)
            return
        elif attempt.launched:
            self.past = (*self.past, attempt)
        self.state, self.reason = JobState.QUEUED, QUEUED
        self.attempt = self.outcome = self.failure = None

    def _end(self, now: float) -> None:
        assert self.outcome is not None
        self.state, self.outcome = self.outcome, None
        self.ended_at, self.ray_token, self.retry_at = now, "", None
        if self.failure is not None:
            self.exit_code = self.failure.exit_code or EXIT_FAILED
        else:
            self.exit_code = 0 if self.state is JobState.SUCCEEDED else EXIT_CANCELLED


def _all_succeeded(report: Report) -> bool:
    return bool(report.workers) and all(worker.exit_code == 0 for worker in report.workers)


def _lost(node: str) -> Failure:
    return Failure(node, "the agent stopped answering", "node_lost")


def _told(failure: Failure) -> str:
    return f"on {failure.node}, {failure.message}"
