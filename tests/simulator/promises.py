"""What must hold at every step, judged by what really happened on the hosts."""

from collections import defaultdict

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

    def excuse(self, attempt_id):
        self._excused.add(attempt_id)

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
        assert len(job.past) <= job.spec.retries + job.spec.fault_retries, "a job was retried too often"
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

    def check_at_rest(self):
        world = self.world
        assert not world.database.jobs, f"jobs never ended: {list(world.database.jobs)}"
        assert world.database.ended.keys() == world.lengths.keys(), "a job was lost"
        for host in world.hosts.values():
            node = world.coordinator.core.nodes[host.name]
            assert not [*host.records, *node.observed.reports], f"an attempt was leaked on {host.name}"
            assert not [*node.record.leftovers, *node.record.cleared], f"{host.name} has orders left over"
            assert {gpu.state for gpu in node.gpus()} == {GpuState.FREE}, f"a GPU of {host.name} was leaked"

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
