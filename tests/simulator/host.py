"""A node: its GPUs, its disk, and a shell for the agent's core, which can crash between any two effects."""

from nodeagent.agent import events
from nodeagent.agent.core import Core
from nodeagent.agent.ledger import GpuRecord, Ledger
from nodeagent.model.attempt import Phase, Report
from nodeagent.model.gpu import Gpu, GpuSample
from nodeagent.model.node import Inventory
from tests.simulator.clock import Process
from tests.simulator.network import KEEPALIVE, Connection
from tests.simulator.supervisor import Supervisor


class Host:
    def __init__(self, world, name, gpus):
        self.world, self.name = world, name
        self.gpus = tuple(Gpu(f"{name}/{index}", index, "H100", 1) for index in range(gpus))
        self.booted_at, self.partitioned, self.powered = 0.0, False, True
        self.gpu_record = GpuRecord()
        self.records = {}  # On disk, by attempt id: the first report, and its supervisor if one was started.
        self.agent = None

    @property
    def uptime(self):
        return self.world.clock.now - self.booted_at

    def supervisors(self):
        return [supervisor for _, supervisor in self.records.values() if supervisor and supervisor.alive]

    def start_agent(self):
        if self.powered and not (self.agent and self.agent.alive):
            self.agent = Agent(self)
            self.agent.start()

    def power_off(self):
        self.powered = False
        self.agent.crash()
        for supervisor in self.supervisors():
            supervisor.kill()

    def power_on(self):
        if not self.powered:
            self.powered, self.booted_at = True, self.world.clock.now
        self.start_agent()


class Agent(Process):
    def __init__(self, host):
        super().__init__(host.world.clock)
        self.host, self.world = host, host.world
        self.deeds_left = None  # Until it crashes.
        ledger = Ledger(Inventory(host.name, host.name, 8000, 1 << 30), {}, host.gpu_record)
        self.core = Core(ledger, [first for first, _ in host.records.values()], host.name)
        self._link, self._report_due, self._heartbeats = None, False, 0
        self._orders = {}

    def start(self):
        self._sample()
        self._dial()
        for attempt_id in self.host.records:
            self.within(0.5, self._adopt, attempt_id)

    def crash(self):
        if self.alive:
            self.clock.note(self.host.name, "agent crashes")
            self.alive = False
            if self._link:
                self._link.break_within(1 if self.host.powered else 30)
            self.clock.within(self.clock.random.choice([1, 60]), self.host.start_agent)

    def hang(self):
        """Its network has gone quiet, which only the keepalives will show."""
        if self._link:
            self._link.break_within(KEEPALIVE)

    def handle(self, event):
        if not self.alive:
            return
        effects = self.core.handle(event, self.clock.now)
        self.clock.note(self.host.name, event, "->", effects)
        for effect in effects:
            if not isinstance(effect, events.Emit) and self._survives():
                self._act(effect)

    def on_desired(self, link, desired):
        if link.agent is self:
            self.handle(events.DesiredReceived(desired))

    def on_broken(self, link):
        self._link = None
        self.within(2, self._dial)

    def on_supervisor_gone(self, attempt_id):
        self.handle(events.AttemptLost(attempt_id, "supervisor_killed", "its supervisor was killed"))

    def _survives(self):
        if self.deeds_left is not None:
            self.deeds_left -= 1
            if self.deeds_left == 0:
                self.crash()
        return self.alive

    def _act(self, effect):
        match effect:
            case events.SendObserved() if not self._report_due:
                self._report_due = True
                self.after(0.001, self._report)
            case events.Forward(order):
                self._orders[order.attempt_id] = order
                supervisor = self.host.records[order.attempt_id][1]
                if supervisor and supervisor.agent is self:
                    supervisor.within(0.01, supervisor.obey, order)
            case events.FetchCode(attempt_id):
                self.within(0.5, self.handle, events.CodeFetched(attempt_id))
            case events.StartSupervisor(attempt_id, launch):
                first = Report(attempt_id, gpu_uuids=tuple(launch.gpus), job_id=launch.job_id)
                self.world.promises.check_new_supervisor(self.host, attempt_id, launch)
                self.host.records[attempt_id] = (first, None)
                if self._survives():
                    self.host.records[attempt_id] = (first, Supervisor(self.host, launch, first))
                    self._adopt(attempt_id)
            case events.Inspect(attempt_id):
                self.within(0.05, self.handle, events.Inspected(attempt_id))
            case events.Forget(attempt_id):
                self.host.records.pop(attempt_id, None)
            case events.SaveGpus(record):
                self.host.gpu_record = record

    def _adopt(self, attempt_id):
        if (supervisor := self.host.records[attempt_id][1]) is None:
            self.handle(events.Reported(Report(attempt_id, Phase.ENDED, declined="its agent restarted")))
        else:
            supervisor.attach(self, self._orders.get(attempt_id))

    def _sample(self):
        self.handle(events.Sampled(GpuSample(self.host.gpus)))

    def _dial(self):
        coordinator = self.world.coordinator
        if self.host.partitioned or not coordinator.alive:
            self.after(2, self._dial)
            return
        self._link = Connection(self.world, self, coordinator, self.world.new_id())
        self.handle(events.Dialled(self._link.session))
        self._report()

    def _report(self):
        self._report_due = False
        if self._link:
            self._link.send(self._link.coordinator.on_observed, self.core.observed(self.host.uptime))
        self._heartbeats += 1
        if self.core.heartbeat:
            self.after(self.core.heartbeat, self._beat, self._heartbeats)

    def _beat(self, number):
        if number == self._heartbeats:
            self._report()
