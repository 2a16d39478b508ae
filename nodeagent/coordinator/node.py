"""One node, as the coordinator knows it."""

from dataclasses import dataclass, field, replace

from nodeagent.coordinator.job import Job, Presence
from nodeagent.errors import NotFoundError
from nodeagent.model.attempt import Bundle, Phase, Report
from nodeagent.model.gpu import Gpu
from nodeagent.model.node import Inventory, Observed
from nodeagent.model.status import GpuState, GpuStatus, NodeState, NodeStatus
from nodeagent.scheduler.hosts import Host


@dataclass(frozen=True)
class Drain:
    reason: str  # "drained by ada: a new fan"
    gpu: str | None = None  # A UUID. None is the whole node.
    deadline: float | None = None  # When the jobs that are still there are stopped.


@dataclass(frozen=True)
class NodeRecord:
    """What the database stores."""

    inventory: Inventory  # The last that was seen, less what changes by the minute.
    drains: tuple[Drain, ...] = ()
    cleared: tuple[str, ...] = ()  # The ids of GPU faults, until the agent has dropped them.
    leftovers: tuple[str, ...] = ()  # Attempts that no job waits for, and that must be stopped.
    forgotten: bool = False


@dataclass
class Node:
    record: NodeRecord
    observed: Observed  # The latest, with the reports of attempts that this coordinator does not know.
    presence: Presence = Presence.AWAY
    jobs: dict[str, Job] = field(default_factory=dict)  # Those that hold bundles here, by attempt id.

    @property
    def inventory(self) -> Inventory:
        return self.observed.inventory

    @property
    def name(self) -> str:
        return self.inventory.name

    @property
    def connected(self) -> bool:
        return self.presence is Presence.CONNECTED

    @property
    def state(self) -> NodeState:
        if not self.connected:
            return NodeState.UNREACHABLE
        if self._drain(None) or self.inventory.unhealthy:
            return NodeState.DRAINING
        return NodeState.DEGRADED if self._ailment() else NodeState.READY

    @property
    def reason(self) -> str | None:
        return self._excuse() or self.inventory.warning

    def observe(self, observed: Observed) -> None:
        self.observed, self.presence = observed, Presence.CONNECTED
        faults = {fault.id for fault in observed.inventory.faults}
        self.record = replace(
            self.record,
            inventory=replace(observed.inventory, xids=(), foreign={}),
            cleared=tuple(fault for fault in self.record.cleared if fault in faults),
            forgotten=False,
        )

    def drain(self, drain: Drain) -> None:
        others = (each for each in self.record.drains if each.gpu != drain.gpu)
        self.record = replace(self.record, drains=(*others, drain))

    def resume(self, gpu: str | None) -> None:
        """Whoever ends a node's drain may know nothing of its GPUs' faults, so those need a `resume` of their own."""
        if gpu is None and self._drain(None):
            self.record = replace(self.record, drains=tuple(drain for drain in self.record.drains if drain.gpu))
            return
        drains = tuple(drain for drain in self.record.drains if gpu not in (None, drain.gpu))
        cleared = (fault.id for fault in self.inventory.faults if gpu in (None, fault.uuid))
        self.record = replace(self.record, drains=drains, cleared=tuple(sorted({*self.record.cleared, *cleared})))

    def condemn(self, attempt_id: str) -> None:
        self.record = replace(self.record, leftovers=tuple(sorted({*self.record.leftovers, attempt_id})))

    def bury(self, attempt_id: str) -> None:
        self.record = replace(self.record, leftovers=tuple(a for a in self.record.leftovers if a != attempt_id))

    def strangers(self) -> list[Report]:
        """Attempts that are alive here, and that no job in this database holds."""
        return [r for r in self.observed.reports if r.phase < Phase.ENDED and r.attempt_id not in self.jobs]

    def jobs_on(self, gpu: str | None) -> list[Job]:
        """Those that are still at work on the GPU with this UUID or, with none, anywhere on the node."""
        found = {job.id: job for job, bundle in self.bundles() if gpu is None or gpu in bundle.gpu_uuids}
        return [job for job in found.values() if job.attempt and not job.attempt.has_ended_on(self.name)]

    def uuid_of(self, gpu: str) -> str:
        """From an index or a UUID. An index means the GPU that has it now, before one that is missing."""
        named = [each for each in self.inventory.gpus if gpu.lower() in (str(each.index), each.uuid.lower())]
        if not named:
            raise NotFoundError(f"{self.name} has no GPU {gpu[:80]!r}", hint="nodeagent gpus")
        return min(named, key=lambda each: each.uuid in self.inventory.missing).uuid

    def host(self) -> Host:
        found = self.inventory
        out = {uuid: f"taken ({why})" for uuid, why in self._other_users().items()}
        out |= {uuid: f"quarantined ({why})" for uuid, why in self._quarantines().items()}
        troubled = self._drain(None) or found.unhealthy or found.problem or found.low_disk
        return Host(
            name=self.name,
            gpus=tuple(gpu for gpu in found.gpus if not gpu.unusable),
            millicpus=found.millicpus,
            memory_bytes=found.memory_bytes,
            labels=found.labels,
            out=out | dict.fromkeys(found.missing, "missing"),
            excuse=self._excuse(),
            reachable=self.connected,
            away=self.presence is Presence.AWAY and not troubled,
            runs_groups=found.runs_groups,
        )

    def status(self, now: float) -> NodeStatus:
        host = self.inventory
        return NodeStatus(
            name=host.name,
            state=self.state,
            reason=self.reason,
            address=host.address,
            gpus=len(host.gpus),
            free_gpus=sum(gpu.state is GpuState.FREE for gpu in self.gpus()),
            cpus=host.millicpus / 1000,
            memory_bytes=host.memory_bytes,
            driver_version=host.driver_version,
            simulated=host.simulated,
            sample_age=None if host.sampled_at is None else max(now - host.sampled_at, 0.0),
            labels=host.labels,
        )

    def gpus(self) -> list[GpuStatus]:
        holders = {uuid: job.id for job, bundle in self.bundles() for uuid in bundle.gpu_uuids}
        others, quarantines = self._other_users(), self._quarantines()
        return [
            self._gpu(gpu, holders.get(gpu.uuid), quarantines.get(gpu.uuid), others.get(gpu.uuid))
            for gpu in self.inventory.gpus
        ]

    def _gpu(self, gpu: Gpu, job: str | None, quarantine: str | None, other_user: str | None) -> GpuStatus:
        host = self.inventory
        reason: str | None
        if gpu.uuid in host.missing:
            state, reason = GpuState.MISSING, quarantine or "the driver no longer lists it"
        elif job:
            state, reason = GpuState.ALLOCATED, quarantine
        elif quarantine or gpu.unusable:
            state, reason = GpuState.QUARANTINED, quarantine or gpu.unusable
        else:
            state, reason = GpuState.FOREIGN if other_user else GpuState.FREE, other_user
        xids = {str(seen.code): seen.count for seen in host.xids if seen.uuid == gpu.uuid}
        return GpuStatus(
            self.name, gpu.index, gpu.uuid, gpu.model, gpu.memory_bytes, state, job, reason, host.simulated, xids
        )

    def _other_users(self) -> dict[str, str]:
        others = dict.fromkeys(self.inventory.locked, "held by another fleet, or an embedded run, on this host")
        others |= self.inventory.foreign
        return others | {uuid: self._describe(report) for report in self.strangers() for uuid in report.gpu_uuids}

    def _excuse(self) -> str | None:
        drain, trouble = self._drain(None), self._ailment() if self.connected else "its agent is not connected"
        return "; ".join(filter(None, [drain.reason if drain else None, self.inventory.unhealthy, trouble])) or None

    def _ailment(self) -> str | None:
        if not self.observed.session:
            return "its agent is too old to enforce time limits and leases; upgrade it, which stops no job"
        return self.inventory.problem or self.inventory.low_disk

    def _describe(self, stranger: Report) -> str:
        job = f"job {stranger.job_id}" if stranger.job_id else "a job"
        if stranger.attempt_id in self.record.leftovers:
            return f"held by what is left of {job}, which is being stopped"
        return f"held by {job}, in an attempt that this coordinator has no record of"

    def _quarantines(self) -> dict[str, str]:
        reasons = {drain.gpu: drain.reason for drain in self.record.drains if drain.gpu}
        return reasons | {f.uuid: f.reason for f in self.inventory.faults if f.id not in self.record.cleared}

    def _drain(self, gpu: str | None) -> Drain | None:
        return next((drain for drain in self.record.drains if drain.gpu == gpu), None)

    def bundles(self) -> list[tuple[Job, Bundle]]:
        return [(job, bundle) for job in self.jobs.values() if job.attempt for bundle in job.attempt.nodes[self.name]]
