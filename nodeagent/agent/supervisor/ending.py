"""The end of an attempt: kill what is left, tidy up, and give the result. Either supervisor process may do it."""

import json
import os
import shutil
import signal
import time
from contextlib import suppress

from nodeagent.agent.assignment import Assignment
from nodeagent.agent.leases import Leases
from nodeagent.agent.supervisor import code, family, prepare
from nodeagent.agent.supervisor.reactor import NEVER, Reactor, now
from nodeagent.agent.supervisor.reporter import Reporter
from nodeagent.raynode import ray_temp_dir

_RAY_FAILURES = ("ray_failed", "head_died", "node_died")


def kill_all(reactor: Reactor, timeout: float = NEVER) -> str | None:
    """Returns once no descendant is left or, after `timeout`, with a sentence about those that are."""
    left: list[family.Process] = []

    def all_gone() -> bool:
        left[:] = _kill_descendants() if reactor.reap() else []
        return not reactor.reap()

    reactor.run_until(all_gone, now() + timeout)
    survivors = {each.pid: each.name for each in left if not each.zombie}
    return family.describe_survivors(survivors, timeout) if survivors and reactor.reap() else None


def conclude(
    assignment: Assignment, reactor: Reactor, reporter: Reporter, leases: Leases, unkillable: str | None
) -> None:
    written = _written_files(assignment)
    if (failure := reporter.report.failure) and failure.code in _RAY_FAILURES:
        with suppress(OSError):
            logs = ray_temp_dir(assignment.attempt_id) / "session_latest" / "logs"
            shutil.copytree(logs, assignment.output_dir / "ray-logs" / assignment.node.name, dirs_exist_ok=True)
    workspace = assignment.workspace
    shutil.rmtree(workspace.root if assignment.launch.is_prefetch else workspace.scratch, ignore_errors=True)
    shutil.rmtree(ray_temp_dir(assignment.attempt_id), ignore_errors=True)
    if not unkillable:
        leases.release()
    reporter.finish(
        unkillable=unkillable,
        kept_until=time.time() + assignment.node.keep_files,
        written_files=tuple(written[:10]),
        written_count=len(written),
    )
    if unkillable:
        outlast(reactor, leases)


def outlast(reactor: Reactor, leases: Leases) -> None:
    """What cannot be killed may still be using the GPUs, so they stay locked for as long as it lives."""
    kill_all(reactor)
    leases.release()


def _kill_descendants() -> list[family.Process]:
    """All generations at once: a parent that is stuck would otherwise shield its children."""
    descendants = list(family.walk(family.children(os.getpid())))
    for process in descendants:
        process.send(signal.SIGKILL)
    return descendants


def _written_files(assignment: Assignment) -> list[str]:
    with suppress(OSError, ValueError):
        before = json.loads((assignment.workspace.scratch / prepare.LISTING_FILE).read_text())
        return code.written(assignment.code, before, assignment.workdir)
    return []
