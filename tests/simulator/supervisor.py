"""A stand-in for a supervisor and its workers. It outlives its agent, as the real one does."""

from dataclasses import replace

from nodeagent.agent.events import Reported
from nodeagent.model.attempt import Goal, Phase, WorkerReport
from nodeagent.model.status import Failure
from tests.simulator.clock import Process


class Supervisor(Process):
    def __init__(self, host, launch, report):
        super().__init__(host.world.clock)
        self.host, self.launch, self.report, self.id = host, launch, report, report.attempt_id
        self.agent = None
        self.working = self.stopping = False
        self._promises, self._lease_until = host.world.promises, 0.0
        self._order = None
        self.within(1, self._prepared)

    def attach(self, agent, order):
        self.agent = agent
        if self.alive or self.report.phase is Phase.ENDED:
            agent.handle(Reported(self.report))
        else:
            agent.on_supervisor_gone(self.id)
        if order and self.alive:
            self.obey(order)

    def obey(self, order):
        if self.stopping or (self._order and order.goal < self._order.goal):
            return
        self._order = order
        if order.lease_until and order.lease_until > self._lease_until:
            self._lease_until = order.lease_until
            self.after(order.lease_until - self.host.uptime + 1e-6, self._check_lease)
        if order.goal is Goal.STOP:
            self._promises.check_stop(self)
            self._stop()
        elif not self._check_lease():
            self._catch_up()

    def kill(self):
        self._promises.excuse(self.id)
        self.alive = self.working = False
        self.host.world.break_gang(self.id)
        if self.agent:
            self.agent.within(0.1, self.agent.on_supervisor_gone, self.id)

    def crash(self, code):
        """One of its workers exits, and the others have their grace."""
        if self.working and not self.stopping:
            rank = self.report.workers[0].rank
            self._promises.saw_crash(self.id, code)
            self._fail(Failure(self.host.name, f"rank {rank} exited", "worker_failed", rank, exit_code=code))

    def _prepared(self):
        if not self.stopping:
            self._promises.saw_prepared(self)
            self._send(phase=Phase.PREPARED, port=2000)
            self._catch_up()

    def _catch_up(self):
        goal, phase = self._order and self._order.goal, self.report.phase
        if goal in (Goal.JOIN, Goal.RUN) and phase is Phase.PREPARED and self.launch.spec.ray:
            self._send(phase=(phase := Phase.JOINED))
        if goal is Goal.RUN and phase in (Phase.PREPARED, Phase.JOINED):
            self._run()

    def _run(self):
        workers = tuple(WorkerReport(rank, 100 + rank) for bundle in self.launch.bundles for rank in bundle.ranks)
        self._promises.check_start(self)
        self.working = bool(workers)
        self._send(phase=Phase.RUNNING, workers=workers)
        if workers:
            seconds = self.host.world.lengths[self.launch.job_id] * self.clock.random.uniform(1, 1.2)
            self.after(seconds, self._succeed)

    def _succeed(self):
        if not self.stopping:
            self._promises.saw_success(self)
            self._end(0)

    def _check_lease(self):
        expired = 0 < self._lease_until <= self.host.uptime
        if expired and not self.stopping:
            self._promises.excuse(self.id)
            self._fail(Failure(self.host.name, "its lease ran out", "lease_expired"))
        return expired

    def _fail(self, failure):
        self._send(failure=failure)
        self.host.world.break_gang(self.id)
        self._stop()

    def _stop(self):
        self.stopping = True
        self.after(self.launch.spec.grace if self.working and self.clock.chance(0.5) else 0.01, self._end, 143)

    def _end(self, code):
        self.alive = self.working = False
        self._send(phase=Phase.ENDED, workers=tuple(replace(each, exit_code=code) for each in self.report.workers))

    def _send(self, **changes):
        self.report = replace(self.report, **changes)
        self.host.world.tempt_fate()
        if self.agent:
            self.agent.after(0, self.agent.handle, Reported(self.report))
