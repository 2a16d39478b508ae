"""The agent's metrics. They come from what it already knows: a scrape never waits for the driver or the disk."""

import time
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import Metric

from nodeagent.agent.agent import Agent
from nodeagent.agent.port_watch import PortWatch
from nodeagent.gpus.health import is_benign
from nodeagent.metrics import START_UP_BUCKETS, Durations, Labels, counter, gauge, render
from nodeagent.model.attempt import Report
from nodeagent.model.gpu import Gpu, GpuSample
from nodeagent.model.node import Inventory, NodeEvent


def scraper(agent: Agent) -> Callable[[], bytes]:
    """Call it once, before the agent starts: it counts from then on."""
    preparations, ports = _Preparations(agent.core.inventory.name), PortWatch()
    agent.listeners.add(preparations.on_event)

    def scrape() -> bytes:
        host, holders = agent.core.inventory, agent.core.holders()
        families = [*_agent(agent), preparations.durations.family(), _infiniband(host, ports)]
        families += [*_gpus(host, holders), *_xids(host)]
        if not host.problem:  # Or the last sample that worked would pass for the present.
            families += [*_findings(host), *_readings(host, agent.sample, holders)]
        return render(families)

    return scrape


class _Preparations:
    """A gang waits for its slowest node, and these say which that is. A prefetch is never "prepared"."""

    def __init__(self, node: str) -> None:
        self.durations = Durations(
            "nodeagent_agent_prepare_seconds",
            "The time that this node took to get an attempt's code and venv ready.",
            START_UP_BUCKETS,
            [{"node": node}],
        )
        self._node = node
        self._began: dict[str, float] = {}  # By attempt id.

    def on_event(self, event: NodeEvent) -> None:
        if not event.attempt_id:
            return
        if event.kind == "preparing":
            self._began[event.attempt_id] = event.time
        elif (began := self._began.pop(event.attempt_id, None)) is not None and event.kind == "prepared":
            self.durations.observe(event.time - began, node=self._node)


def _agent(agent: Agent) -> Iterator[Metric]:
    host = agent.core.inventory
    node = {"node": host.name}
    yield gauge(
        "nodeagent_agent_connected", "Whether the agent is connected to the coordinator.", [(node, agent.connected)]
    )
    yield gauge(
        "nodeagent_agent_disk_low", "Whether the node is too short of disk to take work.", [(node, bool(host.low_disk))]
    )
    yield gauge(
        "nodeagent_gpu_sample_success", "Whether the latest try at reading the GPUs worked.", [(node, not host.problem)]
    )
    yield gauge(
        "nodeagent_gpu_sample_age_seconds",
        "Time since the GPUs were last read or, if they never were, since the agent started.",
        [(node, time.monotonic() - agent.sampled_at)],
    )


def _infiniband(host: Inventory, watch: PortWatch) -> Metric:
    return gauge(
        "nodeagent_infiniband_port_active",
        "Whether the InfiniBand or RoCE port is in the state ACTIVE.",
        (({"node": host.name, "device": each.device, "port": str(each.port)}, each.active) for each in watch.ports()),
    )


def _gpus(host: Inventory, holders: Mapping[str, Report]) -> Iterator[Metric]:
    """What holds whether or not the GPUs can be read."""
    faulty = {fault.uuid for fault in host.faults}
    driver = {"driver_version": host.driver_version or "", "simulated": str(host.simulated).lower()}
    yield gauge(
        "nodeagent_gpu_info",
        "Always 1, for each GPU that the agent manages.",
        (({**_named(host, gpu), "model": gpu.model, "pci_bus_id": gpu.pci_bus_id, **driver}, 1) for gpu in host.gpus),
    )
    yield gauge(
        "nodeagent_gpu_allocated",
        "Whether a job holds the GPU.",
        ((_with_holder(host, gpu, holders), gpu.uuid in holders) for gpu in host.gpus),
    )
    yield gauge(
        "nodeagent_gpu_quarantined",
        "Whether a fault, or its mode, keeps new jobs off the GPU.",
        ((_named(host, gpu), gpu.uuid in faulty or bool(gpu.unusable)) for gpu in host.gpus),
    )


def _xids(host: Inventory) -> Iterator[Metric]:
    ours = {gpu.uuid for gpu in host.gpus}
    seen = [xid for xid in host.xids if xid.uuid in ours]
    # Prometheus sees no increase in a series that begins at 1, so alerts need some that are there at 0 beforehand.
    totals = {(gpu.uuid, severity): 0 for gpu in host.gpus for severity in ("benign", "serious")}
    for xid in seen:
        totals[xid.uuid, "benign" if is_benign(xid.code) else "serious"] += xid.count
    yield counter(
        "nodeagent_gpu_xids_total",
        "Xids since the agent started. A benign one is an application's, or does no harm.",
        (({**_identified(host, uuid), "severity": severity}, count) for (uuid, severity), count in totals.items()),
    )
    yield counter(
        "nodeagent_gpu_xids_by_code_total",
        "Xids since the agent started, for each code that has been seen.",
        (({**_identified(host, xid.uuid), "code": str(xid.code)}, xid.count) for xid in seen),
    )


def _findings(host: Inventory) -> Iterator[Metric]:
    yield gauge(
        "nodeagent_gpu_missing",
        "Whether the driver has stopped listing the GPU.",
        ((_named(host, gpu), gpu.uuid in host.missing) for gpu in host.gpus),
    )
    yield gauge(
        "nodeagent_gpu_foreign",
        "Whether something outside this fleet uses or holds the GPU.",
        ((_named(host, gpu), gpu.uuid in host.foreign or gpu.uuid in host.locked) for gpu in host.gpus),
    )


def _readings(host: Inventory, sample: GpuSample, holders: Mapping[str, Report]) -> Iterator[Metric]:
    ours = {gpu.uuid: gpu for gpu in host.gpus}
    read = [(_with_holder(host, ours[r.uuid], holders), r) for r in sample.readings if r.uuid in ours]
    yield gauge(
        "nodeagent_gpu_utilization_ratio",
        "The share of time in which a kernel ran, from 0 to 1.",
        ((labels, reading.utilization) for labels, reading in read),
    )
    yield gauge(
        "nodeagent_gpu_allocated_idle",
        "Whether a job holds the GPU and ran no kernel on it in the latest sample.",
        ((labels, r.uuid in holders and r.utilization == 0) for labels, r in read if r.utilization is not None),
    )
    yield gauge(
        "nodeagent_gpu_memory_used_bytes",
        "The GPU's memory that is in use.",
        ((labels, reading.memory_used_bytes) for labels, reading in read),
    )
    yield gauge(
        "nodeagent_gpu_memory_capacity_bytes",
        "All of the GPU's memory.",
        ((labels, ours[reading.uuid].memory_bytes or None) for labels, reading in read),
    )
    yield gauge(
        "nodeagent_gpu_power_watts",
        "The power that the GPU draws.",
        ((labels, reading.power_watts) for labels, reading in read),
    )
    yield gauge(
        "nodeagent_gpu_temperature_celsius",
        "The temperature of the GPU's die.",
        ((labels, reading.temperature_celsius) for labels, reading in read),
    )
    yield counter(
        "nodeagent_gpu_uncorrected_ecc_errors_total",
        "Uncorrected memory errors since the driver was loaded.",
        ((_identified(host, reading.uuid), reading.uncorrected_ecc_errors) for _, reading in read),
    )


def _identified(host: Inventory, uuid: str) -> Labels:
    """For counters. Indexes shift when a GPU is lost, and jobs come and go: either would begin a new series."""
    return {"node": host.name, "uuid": uuid}


def _named(host: Inventory, gpu: Gpu) -> Labels:
    return {**_identified(host, gpu.uuid), "gpu": str(gpu.index)}


def _with_holder(host: Inventory, gpu: Gpu, holders: Mapping[str, Report]) -> Labels:
    """Not `job`, which is Prometheus's own label. To Prometheus, an empty label is one that is not there."""
    holder = holders.get(gpu.uuid)
    return {**_named(host, gpu), "job_id": holder.job_id if holder else "", "user": holder.user if holder else ""}
