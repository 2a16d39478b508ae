"""One attempt on one node, from its leases to its result."""

import os
import resource
import signal
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from nodeagent.agent.assignment import KILLED, Assignment
from nodeagent.agent.leases import Leases
from nodeagent.agent.supervisor import affinity, ending, endpoints, family, prepare, provision, ray_node, variables
from nodeagent.agent.supervisor.confinement import Confinement
from nodeagent.agent.supervisor.door import Door, Setting
from nodeagent.agent.supervisor.limits import Lease, Silence, TimeLimit
from nodeagent.agent.supervisor.logs import Log
from nodeagent.agent.supervisor.reactor import Lines, Reactor, now
from nodeagent.agent.supervisor.reporter import Reporter
from nodeagent.agent.supervisor.workers import Workers
from nodeagent.errors import NodeagentError
from nodeagent.home import private_folder
from nodeagent.model import codec
from nodeagent.model.attempt import SETUP_LOG, Bundle, Goal, Order, Phase, Report
from nodeagent.model.net import join_address
from nodeagent.model.resolution import by_group, merged
from nodeagent.model.spec import Terminal
from nodeagent.raynode import ray_temp_dir

_STACKS_PATIENCE = 4.0

_Start = tuple[int, Bundle, Mapping[str, str], set[int]]  # A worker's rank, bundle, variables and CPUs.


class _Stopped(Exception):
    """The attempt has been told to stop, or has failed."""


class Supervisor:
    def __init__(
        self,
        assignment: Assignment,
        report: Report,
        leases: Leases,
        confinement: Confinement,
        listener_fd: int,
        door_fd: int,
        snapshot_fd: int | None,
        guard_gone: int,
    ) -> None:
        family.adopt_orphans()
        self._assignment, self._launch, self._leases = assignment, assignment.launch, leases
        self._order = Order(assignment.attempt_id, Goal.PREPARE)
        self._confinement, self._snapshot_fd = confinement, snapshot_fd
        self._logs: list[Log] = []
        self._ray_daemons: set[int] = set()  # Those that the node cannot do without, while they live.
        self._stacks_asked = self._saving_stacks = False

        spec = self._launch.spec
        self._reactor = reactor = Reactor(self._on_killed, before_exec=confinement.enter if confinement else None)
        self._reporter = reporter = Reporter(assignment, reactor, listener_fd, report, self._on_order)
        self._silence = Silence(reactor, reporter, spec.stall, assignment.workspace.progress)
        self._workers = Workers(assignment, reactor, reporter, self._silence.on_output)
        self._door = Door(assignment, reactor, self._workers, door_fd)
        self._time_limit = TimeLimit(reactor, reporter, spec.warning, self._workers.warn)
        self._lease = Lease(reactor, reporter, spec)
        self._end_with(guard_gone, self._on_killed)

    def run(self) -> None:
        try:
            self._attempt()
        except _Stopped:
            pass
        except (OSError, NodeagentError) as error:
            self._reporter.fail("supervisor_failed", f"the attempt cannot run: {error}")
        self._stop()
        self._lease.end()
        unkillable = ending.kill_all(self._reactor, self._assignment.node.kill_timeout)
        for log in self._logs:
            log.drain()
        ending.conclude(self._assignment, self._reactor, self._reporter, self._leases, unkillable)

    def _attempt(self) -> None:
        if agent := self._assignment.ends_with:
            on_end = partial(self._reporter.fail, "stopped_by_agent", "the agent has ended")
            self._end_with(os.pidfd_open(agent), on_end)
        _raise_limits()
        ports = self._take_leases()
        prepared = self._prepare()
        if self._launch.is_prefetch:
            self._reporter.update(venv_built=prepared.venv_built)
            return
        own_head = prepared.ray if self._launch.is_head else None
        self._reporter.update(
            phase=Phase.PREPARED,
            progress=None,
            port=ports[0] if self._launch.is_first and not self._launch.spans else None,
            endpoints=endpoints.hand_out(self._assignment, ports) if self._launch.spans else (),
            dashboard_port=ray_node.dashboard_port(own_head, ports) if own_head else None,
            versions=prepared.ray.versions if prepared.ray else None,
            venv_built=prepared.venv_built,
            output_dir=str(self._assignment.output_dir),
        )
        self._until(lambda: self._order.goal > Goal.PREPARE)
        self._reporter.note(resolution=None)
        if prepared.ray:
            self._run_on_ray(prepared.ray, prepared.envs[0], ports)
        else:
            self._run_processes(dict(zip(self._launch.groups, prepared.envs, strict=True)))

    def _take_leases(self) -> list[int]:
        for uuid, index in self._launch.gpus.items():
            if not self._leases.take_gpu(uuid):
                self._reporter.note(declined=f"another fleet or run on the host holds GPU {index}")
                raise _Stopped
        launch, pool = self._launch, self._assignment.node.ports
        if launch.spec.ray and launch.bundles:
            count = ray_node.port_count(launch.is_head)
        else:
            count = endpoints.port_count(launch) if launch.spans else int(launch.is_first)
        ports = self._leases.take_ports(count, (pool[0], pool[1]))
        if len(ports) < count:
            message = f"the job needs {count} ports, and {len(ports)} of {pool[0]}-{pool[1]} are free"
            self._reporter.fail("no_ports", message, hint="a wider `ports` under [agent] in the node's config")
            raise _Stopped
        return ports

    def _prepare(self) -> prepare.Prepared:
        workspace, reporter = self._assignment.workspace, self._reporter
        for folder in (workspace.logs, workspace.scratch):
            folder.mkdir(parents=True)
        log = self._log(workspace.log(SETUP_LOG), reporter.on_output)
        if warning := self._assignment.node.warning:
            log.write(f"warning: {warning}\n".encode())
        ours, awaited = provision.unlocked(self._launch)
        if ours and not awaited <= by_group(self._order.resolution).keys():
            self._run_preparer(log)  # It only resolves: the node that we wait for may be waiting for us.
        self._until(lambda: awaited <= by_group(self._order.resolution).keys())
        return self._run_preparer(log)

    def _run_preparer(self, log: Log) -> prepare.Prepared:
        reporter = self._reporter
        results: list[prepare.Prepared] = []

        def on_update(line: bytes) -> None:
            update = codec.loads(prepare.Update, line)
            if update.prepared:
                results.append(update.prepared)
            elif failure := update.failure:
                output = log.tail() if failure.code == "setup_failed" else ""
                reporter.fail(failure.code, failure.message, output, exit_code=failure.exit_code, hint=failure.hint)
            else:
                reporter.update(progress=update.progress, resolution=update.resolution or reporter.report.resolution)

        snapshot_fd, self._snapshot_fd = self._snapshot_fd, None
        resolution = merged(self._order.resolution, reporter.report.resolution)
        pipe = prepare.fork(self._reactor, self._assignment, self._confinement, snapshot_fd, resolution, log.writer)
        updates = Lines(self._reactor, pipe, on_update)
        self._until(lambda: results or not updates.open)
        if not results:
            reporter.fail("preparer_died", "the process that prepares the job died", hint="the agent's log may say why")
            raise _Stopped
        log.drain()
        return results[0]

    def _run_processes(self, envs: Mapping[int, Mapping[str, str]]) -> None:
        """`envs` is by group."""
        assignment, order = self._assignment, self._order
        own = {endpoint.rank: endpoint for endpoint in self._reporter.report.endpoints}

        def worker(rank: int, bundle: Bundle) -> _Start:
            env = {**envs[bundle.group], **variables.for_rank(assignment, bundle, rank, order, own.get(rank))}
            return rank, bundle, env, affinity.for_worker(assignment, bundle, rank, env)

        self._run_workers(worker(rank, bundle) for bundle in self._launch.bundles for rank in bundle.ranks)

    def _run_on_ray(self, ray: ray_node.InstalledRay, node_env: Mapping[str, str], ports: list[int]) -> None:
        assignment, launch = self._assignment, self._launch
        assert self._order.master_address is not None and self._order.master_port is not None
        head = launch.spec.outside_head or join_address(self._order.master_address, self._order.master_port)
        env = {**node_env, **variables.pinned(assignment, launch.bundles)}
        env |= ray_node.cluster_variables(assignment, ray, head)
        private_folder(ray_temp_dir(assignment.attempt_id))

        log = self._log(assignment.workspace.root / "ray-start.log", lambda: None)
        command = ray_node.start_command(assignment, ray, head, ports)
        exits: list[int] = []
        start_env = ray_node.start_variables(assignment, ports) | env | variables.deadline(self._order.time_limit)
        cpus = affinity.near(assignment, list(launch.gpus), env)
        self._reactor.spawn(command, start_env, assignment.workdir, log.writer, exits.append, cpus)
        self._until(lambda: exits)
        # `ray start` has exited, so its daemons are our children now, and their deaths reach us as any other.
        vital = {each.pid: each.name for each in family.children(os.getpid()) if each.name in ray_node.VITAL_PROCESSES}
        if exits[0] != 0 or "raylet" not in vital.values():
            message, hint = ray_node.explain(output := log.tail(), head)
            self._reporter.fail("ray_failed", message, "" if hint else output, hint=hint)
            raise _Stopped
        self._ray_daemons.update(vital)
        for pid, name in vital.items():
            self._reactor.watch_child(pid, partial(self._on_ray_died, pid, name))
        self._reporter.update(phase=Phase.JOINED)

        self._until(lambda: self._order.goal is Goal.RUN)
        self._door.settings[None] = Setting(env, cpus)
        for bundle in launch.bundles:
            near = affinity.near(assignment, bundle.gpu_uuids, env)
            self._door.settings[bundle.index] = Setting(env | variables.pinned(assignment, [bundle]), near)
        self._run_workers([(0, launch.bundles[0], env, cpus)] if launch.bundles[0].workers else [])

    def _run_workers(self, workers: Iterable[_Start]) -> None:
        spec, deadline = self._launch.spec, variables.deadline(self._order.time_limit)
        if self._launch.is_first or not spec.ray:  # Ray's other nodes stay up under the driver.
            self._time_limit.start()
        for rank, bundle, env, cpus in workers:
            self._until(lambda: now() < self._lease.until)  # One that has passed fails the attempt at once.
            # A server's chatter says nothing of whether the work goes on.
            is_service = spec.groups[bundle.group].service
            on_output = self._reporter.on_output if is_service else self._on_worker_output
            log = self._log(self._assignment.workspace.log(str(rank)), on_output, spec.terminal if rank == 0 else None)
            setting = self._door.settings[None if spec.ray else rank] = Setting({**env, **deadline}, cpus)
            if not self._workers.start(rank, bundle, setting.env, log, cpus):
                raise _Stopped
        self._silence.start()
        self._reporter.record(phase=Phase.RUNNING)
        self._door.open()
        # A shell with no terminal exits at once. Its node is kept for as long as the person at the terminal stays.
        kept = spec.terminal is not None and not self._launch.is_first
        self._until(lambda: self._workers.all_exited and not kept)

    def _stop(self) -> None:
        """The stacks if they were asked for, SIGTERM, and the grace period."""
        reactor, spec = self._reactor, self._launch.spec
        self._reporter.stopping = True
        reactor.run_until(lambda: not self._saving_stacks, min(now() + _STACKS_PATIENCE, self._lease.until))
        deadline = self._lease.grace_end(now())
        self._workers.terminate(deadline)
        if spec.outside_head:  # That cluster lives on, and must hear that this node is leaving.
            for pid in self._ray_daemons:
                os.kill(pid, signal.SIGTERM)
            reactor.run_until(lambda: not self._ray_daemons, deadline)
        elif now() >= self._lease.until and not (self._launch.is_first or spec.cluster):
            # The driver's lease has most likely run out as well, and its checkpoint may need the actors here.
            reactor.run_until(lambda: not self._ray_daemons or self._order.goal is Goal.STOP, deadline)

    def _on_order(self, order: Order) -> None:
        self._lease.renew(order.lease_until)
        if order.save_stacks and not (self._stacks_asked or self._reporter.stopping):
            self._stacks_asked = self._saving_stacks = True
            self._workers.save_stacks(self._on_stacks_saved)
        if order.goal >= self._order.goal:
            self._order = order
            self._reporter.stopping |= order.goal is Goal.STOP
            self._time_limit.set(order.time_limit)

    def _on_stacks_saved(self) -> None:
        self._saving_stacks = False

    def _on_worker_output(self) -> None:
        self._reporter.on_output()
        self._silence.on_output()

    def _on_ray_died(self, pid: int, name: str, status: int) -> None:
        self._ray_daemons.discard(pid)
        which = "head" if self._launch.is_head else "node"
        self._reporter.fail(f"{which}_died", f"the Ray {which} died: its {name} {family.describe_exit(status)}")

    def _on_killed(self) -> None:
        self._reporter.fail(*KILLED)

    def _end_with(self, descriptor: int, on_end: Callable[[], None]) -> None:
        def once() -> None:
            self._reactor.unwatch(descriptor)
            on_end()

        self._reactor.watch(descriptor, once)

    def _until(self, condition: Callable[[], object]) -> None:
        self._reactor.run_until(lambda: self._reporter.stopping or condition())
        if self._reporter.stopping:
            raise _Stopped

    def _log(self, path: Path, on_output: Callable[[], None], screen: Terminal | None = None) -> Log:
        self._logs.append(Log(self._reactor, path, self._assignment.node.max_log_size, on_output, screen))
        return self._logs[-1]


def _raise_limits() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)  # InfiniBand pins the memory that it sends from.
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Not the billion that some hosts allow: programs that close every possible descriptor would take minutes.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))
