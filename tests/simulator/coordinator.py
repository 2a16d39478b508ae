"""A shell for the coordinator's core, which can crash on either side of any commit."""

from nodeagent.coordinator import events
from nodeagent.coordinator.core import Core
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import NodeRecord
from nodeagent.coordinator.orders import FleetSettings
from nodeagent.model import codec
from tests.simulator.clock import Process


class Database:
    def __init__(self):
        self.jobs, self.ended, self.nodes = {}, {}, {}

    def save(self, job):
        if job.state.ended:
            del self.jobs[job.id]
            self.ended[job.id] = job
        else:
            self.jobs[job.id] = codec.dumps(job)


class Coordinator(Process):
    def __init__(self, world, epoch):
        super().__init__(world.clock)
        self.world, self.database = world, world.database
        self.commits_left = None  # Until it crashes.
        nodes = [codec.loads(NodeRecord, codec.dumps(record)) for record in self.database.nodes.values()]
        jobs = [events.Submitted(codec.loads(Job, text)) for text in self.database.jobs.values()]
        self.core = Core(epoch, FleetSettings(), nodes, jobs)
        self._links, self._reminders = {}, {}
        self.handle(events.Started())

    def crash(self):
        self.clock.note("coordinator crashes")
        self.alive = False
        for link in self._links.values():
            link.break_within(1)
        self.clock.within(self.clock.random.choice([1, 40]), self.world.start_coordinator)

    def submit(self, job):
        self.database.save(job)
        self.handle(events.Submitted(job))

    def handle(self, event):
        """Says whether it lived to reply."""
        effects = self.core.handle(event, self.clock.now)
        self.clock.note("coordinator", event, "->", effects)
        saves = [effect for effect in effects if isinstance(effect, events.SaveJob | events.SaveNode)]
        if saves and self.commits_left is not None:
            self.commits_left -= 1
        if self.commits_left != 0 or self.clock.chance(0.5):
            self._commit(saves)
        if self.commits_left == 0:
            self.crash()
            return False
        for effect in effects:
            self._act(effect)
        self.world.promises.check_books(self.core)
        return True

    def on_observed(self, link, observed):
        name = observed.inventory.name
        if not self.alive:
            link.break_within(1)
        elif link.greeted:
            self.handle(events.NodeObserved(observed))
        else:
            self._hang_up(name)
            link.greeted, self._links[name] = True, link
            if link.broken:
                self.within(1, self.on_broken, link)
            self.handle(events.NodeConnected(observed))

    def on_broken(self, link):
        if self._links.get(name := link.agent.host.name) is link:
            del self._links[name]
            self.handle(events.NodeDisconnected(name, link.session))

    def _commit(self, saves):
        for save in saves:
            if isinstance(save, events.SaveNode):
                self.database.nodes[save.node] = self.core.nodes[save.node].record
                continue
            self.database.save(job := self.core.jobs[save.job_id])
            self.world.promises.check_commit(job)
            if job.state.ended:
                self.core.drop(job.id)

    def _act(self, effect):
        if isinstance(effect, events.SendDesired) and (link := self._links.get(effect.node)):
            link.send(link.agent.on_desired, self.core.desired(effect.node))
        elif isinstance(effect, events.HangUp):
            self._hang_up(effect.node)
        elif isinstance(effect, events.Remind):
            self._reminders[effect.event] = effect
            self.after(effect.after + 1e-6, self._fire, effect)

    def _fire(self, reminder):
        if self._reminders[reminder.event] is reminder:
            self.handle(reminder.event)

    def _hang_up(self, name):
        if link := self._links.pop(name, None):
            link.break_within(1)
