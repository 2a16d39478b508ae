"""Which GPUs this agent has, and which of them are fit for work. Part of the pure core."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from nodeagent.errors import RefusedError
from nodeagent.gpus.health import Verdict, foreign_use, judge_reading, judge_xid
from nodeagent.gpus.visible import select_gpus
from nodeagent.model.gpu import Gpu, GpuFault, GpuSample, Xid, XidCount
from nodeagent.model.node import Inventory

FORMAT = 1

_LOST = Verdict("the driver stopped listing it; check nvidia-smi and the kernel log", fatal=True)
_NO_DRIVER = "the NVIDIA driver is not loaded, and this host has had GPUs; check nvidia-smi"


@dataclass(frozen=True)
class GpuRecord:
    """What outlives the agent."""

    format: int = FORMAT
    limits: Mapping[str, str] = field(default_factory=dict)  # The lists by which `gpus` were chosen.
    gpus: tuple[Gpu, ...] = ()
    faults: tuple[GpuFault, ...] = ()
    accepted_ecc_errors: Mapping[str, int] = field(default_factory=dict)  # By UUID: the count at the last `resume`.


class Ledger:
    def __init__(self, host: Inventory, limits: Mapping[str, str], record: GpuRecord) -> None:
        """`limits` holds lists in the style of CUDA_VISIBLE_DEVICES, by where each came from."""
        self._host, self._limits = host, limits
        self._gpus = {gpu.uuid: gpu for gpu in record.gpus} if record.limits == limits else {}
        self._faults = {fault.uuid: fault for fault in record.faults}
        self._accepted = dict(record.accepted_ecc_errors)
        self._allowed: frozenset[str] | None = None
        self._xids: Counter[tuple[str, int]] = Counter()
        self._sample = GpuSample()  # The last good one, like its time.
        self._sampled_at: float | None = None
        self._problem: str | None = None

    @property
    def record(self) -> GpuRecord:
        return GpuRecord(FORMAT, self._limits, self._listed(), tuple(self._faults.values()), dict(self._accepted))

    def inventory(self, held: Container[str]) -> Inventory:
        """Whatever runs on the `held` GPUs is ours."""
        present = {gpu.uuid for gpu in self._sample.gpus}
        idle = [each for each in self._sample.readings if each.uuid in self._gpus and each.uuid not in held]
        # An agent with two of eight GPUs offers a quarter of the CPUs and memory: the rest go with the other six.
        part, whole = (len(self._gpus), len(present | self._gpus.keys())) if self._gpus else (1, 1)
        return replace(
            self._host,
            millicpus=self._host.millicpus * part // whole,
            memory_bytes=self._host.memory_bytes * part // whole,
            gpus=self._listed(),
            missing=() if self._sampled_at is None else tuple(sorted(self._gpus.keys() - present)),
            problem=self._problem,
            sampled_at=self._sampled_at if self._problem else None,
            driver_version=self._sample.driver_version,
            faults=tuple(fault for fault in self._faults.values() if fault.uuid in self._gpus),
            foreign={reading.uuid: use for reading in idle if (use := foreign_use(reading))},
            xids=tuple(XidCount(uuid, code, count) for (uuid, code), count in self._xids.items()),
        )

    def allowed(self, sample: GpuSample) -> frozenset[str]:
        """Raises RefusedError for a list that CUDA would silently cut short."""
        present = frozenset(gpu.uuid for gpu in sample.gpus)
        if self._limits and not self._gpus.keys() <= present:  # Indexes have shifted, and would name others' GPUs.
            return frozenset(self._gpus)
        chosen = [select_gpus(sample.gpus, entries, source) for source, entries in self._limits.items()]
        return present.intersection(*chosen)

    def take_sample(self, sample: GpuSample, now: float) -> None:
        # An agent may start before the driver does, which is no reason to quarantine every GPU.
        no_driver = self._gpus and not sample.gpus and sample.driver_version is None
        self._problem = sample.error or (_NO_DRIVER if no_driver else None)
        if self._problem is None and (self._allowed is None or not self._limits):
            try:
                self._allowed = self.allowed(sample)
            except RefusedError as error:
                self._problem = error.message
        if self._problem or self._allowed is None:
            return
        self._sample, self._sampled_at = sample, now
        missing = self._gpus.keys() - {gpu.uuid for gpu in sample.gpus}
        self._gpus = {uuid: self._gpus[uuid] for uuid in sorted(missing)}
        self._gpus |= {gpu.uuid: gpu for gpu in sample.gpus if gpu.uuid in self._allowed}
        for uuid in sorted(missing):
            self._suspect(uuid, _LOST, now)
        self._judge_readings(now)

    def take_xid(self, xid: Xid, now: float) -> None:
        self._xids[xid.uuid, xid.code] += 1
        if verdict := judge_xid(xid):
            self.quarantine(xid.uuid, verdict, now)

    def quarantine(self, uuid: str, verdict: Verdict, now: float) -> None:
        """For something that has just happened. It is a new fault, which no `resume` on its way here clears."""
        last = self._faults.get(uuid)
        if last is None or (last.reason != verdict.reason and verdict.fatal >= last.fatal):
            self._faults[uuid] = GpuFault(f"{uuid}@{now:.6f}", uuid, verdict.reason, verdict.fatal)

    def clear(self, fault_ids: Container[str], now: float) -> None:
        """A GPU that is still missing is taken off the list. One that still reads as faulty gets a new fault."""
        errors = {reading.uuid: reading.uncorrected_ecc_errors for reading in self._sample.readings}
        for uuid in [uuid for uuid, fault in self._faults.items() if fault.id in fault_ids]:
            del self._faults[uuid]
            if count := errors.get(uuid):
                self._accepted[uuid] = count
            if self._sampled_at is not None and all(gpu.uuid != uuid for gpu in self._sample.gpus):
                self._gpus.pop(uuid, None)
        self._judge_readings(now)

    def worst_fault(self, uuids: Container[str]) -> tuple[Gpu, GpuFault] | None:
        found = [
            (gpu, self._faults[uuid]) for uuid, gpu in self._gpus.items() if uuid in uuids and uuid in self._faults
        ]
        return max(found, key=lambda each: each[1].fatal, default=None)

    def _judge_readings(self, now: float) -> None:
        for reading in (each for each in self._sample.readings if each.uuid in self._gpus):
            count = reading.uncorrected_ecc_errors
            if count is not None and count < self._accepted.get(reading.uuid, 0):  # The driver was reloaded.
                del self._accepted[reading.uuid]
            if verdict := judge_reading(reading, self._accepted.get(reading.uuid, 0)):
                self._suspect(reading.uuid, verdict, now)

    def _suspect(self, uuid: str, verdict: Verdict, now: float) -> None:
        """For a condition that lasts. An Xid that came first has said more about it."""
        if uuid not in self._faults or verdict.fatal > self._faults[uuid].fatal:
            self.quarantine(uuid, verdict, now)

    def _listed(self) -> tuple[Gpu, ...]:
        return tuple(sorted(self._gpus.values(), key=lambda gpu: (gpu.index, gpu.pci_bus_id)))
