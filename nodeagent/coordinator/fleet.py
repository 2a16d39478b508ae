"""The shell around the core: it supplies time and chance, commits, and only then acts."""

import asyncio
import logging
import secrets
import shutil
import sqlite3
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress

from nodeagent.coordinator import events
from nodeagent.coordinator.arrays import JobArray, member
from nodeagent.coordinator.core import Core
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.links import Links
from nodeagent.coordinator.node import Node
from nodeagent.coordinator.orders import FleetSettings
from nodeagent.coordinator.readings import Readings
from nodeagent.coordinator.snapshots import Snapshots
from nodeagent.coordinator.store import Store
from nodeagent.errors import NodeagentError, NotFoundError, RefusedError
from nodeagent.model.spec import JobSpec
from nodeagent.model.tables import closest
from nodeagent.model.units import counted, format_size
from nodeagent.scheduler.shares import MEMORY

log = logging.getLogger(__name__)

_COMMIT_RETRY = 1.0  # Seconds.
_QUEUE_NEWS = 0.5  # The least seconds between two wakings of those who watch queued jobs.
_SECONDS_PER_MEMBER = 1e-4  # Likewise for an array or a large gang, whose status takes longer the larger it is.
_SMALL_GANG = 64  # Workers.


class Fleet:
    def __init__(
        self,
        store: Store,
        snapshots: Snapshots,
        settings: FleetSettings,
        min_free_disk: int,
        crash: Callable[[Exception], None],
    ) -> None:
        self.core = Core(secrets.token_hex(16), settings, store.nodes(), store.live_jobs())
        for past in store.tenures(since=time.time() - MEMORY):
            self.core.scheduler.shares.charge(past.user, past.gpus, past.started_at, past.ended_at, time.time())
        self.readings = Readings()
        self.links = Links()
        self.snapshots = snapshots
        self.store = store
        self.unsaved: str | None = None  # Why the core is ahead of the disk. No node hears anything new meanwhile.
        self._min_free_disk, self._crash = min_free_disk, crash
        self._pending: dict[events.Effect, None] = {}  # Those that wait for a commit, in order.
        self._reminders: dict[events.Reminder, asyncio.TimerHandle] = {}
        self._changes: dict[str, asyncio.Event] = {}
        self._queue_news: asyncio.TimerHandle | None = None
        self._stopped = False
        self.on_job_saved: list[Callable[[Job], None]] = []
        self.handle(events.Started())

    def stop(self) -> None:
        """From now on, nothing is decided."""
        self._stopped = True
        with suppress(NodeagentError):
            self.save_busy_time()

    def save_busy_time(self) -> None:
        self.store.add_busy(self.readings.busy)
        self.readings.busy.clear()

    def handle(self, event: events.Event) -> None:
        if self._stopped:
            return
        try:
            effects = self.core.handle(event, time.time())
        except Exception as error:  # A core that is half-way through an event must be neither saved nor obeyed.
            self._stopped, self.unsaved = True, "it has met an error of its own, and is stopping"
            self._crash(error)
            raise
        for effect in effects:
            if isinstance(effect, events.Remind):
                self._remind(effect.event, effect.after)
            elif isinstance(effect, events.HangUp):
                self.links.hang_up(effect.node)
            else:
                self._pending[effect] = None
        if self.unsaved is None:
            self._commit_and_act()

    def command(self, event: events.Event) -> None:
        """What a user asks for. It is on disk if this returns."""
        self.require_intact()
        self.handle(event)
        if self.unsaved:
            raise NodeagentError(f"{self._complaint()}; the request takes effect if it can before it stops")

    def require_intact(self) -> None:
        if self.unsaved:
            raise RefusedError(self._complaint(), hint=f"free some space under {self.store.path.parent}")

    def require_space(self) -> None:
        """New jobs are refused while there is still room to record what becomes of the old ones."""
        self.require_intact()
        folder = self.store.path.parent
        if (free := shutil.disk_usage(folder).free) < self._min_free_disk:
            numbers = f"{format_size(free)} free under {folder}, and needs {format_size(self._min_free_disk)}"
            raise RefusedError(f"the coordinator's disk is full: it has {numbers}", hint="free some space there")

    def require_snapshot(self, spec: JobSpec) -> None:
        if spec.code.snapshot and not self.snapshots.has(spec.code.snapshot):
            raise NotFoundError(f"the snapshot {spec.code.snapshot} has not been uploaded")

    def cancel(self, name: str, user: str) -> None:
        if not (found := self.find(name)).state.ended:
            self.command(events.CancelRequested(found.id, user))

    def disconnect(self, name: str) -> None:
        if name in self.links.connected:
            self.links.hang_up(name)
            self.handle(events.NodeDisconnected(name, self.core.nodes[name].observed.session))

    def job(self, name: str, user: str | None = None) -> Job:
        if isinstance(found := self.find(name, user), JobArray):
            message = f"{name} is an array of {counted(len(found.members), 'job')}"
            raise RefusedError(message, hint=f"one of them, such as {found.members[0].id}")
        return found

    def find(self, name: str, user: str | None = None) -> Job | JobArray:
        """By id, or else the latest of that name, and the user's own before another's."""
        job = self.core.jobs.get(name) or self.store.job_by_id(name)
        if job is None and (job := self.store.job_by_id(f"{name}_0") or self.store.job_by_name(name, user)):
            return self.array(job.array_id) if job.array_id else self.core.jobs.get(job.id, job)
        if job is None and (strays := self.core.strays_of(name)):
            node = strays[0][0].name
            message = f"job {name} is running on {node}, but this coordinator's database has no record of it"
            raise NotFoundError(message, hint=f"nodeagent drain {node}:GPU --deadline 0s, to stop it")
        if job is None:
            raise NotFoundError(f"there is no job {name[:140]!r}", hint="nodeagent jobs --all")
        return job

    def array(self, array_id: str) -> JobArray:
        live = self.core.chains.arrays.get(array_id, {})
        members = [member(live[each.id]) if each.id in live else each for each in self.store.members(array_id)]
        return JobArray(array_id, next(iter(live.values()), None) or self.job(members[0].id), members)

    def node(self, name: str) -> Node:
        if (node := self.core.nodes.get(name)) is None or node.record.forgotten:
            names = [member.name for member in self.core.members]
            raise NotFoundError(f"there is no node {name[:80]!r}", hint=closest(name, names) if names else None)
        return node

    def jobs(self, ended_too: bool, array_id: str | None = None) -> Iterator[Job]:
        if ended_too or array_id:
            return (self.core.jobs.get(job.id, job) for job in self.store.all_jobs(array_id))
        return iter(list(self.core.jobs.values()))

    async def watch(self, name: str) -> AsyncGenerator[Job]:
        """The job now, and after each change, until it has ended."""
        job = self.job(name)
        while not job.state.ended:
            change = self.next_change(job.id)
            yield job
            if job.attempt and job.attempt.world_size > _SMALL_GANG:
                await asyncio.sleep(job.attempt.world_size * _SECONDS_PER_MEMBER)
            await change.wait()
        yield job

    async def watch_array(self, array_id: str) -> AsyncGenerator[JobArray]:
        while not (array := self.array(array_id)).state.ended:
            change = self.next_change(array_id)
            yield array
            await asyncio.sleep(len(array.members) * _SECONDS_PER_MEMBER)
            await change.wait()
        yield array

    def next_change(self, of: str) -> asyncio.Event:
        """Set when the job, or the prefetch, with this id is next announced."""
        return self._changes.setdefault(of, asyncio.Event())

    def _commit_and_act(self) -> None:
        if self._stopped:
            return
        core, effects = self.core, list(self._pending)
        nodes = [core.nodes[effect.node].record for effect in effects if isinstance(effect, events.SaveNode)]
        jobs = [core.jobs[effect.job_id] for effect in effects if isinstance(effect, events.SaveJob)]
        logs = [effect for effect in effects if isinstance(effect, events.SaveLogEnds)]
        try:
            self.store.save(nodes, [events.Submitted(job, core.secrets[job.id]) for job in jobs], logs)
        except (sqlite3.Error, OSError) as error:
            if self.unsaved is None:
                log.error("cannot write the database, so nothing new starts; jobs run on: %s", error)
            self.unsaved = str(error)
            asyncio.get_running_loop().call_later(_COMMIT_RETRY, self._commit_and_act)
            return
        if self.unsaved:
            log.info("the database can be written again")
            effects += map(events.SendDesired, self.links.connected)
        self.unsaved, self._pending = None, {}
        for record in (record for record in nodes if record.leftovers):
            log.info("%s is to stop what is left of %s", record.inventory.name, ", ".join(record.leftovers))
        for job in jobs:
            log.info("job %s [%s] %s", job.id, job.state, job.reason.text.partition("\n")[0])
            for listener in self.on_job_saved:
                listener(job)
            if job.state.ended:
                core.drop(job.id)
        for effect in effects:
            if isinstance(effect, events.SendDesired) and (link := self.links.connected.get(effect.node)):
                link.send_desired()
            elif isinstance(effect, events.Announce) and (change := self._changes.pop(effect.id, None)):
                change.set()
            elif isinstance(effect, events.AnnounceQueue) and self._changes and self._queue_news is None:
                self._queue_news = asyncio.get_running_loop().call_later(_QUEUE_NEWS, self._announce_queue)

    def _announce_queue(self) -> None:
        self._queue_news, waiting = None, self.core.scheduler.queue.requests
        for name in [name for name in self._changes if name in waiting or name in self.core.chains.arrays]:
            self._changes.pop(name).set()

    def _remind(self, event: events.Reminder, after: float) -> None:
        def fire() -> None:
            del self._reminders[event]
            self.handle(event)

        if earlier := self._reminders.get(event):
            earlier.cancel()
        self._reminders[event] = asyncio.get_running_loop().call_later(after, fire)

    def _complaint(self) -> str:
        return f"the coordinator cannot write its database: {self.unsaved}"
