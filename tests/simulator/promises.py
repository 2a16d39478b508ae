"""What must hold at every step, judged by what really happened on the hosts."""

from collections import defaultdict

from nodeagent.coordinator import retries
from nodeagent.model.status import GpuState, JobState


class Promises:
    def __init__(self, world):
        self.world = world
        self.cancelled = set()  # Job ids: it was asked for,
        self.surely_cancelled = set()  # and acknowledged.
        self.declared_dead, self.drained = set(), set()  # Nodes, at any time.
        self.quarantined = set()  # UUIDs.
        self._excused = set()  # Attempts that something has really happened to.
        self._prepared, self._succeeded = defaultdict(set), defaultdict(int)  # By attempt: nodes, and workers.
        self._crashes = defaultdict(set)  # By attempt: exit codes.
        self._started = {}  # By job, attempt number and node: the supervisor.
        self._placements = {}  # By attempt: its nodes.
        self._priorities = defaultdict(set)  # By job: all that it was ever given.
        self._preempted = set()  # Attempts.

    def excuse(self, attempt_id):
        self._excused.add(attempt_id)

    def saw_priority(self, job_id, priority):
        self._priorities[job_id].add(priority)

    def saw_prepared(self, supervisor):
        self._prepared[supervisor.id].add(supervisor.host.name)

    def saw_success(self, supervisor):
        self._succeeded[supervisor.id] += len(supervisor.report.workers)

    def saw_crash(self, attempt_id, code):
        self.excuse(attempt_id)
        self._crashes[attempt_id].add(code)

    def check_books(self, core):
        for node in core.nodes.values():
            held = [u for job in node.jobs.values() for b in job.attempt.nodes[node.name] for u in b.gpu_uuids]
            assert len(held) == len(set(held)), f"a GPU of {node.name} is given to two attempts"
            known = core.scheduler.floor.hosts.get(node.name)
            assert known == (None if node.record.forgotten else node.host()), f"the scheduler misjudges {node.name}"
        assert core.scheduler.queue.requests.keys() == {job.id for job in core.jobs.values() if job.may_start}
        assert core.scheduler.floor.holdings.keys() == {job.id for job in core.jobs.values() if job.attempt}

    def check_new_supervisor(self, host, attempt_id, launch):
        self._check_chain(launch.job_id)
        assert attempt_id not in host.records, "an attempt got a second supervisor"
        held = {uuid for other in host.supervisors() for uuid in other.launch.gpus}
        assert held.isdisjoint(launch.gpus), f"a GPU of {host.name} belongs to two attempts"
        assert self.quarantined.isdisjoint(launch.gpus), "a job was started on a quarantined GPU"

    def check_start(self, supervisor):
        launch = supervisor.launch
        assert len(self._prepared[supervisor.id]) == launch.node_count, "a gang started before it was whole"
        for (job, number, node), other in self._started.items():
            if job != launch.job_id or (other.id == supervisor.id and node != supervisor.host.name):
                continue
            assert number != launch.attempt, "an attempt started twice"
            earlier, later = (other, supervisor) if number < launch.attempt else (supervisor, other)
            if later.alive:
                assert not (launch.spec.lease and earlier.working), "a leased attempt ran beside its retry"
        self._started[launch.job_id, launch.attempt, supervisor.host.name] = supervisor

    def check_stop(self, supervisor):
        if supervisor.working:
            assert self._had_cause(supervisor.id, supervisor.launch.job_id), "a job was stopped for no reason"

    def check_commit(self, job):
        if job.attempt:
            self._placements[job.attempt.id] = set(job.attempt.nodes)
            if job.attempt.preempted and job.attempt.id not in self._preempted:
                self._check_preemption(job)
        retried = [attempt for attempt in job.past if attempt.id not in self._preempted]
        assert len(retried) <= job.spec.retries + job.spec.fault_retries, "a job was retried too often"
        assert job.id not in self.surely_cancelled or job.state.ended or job.outcome, "a cancel was lost"
        for attempt in job.attempts:
            if attempt.ended_at == self.world.clock.now:
                hosts = [self.world.hosts[name] for name in attempt.nodes if name not in attempt.written_off]
                left = [each for host in hosts for each in host.supervisors() if each.id == attempt.id and each.working]
                assert not left, "an attempt ended while some of its gang ran on"
        if job.past and job.past[-1].ended_at == self.world.clock.now:
            self._check_retry(job.past[-1])
        if job.state.ended and job.attempt:
            self._check_result(job, job.attempt)
            self._check_budget(job, retried)
        elif job.state.ended:
            assert job.id in self.cancelled or self._let_down(job.id), "a waiting job was ended for no reason"

    def check_at_rest(self):
        world = self.world
        assert not world.database.jobs, f"jobs never ended: {list(world.database.jobs)}"
        assert world.database.ended.keys() == world.lengths.keys(), "a job was lost"
        for host in world.hosts.values():
            node = world.coordinator.core.nodes[host.name]
            assert not [*host.records, *node.observed.reports], f"an attempt was leaked on {host.name}"
            assert not [*node.record.leftovers, *node.record.cleared], f"{host.name} has orders left over"
            assert {gpu.state for gpu in node.gpus()} == {GpuState.FREE}, f"a GPU of {host.name} was leaked"

    def _check_chain(self, job_id):
        spec = self.world.specs[job_id]
        assert self.world.database.ended.keys() >= {*spec.after, *spec.after_any}, "a job overtook its predecessor"
        assert not self._let_down(job_id), "a job followed one that had not succeeded"

    def _let_down(self, job_id):
        ended = (self.world.database.ended.get(name) for name in self.world.specs[job_id].after)
        return any(job and job.state is not JobState.SUCCEEDED for job in ended)

    def _check_preemption(self, job):
        winner = job.attempt.reason.text.split()[-1]
        outranked = max(self._priorities[winner]) > min(self._priorities[job.id])
        assert job.spec.preemptible, "a job was preempted that had not allowed it"
        assert outranked or job.attempt.borrowed_from == winner, "a job was preempted for one with no right to it"
        self._preempted.add(job.attempt.id)
        self.excuse(job.attempt.id)

    def _check_budget(self, job, retried):
        if job.state is JobState.FAILED:
            assert job.attempt.id not in self._preempted, "a job failed of being preempted"
            fault = retries.is_fault(job.failure)
            spent = sum(retries.is_fault(attempt.failure) == fault for attempt in retried)
            assert spent == (job.spec.fault_retries if fault else job.spec.retries), "a job failed with retries left"

    def _check_retry(self, attempt):
        hosts = [self.world.hosts[name] for name in attempt.nodes if name not in self.declared_dead]
        alive = [each for host in hosts for each in host.supervisors() if each.id == attempt.id and each.working]
        assert len(alive) < len(attempt.nodes), "a job with no reachable worker was retried, and was not dead"

    def _check_result(self, job, attempt):
        if job.state is JobState.SUCCEEDED:
            assert self._succeeded[attempt.id] == attempt.world_size, "a job succeeded whose workers had not"
        else:
            assert self._had_cause(attempt.id, job.id), f"a job was lost for no reason: {job.reason}"
        if job.failure and job.failure.code == "worker_failed":
            assert job.exit_code in self._crashes[attempt.id], "an exit code was lost"

    def _had_cause(self, attempt_id, job_id):
        disturbed = self._placements[attempt_id] & (self.declared_dead | self.drained)
        leased = self.world.specs[job_id].lease
        return attempt_id in self._excused or job_id in self.cancelled or disturbed or leased
