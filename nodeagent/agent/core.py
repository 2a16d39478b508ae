"""The agent's decisions: events in, effects out. No clock, socket, disk or random source."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nodeagent.agent import events as e
from nodeagent.agent.ledger import Ledger
from nodeagent.gpus.health import Verdict
from nodeagent.model.attempt import Goal, Launch, Order, Phase, Report
from nodeagent.model.node import Desired, Inventory, NodeEvent, Observed
from nodeagent.model.status import Failure


@dataclass
class _Attempt:
    report: Report
    order: Order | None = None  # The latest. None for one that was found on disk, until the coordinator speaks.
    waiting: Launch | None = None  # Until its supervisor has been started.
    result: Report | None = None  # While its GPUs are being inspected.
    lost: bool = False  # Its supervisor did not clean up.

    @property
    def live(self) -> bool:
        return self.report.phase < Phase.ENDED


class Core:
    def __init__(self, ledger: Ledger, adopted: Iterable[Report] = (), agent_id: str = "") -> None:
        self.heartbeat: float | None = None
        self._ledger, self._agent_id = ledger, agent_id
        self._attempts = {report.attempt_id: _Attempt(report) for report in adopted}
        self._locked: tuple[str, ...] = ()
        self._low_disk: str | None = None
        self._low_shm: str | None = None
        self._unhealthy: str | None = None
        self._session, self._version = "", 0
        self._latest = ("", 0)  # The epoch and version of the last desired state.
        self._saved = ledger.record
        self.inventory = self._take_inventory()

    def observed(self, clock: float) -> Observed:
        self._version += 1
        reports = (self._judged(each.report) if each.live else each.report for each in self._attempts.values())
        return Observed(self.inventory, tuple(reports), self._session, self._version, clock, self._agent_id)

    def live_attempts(self) -> set[str]:
        return {attempt_id for attempt_id, attempt in self._attempts.items() if attempt.live}

    def holders(self) -> dict[str, Report]:
        """By UUID: the attempt that holds each GPU."""
        started = (attempt for attempt in self._attempts.values() if attempt.live and not attempt.waiting)
        return {uuid: attempt.report for attempt in started for uuid in attempt.report.gpu_uuids}

    def handle(self, event: e.Event, now: float) -> list[e.Effect]:
        effects = self._dispatch(event, now)
        before, self.inventory = self.inventory, self._take_inventory()
        if self.inventory != before:
            effects.append(e.SendObserved())
        if replace(self.inventory, xids=before.xids) != before:
            effects.append(e.Emit(NodeEvent(now, "inventory", _describe(self.inventory))))
        if self.inventory.low_disk and not before.low_disk:
            effects.append(e.Sweep())
        if (record := self._ledger.record) != self._saved:
            self._saved = record
            effects.insert(0, e.SaveGpus(record))
        return effects

    def _dispatch(self, event: e.Event, now: float) -> list[e.Effect]:
        match event:
            case e.Dialled(session):
                self._session = session
            case e.DesiredReceived(desired):
                return self._on_desired(desired, now)
            case e.Sampled(sample):
                self._ledger.take_sample(sample, now)
            case e.XidSeen(xid):
                self._ledger.take_xid(xid, now)
                return [e.Emit(NodeEvent(now, "xid", f"Xid {xid.code} on {xid.uuid}"))]
            case e.LocksProbed(locked):
                self._locked = tuple(sorted(locked - self._held()))
            case e.DiskChecked(shortage):
                self._low_disk = shortage
            case e.ShmChecked(shortage):
                self._low_shm = shortage
            case e.HealthChecked(complaint):
                self._unhealthy = complaint
            case e.CodeFetched(attempt_id):
                return self._on_fetched(attempt_id, now)
            case e.Reported(report):
                return self._on_report(report, now)
            case e.AttemptLost(attempt_id, code, message, unkillable) if attempt := self._attempts.get(attempt_id):
                attempt.lost = True
                return self._end(attempt, now, Failure(self.inventory.name, message, code), unkillable)
            case e.Inspected(attempt_id) if (attempt := self._attempts.get(attempt_id)) and attempt.result:
                return self._conclude(attempt, attempt.result, now)
            case e.StopEverything():
                return [
                    each for live in sorted(self.live_attempts()) for each in self._obey(Order(live, Goal.STOP), now)
                ]
        return []

    def _on_desired(self, desired: Desired, now: float) -> list[e.Effect]:
        stale = desired.epoch == self._latest[0] and desired.version <= self._latest[1]
        if stale or desired.session not in ("", self._session):
            return []
        self._latest = (desired.epoch, desired.version)
        self._ledger.clear(desired.cleared, now)
        effects = [effect for order in desired.orders for effect in self._obey(order, now)]
        if desired.heartbeat != self.heartbeat:
            self.heartbeat = desired.heartbeat
            effects.append(e.SendObserved())
        for attempt_id in desired.acknowledged:
            if (attempt := self._attempts.get(attempt_id)) and not attempt.live:
                del self._attempts[attempt_id]
                effects += [e.Forget(attempt_id), e.SendObserved(), *([e.Sweep()] if attempt.lost else [])]
        return effects

    def _obey(self, order: Order, now: float) -> list[e.Effect]:
        attempt = self._attempts.get(order.attempt_id)
        if attempt is None:
            return self._take_on(order, now)
        order = replace(order, launch=None)
        if not attempt.live or (attempt.order and (order == attempt.order or order.goal < attempt.order.goal)):
            return []
        attempt.order = order
        if attempt.waiting is None:
            return [e.Forward(order)]
        return self._end(attempt, now) if order.goal is Goal.STOP else []

    def _take_on(self, order: Order, now: float) -> list[e.Effect]:
        launch = order.launch
        report = Report(order.attempt_id)
        attempt = self._attempts[order.attempt_id] = _Attempt(report, replace(order, launch=None), launch)
        if launch is None:
            lost = Failure(self.inventory.name, "the agent has no record of the attempt", "state_lost")
            return self._end(attempt, now, None if order.goal is Goal.STOP else lost)
        attempt.report = replace(report, gpu_uuids=tuple(launch.gpus), job_id=launch.job_id, user=launch.user)
        what = "a prefetch for" if launch.is_prefetch else f"attempt {launch.attempt} of job"
        event = NodeEvent(now, "preparing", f"{what} {launch.job_id}", order.attempt_id)
        return [e.FetchCode(order.attempt_id, launch), e.Emit(event)]

    def _on_fetched(self, attempt_id: str, now: float) -> list[e.Effect]:
        attempt = self._attempts.get(attempt_id)
        if attempt is None or attempt.waiting is None or attempt.order is None or not attempt.live:
            return []
        if objection := self._last_look(attempt.waiting):
            return self._update(attempt, replace(attempt.report, phase=Phase.ENDED, declined=objection), now)
        launch, attempt.waiting = attempt.waiting, None
        return [e.StartSupervisor(attempt_id, launch), e.Forward(attempt.order)]

    def _last_look(self, launch: Launch) -> str | None:
        host = self.inventory
        if (trouble := _trouble(host)) and not launch.is_prefetch:
            return trouble
        present = {gpu.uuid: gpu for gpu in host.gpus if gpu.uuid not in host.missing}
        for uuid, index in launch.gpus.items():
            if uuid not in present or present[uuid].index != index or present[uuid].unusable:
                return f"GPU {index} has changed since the job was placed"
            if uuid in host.foreign or uuid in self._held() or self._ledger.worst_fault([uuid]):
                return f"GPU {index} is no longer free"
        return None

    def _on_report(self, report: Report, now: float) -> list[e.Effect]:
        attempt = self._attempts.get(report.attempt_id)
        if attempt is None or not attempt.live or attempt.result:
            return []
        if report.phase < Phase.ENDED:
            return self._update(attempt, report, now)
        if attempt.waiting or not report.gpu_uuids or self.inventory.problem:
            return self._conclude(attempt, report, now)
        attempt.result = report  # A failure goes up at once all the same: its peers are waiting to be stopped.
        return [*self._update(attempt, replace(report, phase=attempt.report.phase), now), e.Inspect(report.attempt_id)]

    def _end(
        self, attempt: _Attempt, now: float, failure: Failure | None = None, unkillable: str | None = None
    ) -> list[e.Effect]:
        report = replace(attempt.report, phase=Phase.ENDED, progress=None, unkillable=unkillable)
        return self._on_report(replace(report, failure=report.failure or failure), now)

    def _conclude(self, attempt: _Attempt, result: Report, now: float) -> list[e.Effect]:
        attempt.result, result = None, self._judged(result)
        for uuid in result.gpu_uuids if result.unkillable else ():
            self._ledger.quarantine(uuid, Verdict(f"job {result.job_id}: {result.unkillable}", fatal=False), now)
        return self._update(attempt, result, now)

    def _update(self, attempt: _Attempt, report: Report, now: float) -> list[e.Effect]:
        if report == attempt.report:
            return []
        before, attempt.report = attempt.report, report
        effects: list[e.Effect] = [e.SendObserved()]
        if report.venv_built and not before.venv_built:
            effects.append(e.Sweep())
        if report.phase is not before.phase:
            phase = report.phase.name.lower()
            why = report.failure.message.partition("\n")[0] if report.failure else report.declined
            effects.append(e.Emit(NodeEvent(now, phase, why or phase, report.attempt_id)))
        return effects

    def _judged(self, report: Report) -> Report:
        """Blames a faulty GPU for a worker's crash. A fatal fault fails the attempt even before there is one."""
        crash, found = report.failure, self._ledger.worst_fault(report.gpu_uuids)
        if found is None or report.declined or (crash and crash.code == "time_limit"):
            return report
        gpu, fault = found
        succeeded = report.workers and all(worker.exit_code == 0 for worker in report.workers)
        if not (crash and crash.rank is not None) and (succeeded or not fault.fatal):
            return report
        failure = replace(
            crash or Failure(self.inventory.name, ""),
            code="gpu_fault",
            message=f"GPU {gpu.index} had a hardware fault ({fault.reason})"
            + (f", and {crash.message}" if crash else ""),
            gpus=(gpu.index,),
            hint=f"nodeagent resume {self.inventory.name}:{gpu.uuid}, once it has been seen to",
        )
        return replace(report, failure=failure)

    def _held(self) -> set[str]:
        return set(self.holders())

    def _take_inventory(self) -> Inventory:
        host = self._ledger.inventory(self._held())
        warning = "; ".join(filter(None, [host.warning, self._low_shm])) or None
        return replace(host, locked=self._locked, low_disk=self._low_disk, unhealthy=self._unhealthy, warning=warning)


def _trouble(host: Inventory) -> str | None:
    """Return why the node takes no new work."""
    return host.problem or host.low_disk or host.unhealthy


def _describe(host: Inventory) -> str:
    others = len({*host.locked, *host.foreign})
    counts = f"{len(host.gpus)} GPUs, {len(host.missing)} missing, {others} held by others"
    return "; ".join([_trouble(host) or counts, *(f"{f.uuid}: {f.reason}" for f in host.faults)])
