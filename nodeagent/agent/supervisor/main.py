"""Two processes. The inner one does the work; the outer one is there to end the attempt should the inner be killed."""

import os
import signal
import sys
from contextlib import suppress

from nodeagent.agent.assignment import BEGUN_FILE, KILLED, RESULT_FILE, Assignment
from nodeagent.agent.leases import Leases
from nodeagent.agent.supervisor import ending, family
from nodeagent.agent.supervisor.attempt import Supervisor
from nodeagent.agent.supervisor.confinement import Confinement
from nodeagent.agent.supervisor.limits import Lease
from nodeagent.agent.supervisor.reactor import Reactor
from nodeagent.agent.supervisor.reporter import Reporter
from nodeagent.model import codec
from nodeagent.model.attempt import Phase, Report


def supervise(confinement: Confinement, listener_fd: int, door_fd: int, snapshot_fd: int | None = None) -> None:
    """`listener_fd` is the socket that the agent, and any later one, connects to. Visits come to `door_fd`."""
    try:
        assignment = codec.loads(Assignment, sys.stdin.buffer.read())
    except ValueError:
        return  # The agent died while it wrote. The next one sees that nothing has begun.
    (assignment.record / BEGUN_FILE).touch()
    launch = assignment.launch
    report = Report(assignment.attempt_id, gpu_uuids=tuple(launch.gpus), job_id=launch.job_id, user=launch.user)
    leases = Leases()  # Opened before the fork, so that either process alone keeps the GPUs locked.
    guard_gone, guard_alive = os.pipe()
    family.adopt_orphans()
    if (inner := os.fork()) == 0:
        os.close(guard_alive)
        Supervisor(assignment, report, leases, confinement, listener_fd, door_fd, snapshot_fd, guard_gone).run()
        return
    os.close(door_fd)
    if snapshot_fd is not None:
        os.close(snapshot_fd)
    signal.signal(signal.SIGTERM, lambda number, frame: os.write(guard_alive, b"!"))
    if status := os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1]):
        with suppress(OSError, ValueError):
            report = codec.loads(Report, (assignment.record / RESULT_FILE).read_text())
        _take_over(assignment, report, leases, listener_fd, status)


def _take_over(assignment: Assignment, report: Report, leases: Leases, listener_fd: int, status: int) -> None:
    """There is no grace: the logs' pipes went with the inner process, so a worker's next line would end it anyway."""
    reactor = Reactor(on_terminate=lambda: None)
    reporter = Reporter(assignment, reactor, listener_fd, report, on_order=lambda order: None)
    if report.phase is Phase.ENDED:
        ending.outlast(reactor, leases)
        return
    succeeded = report.workers and all(worker.exit_code == 0 for worker in report.workers)
    if not (report.failure or succeeded):
        reporter.fail(*(Lease.expiry(assignment.launch.spec) if status == -Lease.BACKSTOP else KILLED))
    ending.conclude(assignment, reactor, reporter, leases, ending.kill_all(reactor, assignment.node.kill_timeout))
