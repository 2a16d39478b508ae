"""The shell around the core: it turns the world into events, and effects into deeds."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import IO

from nodeagent.agent import events, health_script, shared_memory
from nodeagent.agent.answers import answer
from nodeagent.agent.assignment import Assignment, NodeSettings
from nodeagent.agent.checkup import check_up
from nodeagent.agent.children import Children
from nodeagent.agent.core import Core
from nodeagent.agent.disk import GpuFile, shortage
from nodeagent.agent.downloads import Downloads
from nodeagent.agent.leases import locked_gpus
from nodeagent.agent.reader import Errand
from nodeagent.agent.supervisors import Supervisors, kill_orphans
from nodeagent.agent.uplink import Backoff, Uplink
from nodeagent.agent.visits import Visit
from nodeagent.config import AgentConfig
from nodeagent.daemon import Lifetime
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.gpus.sampler import Sampler
from nodeagent.model.attempt import Launch, Phase
from nodeagent.model.gpu import GpuLoad, GpuSample, Xid
from nodeagent.model.node import Desired, NodeEvent, Observed, Query

log = logging.getLogger(__name__)


_SWEEP_INTERVAL = 3600.0
_LOAD_INTERVAL = 9.0  # Every other sample.


class Agent:
    def __init__(
        self,
        core: Core,
        config: AgentConfig,
        node: NodeSettings,
        gpu_file: GpuFile,
        sampler: Sampler,
        children: Children,
        supervisors: Supervisors,
        uplink: Uplink,
        lifetime: Lifetime,
    ) -> None:
        self.core = core
        self.sample = GpuSample()
        self.sampled_at = time.monotonic()  # When the GPUs were last read or, until they are, when we started.
        self.connected = False
        self.listeners: set[Callable[[NodeEvent], None]] = set()
        self._config, self._node, self._gpu_file, self._sampler = config, node, gpu_file, sampler
        self._children, self._supervisors, self._uplink, self._lifetime = children, supervisors, uplink, lifetime
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._downloads = Downloads(node.state_dir, uplink.download)
        self._snapshots: dict[str, IO[bytes]] = {}  # Fetched, and not yet handed to a supervisor.
        self._attempt_ended = asyncio.Event()
        self._sweep_due = asyncio.Event()
        self._loads_sent_at = 0.0

    def start(self) -> None:
        if script := self._config.health_script:
            self._handle(events.HealthChecked(health_script.PENDING))  # or a restart would open a sick node to work
            self._lifetime.spawn(self._keep_checking_health(script))
        for attempt_id in self.core.live_attempts():
            self._lifetime.spawn(self._follow(attempt_id))
        for work in (self._keep_sampling(), self._keep_sweeping(), self._stay_connected()):
            self._lifetime.spawn(work)

    def on_sample(self, sample: GpuSample) -> None:
        self.sample = sample
        self._gpu_file.catch_up()
        self._handle(events.Sampled(sample))
        if not self.core.inventory.problem:
            self.sampled_at = time.monotonic()
        folders = (self._node.state_dir, self._node.cache_dir)
        self._handle(events.DiskChecked(shortage(folders, self._config.min_free_disk)))
        self._handle(events.ShmChecked(shared_memory.node_warning()))
        self._probe_locks()

    def on_xid(self, xid: Xid) -> None:
        self._handle(events.XidSeen(xid))

    async def stop_everything(self) -> None:
        self._handle(events.StopEverything())
        while live := self.core.live_attempts():
            await self._ended(live.pop())

    def _handle(self, event: events.Event) -> None:
        for effect in self.core.handle(event, time.time()):
            match effect:
                case events.SaveGpus(record):
                    self._gpu_file.save(record)
                case events.FetchCode(attempt_id, launch):
                    self._fetches[attempt_id] = self._lifetime.spawn(self._fetch(attempt_id, launch))
                case events.StartSupervisor(attempt_id, launch):
                    self._lifetime.spawn(self._supervise(attempt_id, launch, self._snapshots.pop(attempt_id, None)))
                case events.Forward(order):
                    self._supervisors.forward(order)
                case events.Inspect(attempt_id):
                    self._lifetime.spawn(self._inspect(attempt_id))
                case events.Forget(attempt_id):
                    self._forget(attempt_id)
                case events.Sweep():
                    self._sweep_due.set()
                case events.SendObserved():
                    self._uplink.send_observed()
                case events.Emit(node_event):
                    self._emit(node_event)

    def _emit(self, event: NodeEvent) -> None:
        log.info("%s%s: %s", f"{event.attempt_id} " if event.attempt_id else "", event.kind, event.message)
        for listener in list(self.listeners):
            listener(event)
        if event.kind == "ended":
            self._attempt_ended.set()
            self._attempt_ended = asyncio.Event()

    def _probe_locks(self) -> None:
        self._handle(events.LocksProbed(locked_gpus(gpu.uuid for gpu in self.core.inventory.gpus)))

    async def _keep_sampling(self) -> None:
        async for sample in self._sampler.samples():
            self.on_sample(sample)
            in_use = self.core.live_attempts() or self.core.inventory.foreign or self.core.inventory.locked
            if in_use and time.monotonic() - self._loads_sent_at > _LOAD_INTERVAL:
                self._loads_sent_at = time.monotonic()
                self._uplink.send_observed()

    async def _keep_checking_health(self, script: str) -> None:
        async for complaint in health_script.verdicts(script, self._config.health_interval, self._node.name):
            self._handle(events.HealthChecked(complaint))

    async def _keep_sweeping(self) -> None:
        interval = max(min(_SWEEP_INTERVAL, self._node.keep_files), 1.0)
        delay = interval if self._lifetime.embedded else min(interval, 60.0)  # An agent may never live for an hour.
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._sweep_due.wait()
            self._sweep_due.clear()
            async for piece in answer(self._children, Errand(Query(""), self._node, sweep=True), asyncio.Event().wait):
                if piece.error:
                    log.warning("cannot clear old files away: %s", piece.error)
                elif piece.venv:
                    log.info("evicted the venv %s, of %s", piece.venv.key, piece.venv.source)
            delay = interval

    async def _stay_connected(self) -> None:
        backoff, ever_connected, complaint = Backoff(), False, ""
        while True:
            self._handle(events.Dialled(os.urandom(8).hex()))
            try:
                async for message in self._uplink.messages(self._observed, lambda: self.core.heartbeat):
                    if not self.connected:
                        backoff, self.connected, ever_connected, complaint = Backoff(), True, True, ""
                        self._emit(NodeEvent(time.time(), "connected", "to the coordinator"))
                        self._lifetime.ready()
                    if isinstance(message, Desired):
                        self._handle(events.DesiredReceived(message))
                    else:
                        self._lifetime.spawn(self._answer(message))
            except NodeagentError as error:
                # Later on, jobs may be running here, and the agent that took our name may yet go away.
                if isinstance(error, RefusedError) and not ever_connected:
                    raise RefusedError(f"the coordinator refused this agent: {error.message}", error.hint) from None
                if error.message != complaint:
                    complaint = error.message
                    self._emit(NodeEvent(time.time(), "disconnected", f"{complaint}; jobs run on"))
            self.connected = False
            await backoff.wait()

    def _observed(self) -> Observed:
        readings = () if self.core.inventory.problem else self.sample.readings
        loads = tuple(GpuLoad(each.uuid, each.utilization, each.memory_used_bytes) for each in readings)
        return replace(self.core.observed(time.clock_gettime(time.CLOCK_BOOTTIME)), loads=loads)

    async def _fetch(self, attempt_id: str, launch: Launch) -> None:
        last_look = asyncio.ensure_future(self._sampler.sample())
        try:
            if digest := launch.spec.code.snapshot:
                self._snapshots[attempt_id] = await self._downloads.open(digest)
        except (NodeagentError, OSError) as error:
            self._handle(events.AttemptLost(attempt_id, "code_failed", f"the code cannot be fetched: {error}"))
        self.on_sample(await last_look)
        self._handle(events.CodeFetched(attempt_id))

    async def _supervise(self, attempt_id: str, launch: Launch, snapshot: IO[bytes] | None) -> None:
        host = self.core.inventory
        node = replace(self._node, millicpus=host.millicpus, gpu_cpus={gpu.uuid: gpu.cpus for gpu in host.gpus})
        warnings = filter(None, [node.warning, shared_memory.launch_warning(launch, node)])
        node = replace(node, warning="; ".join(warnings) or None)
        ends_with = os.getpid() if self._lifetime.embedded or launch.is_prefetch else None
        try:
            await self._supervisors.start(Assignment(attempt_id, launch, node, ends_with), snapshot)
        except OSError as error:
            self._handle(events.AttemptLost(attempt_id, "supervisor_failed", f"no supervisor can be started: {error}"))
            return
        finally:
            if snapshot:
                snapshot.close()
        await self._follow(attempt_id)

    async def _follow(self, attempt_id: str) -> None:
        async for report in self._supervisors.reports(attempt_id):
            self._handle(events.Reported(report))
            if report.phase is Phase.ENDED:
                self._probe_locks()
                return
        unkillable = await kill_orphans(attempt_id, self._node.kill_timeout)
        self._handle(events.AttemptLost(attempt_id, *self._supervisors.why_lost(attempt_id), unkillable))

    async def _inspect(self, attempt_id: str) -> None:
        self.on_sample(await self._sampler.sample())
        self._handle(events.Inspected(attempt_id))
        self._probe_locks()  # Goes up with the report: a GPU that made us decline must not look free.

    async def _answer(self, query: Query) -> None:
        on_input = None
        if query.visit is not None:
            visit = Visit(self._supervisors, query.visit)
            pieces, on_input = visit.pieces(), visit.tell
        elif query.doctor is not None:
            pieces = check_up(query.doctor, self._config, self._node, self.core.inventory)
        else:
            attempt_id = query.logs.attempt_id if query.logs else ""
            pieces = answer(self._children, Errand(query, self._node), lambda: self._ended(attempt_id))
        async with aclosing(pieces):
            await self._uplink.answer(query.id, pieces, on_input)

    async def _ended(self, attempt_id: str) -> None:
        while attempt_id in self.core.live_attempts():
            await self._attempt_ended.wait()

    def _forget(self, attempt_id: str) -> None:
        if fetch := self._fetches.pop(attempt_id, None):
            fetch.cancel()
        if snapshot := self._snapshots.pop(attempt_id, None):
            snapshot.close()
        self._supervisors.forget(attempt_id)
