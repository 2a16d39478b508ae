"""One schedule: a few jobs on a few nodes, a minute of faults, and then calm."""

import itertools

from nodeagent.agent.events import XidSeen
from nodeagent.coordinator import events
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import Drain
from nodeagent.model.gpu import Xid
from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape
from tests.simulator.clock import Clock
from tests.simulator.coordinator import Coordinator, Database
from tests.simulator.host import Host
from tests.simulator.promises import Promises

STORM = 60.0
CALM = 3000.0  # Longer than any back-off. A schedule ends sooner, once nothing is left to do.
MAX_STEPS = 20_000


def run(seed, trace=None):
    """Returns the number of steps, or raises AssertionError with the promise that was broken."""
    world = World(Clock(seed, trace))
    steps = sum(1 for _ in itertools.islice(world.clock.steps(until=world.clock.now + STORM + CALM), MAX_STEPS))
    assert steps < MAX_STEPS, "the fleet never came to rest"
    world.promises.check_at_rest()
    return steps


class World:
    def __init__(self, clock):
        self.clock, self.pick = clock, clock.random.choice
        self.noise = self.pick([0, 0.05, 0.2])
        self.database, self.promises = Database(), Promises(self)
        self.specs, self.lengths = {}, {}  # By job id.
        self._ids = itertools.count()
        self.hosts = {name: Host(self, name, gpus=2) for name in "abc"[: self.pick([2, 2, 3])]}
        self.start_coordinator()
        for host in self.hosts.values():
            host.start_agent()
        for _ in range(self.pick([1, 2, 3, 4])):
            clock.within(STORM / 4, self._submit)
        restarts = [self._crash_coordinator, self._crash_coordinator, self._crash_agent, self._crash_agent]
        others = [self._partition, self._partition, self._reboot, self._forget, self._drain, self._cancel]
        others += [self._crash_worker, self._crash_worker, self._kill_supervisor, self._xid, self._set_priority]
        self._faults = restarts if clock.chance(0.2) else restarts + others
        self._aimed, self._storm_ends = self.pick([1, 3, 5]), clock.now + STORM
        for _ in range(self.pick([0, 2, 4])):
            clock.within(STORM, self.pick(self._faults))
        clock.after(STORM + 130, self._calm)

    def new_id(self):
        return f"{next(self._ids):x}"

    def start_coordinator(self):
        self.coordinator = Coordinator(self, self.new_id())

    def tempt_fate(self):
        """Most bugs need a fault just as something else is happening."""
        if self._aimed and self.clock.now < self._storm_ends and self.clock.chance(0.4):
            self._aimed -= 1
            self.clock.within(self.pick([0.05, 2]), self.pick(self._faults))

    def break_gang(self, attempt_id):
        """Workers whose peer is gone mostly crash too."""
        for host in self.hosts.values():
            for peer in host.supervisors():
                if peer.id == attempt_id and self.clock.chance(0.7):
                    peer.within(5, peer.crash, 1)

    def _submit(self):
        if not self.coordinator.alive:
            self.clock.after(1, self._submit)
            return
        name, retries = f"job-{self.new_id()}", self.pick([0, 1, 2])
        earlier = (self.pick(live),) if (live := list(self.database.jobs)) and self.clock.chance(0.3) else ()
        after, after_any = self.pick([(earlier, ()), (earlier, ()), ((), earlier)])
        self.specs[name] = spec = JobSpec(
            name,
            (GroupSpec(("train",), Shape(self.pick([1, 2, 2]), spread=True, gpus=self.pick([1, 2]))),),
            Code(in_place="/code"),
            ray=self.clock.chance(0.2),
            grace=self.pick([1, 15, 60]),
            retries=retries,
            fault_retries=2 * retries,
            lease=20 if self.clock.chance(0.25) else None,
            priority=self.pick([0, 0, 1, 2]),
            preemptible=self.clock.chance(0.4),
            after=after,
            after_any=after_any,
        )
        self.promises.saw_priority(name, spec.priority)
        self.lengths[name] = self.pick([1, 20, 60] if spec.lease else [1, 20, 90])
        self.coordinator.submit(Job(name, name, "me", spec, self.clock.now, awaits=earlier))

    def _crash_coordinator(self):
        if self.clock.chance(0.7):
            self.coordinator.commits_left = self.pick([1, 2, 3]) if self.coordinator.alive else 0
        elif self.coordinator.alive:
            self.coordinator.crash()

    def _crash_agent(self):
        if (agent := self._host().agent).alive and self.clock.chance(0.7):
            agent.deeds_left = self.pick(range(1, 8))
        else:
            agent.crash()

    def _partition(self, host=None):
        host = host or self._host()
        self.clock.note(host.name, "is cut off")
        host.partitioned = True
        self.clock.within(self.pick([10, 60, 120]), setattr, host, "partitioned", False)
        host.agent.hang()

    def _reboot(self):
        (host := self._host()).power_off()
        self.clock.within(60, host.power_on)

    def _forget(self):
        if (node := self._known_node()) and not node.connected:
            self.promises.declared_dead.add(node.name)
            self.coordinator.handle(events.ForgetRequested(node.name, "me"))

    def _drain(self):
        if node := self._known_node():
            self.promises.drained.add(node.name)
            drain = Drain("drained", self.pick([None, f"{node.name}/0"]), self.clock.now + self.pick([0, 10]))
            self.coordinator.handle(events.DrainRequested(node.name, drain))

    def _cancel(self):
        if self.coordinator.alive and (jobs := list(self.coordinator.core.jobs)):
            self.promises.cancelled.add(job := self.pick(jobs))
            if self.coordinator.handle(events.CancelRequested(job, "me")):
                self.promises.surely_cancelled.add(job)

    def _set_priority(self):
        if self.coordinator.alive and (jobs := list(self.coordinator.core.jobs)):
            job, priority = self.pick(jobs), self.pick([-1, 3])
            self.promises.saw_priority(job, priority)
            self.coordinator.handle(events.UpdateRequested(job, priority=priority))

    def _crash_worker(self):
        if supervisors := (host := self._host()).supervisors():
            self.pick(supervisors).crash(self.pick([7, 42]))
            if self.clock.chance(0.4):  # Faults come together, and the half-stopped gang is the hard case.
                self.clock.within(0.2, self._partition, self.pick([host, None]))

    def _kill_supervisor(self):
        if supervisors := self._host().supervisors():
            self.pick(supervisors).kill()

    def _xid(self):
        host, code = self._host(), self.pick([31, 79])
        uuid = self.pick(host.gpus).uuid
        if code == 79:
            for supervisor in host.supervisors():
                if uuid in supervisor.launch.gpus:
                    self.promises.excuse(supervisor.id)
        host.agent.handle(XidSeen(Xid(uuid, code)))
        if code == 79 and host.agent.alive:
            self.promises.quarantined.add(uuid)

    def _calm(self):
        """The faults stop, and an admin resumes every node, once the coordinator has heard of its faults."""
        self.noise, self.coordinator.commits_left = 0, None
        for host in self.hosts.values():
            host.agent.deeds_left = None
        self.clock.after(120, self._resume)

    def _resume(self):
        self.promises.quarantined.clear()
        for name in self.hosts:
            for _ in ("its drain", "its GPUs"):
                self.coordinator.handle(events.ResumeRequested(name))

    def _host(self):
        hosts = list(self.hosts.values())
        return self.pick(hosts + [host for host in hosts if host.supervisors()] * 2)

    def _known_node(self):
        return self.coordinator.core.nodes.get(self._host().name) if self.coordinator.alive else None
