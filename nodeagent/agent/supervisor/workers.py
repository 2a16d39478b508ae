"""This node's workers: starting them, signalling them, and noting how they exit."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from nodeagent.agent.assignment import Assignment
from nodeagent.agent.supervisor import family, signals, stacks, survey, terminal, torchrun
from nodeagent.agent.supervisor.logs import Log
from nodeagent.agent.supervisor.reactor import Reactor, now
from nodeagent.agent.supervisor.reporter import Reporter
from nodeagent.model.attempt import Bundle, WorkerReport
from nodeagent.model.spec import GroupSpec
from nodeagent.model.stacks import DRIVER, RANK, Stack

_STACKS_NOTICE = "\n[nodeagent: the job has stalled; its stacks follow]\n"
_HOLD_MARGIN = 2.0  # Seconds before torchrun's own timer at which it is held back.


@dataclass
class _Worker:
    group: GroupSpec
    rank: int  # Within its group.
    bundle: Bundle
    log: Log
    report: WorkerReport


class Workers:
    def __init__(
        self, assignment: Assignment, reactor: Reactor, reporter: Reporter, on_progress: Callable[[], None]
    ) -> None:
        self._assignment, self._reactor, self._reporter = assignment, reactor, reporter
        self._spec, self._on_progress = assignment.launch.spec, on_progress
        self._supervisor = os.getpid()
        self._workers: list[_Worker] = []

    @property
    def _reports(self) -> tuple[WorkerReport, ...]:
        return tuple(worker.report for worker in self._workers)

    @property
    def all_exited(self) -> bool:
        """Never, on a Ray node that has no driver."""
        return bool(self._workers) and all(report.exit_code is not None for report in self._reports)

    @property
    def keyboard(self) -> int | None:
        """Of the job's terminal, if that is on this node."""
        return self._workers[0].log.keyboard if self._workers else None

    def start(self, rank: int, bundle: Bundle, env: Mapping[str, str], log: Log, cpus: Collection[int]) -> bool:
        """Says whether it could."""
        group, span = self._spec.groups[bundle.group], self._assignment.launch.span(bundle.group)
        self._workers.append(worker := _Worker(group, rank - span.first_rank, bundle, log, WorkerReport(rank)))
        command, on_exit = group.command, partial(self._exited, worker)
        stdin = None
        if log.keyboard is not None:
            stdin, env = log.writer, {**env, **terminal.variables(self._spec.terminal)}
        try:
            pid = self._reactor.spawn(command, env, self._assignment.workdir, log.writer, on_exit, cpus, stdin=stdin)
        except OSError as error:
            exit_code, why = cannot_run(command, error)
            hint = f"python {command[0]}" if command[0].endswith(".py") else "--shell" if " " in command[0] else None
            self._note_exit(worker, exit_code, f"{self._name(worker)} {why}", hint)
            return False
        worker.report = WorkerReport(rank, pid)
        self._reporter.note(workers=self._reports)
        return True

    def warn(self, number: int) -> None:
        def send() -> None:
            for worker, roots in self._running(family.children(self._supervisor)):
                # A service that died of the warning would fail the gang just as it saves.
                signals.warn(roots, number, insist=not worker.group.service)

        self._in_fork(send)

    def save_stacks(self, on_done: Callable[[], None]) -> None:
        self._in_fork(self._save_stacks, on_done)

    def survey(self) -> Iterator[Stack]:
        """It blocks, so it is for a fork."""
        children, node = family.children(self._supervisor), self._assignment.node.name
        owned: list[survey.Owned] = []
        for worker in self._workers:
            group, report = worker.group.name if len(self._spec.groups) > 1 else None, worker.report
            owner = Stack(node, DRIVER) if self._spec.ray else Stack(node, RANK, group, worker.rank)
            if report.exit_code is None:
                owned.append(
                    (replace(owner, pid=report.pid), [each for each in children if each.session == report.pid])
                )
            else:
                owned.append((replace(owner, problem=f"it exited with code {report.exit_code}"), []))
        scratch = self._assignment.workspace.scratch
        owned += survey.actors(children, node, scratch) if self._spec.ray else ()
        return survey.survey(owned, self._assignment.code, scratch)

    def terminate(self, deadline: float) -> None:
        """Sends SIGTERM, and waits for more than the workers: a shell dies at once, while its trainer is saving."""
        if not self._workers or self.all_exited:
            return
        running = self._running(family.children(self._supervisor))
        groups = signals.terminate([root for _, roots in running for root in roots])
        groups -= signals.prompts([root for each, roots in running if each.log.keyboard for root in roots])

        def all_gone() -> bool:
            groups.intersection_update([group for group in groups if signals.signal_group(group, 0)])
            return not groups

        if deadline > now() + torchrun.TIMER:
            self._reactor.run_until(all_gone, now() + torchrun.TIMER - _HOLD_MARGIN)
            if groups:
                processes = family.walk(family.children(self._supervisor))
                self._in_fork(partial(torchrun.hold_back, (each for each in processes if each.group in groups)))
        self._reactor.run_until(all_gone, deadline)

    def _running(self, children: list[family.Process]) -> list[tuple[_Worker, list[family.Process]]]:
        """Each with its own process, and the orphans in its session."""
        running = [worker for worker in self._workers if worker.report.exit_code is None]
        return [(worker, [each for each in children if each.session == worker.report.pid]) for worker in running]

    def _save_stacks(self) -> None:
        children = family.children(self._supervisor)
        actors = list(stacks.by_actor(children)) if self._spec.ray else []
        owned, logs = list(actors), {}
        for worker, roots in self._running(children):
            if self._spec.ray:
                own = [("driver", each) for each in family.walk(roots)]
            else:
                prefix = f"{worker.group.name}-" if len(self._spec.groups) > 1 else ""
                own = [(prefix + owner, each) for owner, each in stacks.by_rank(roots, f"rank-{worker.rank}")]
            owned += own
            logs[worker.log] = dict.fromkeys(owner for owner, _ in own + actors)
        texts, node = stacks.collect(owned, self._assignment.workspace.scratch), self._assignment.node.name
        for log, owners in logs.items():  # First, since the output folder may be on the file server that hangs.
            with open(log.writer, "w", encoding="utf-8", closefd=False) as pipe:
                pipe.writelines([_STACKS_NOTICE, *(texts[owner] for owner in owners)])
        folder = self._assignment.output_dir / "stacks" / f"attempt-{self._assignment.launch.attempt}"
        folder.mkdir(parents=True, exist_ok=True)
        for owner, text in texts.items():
            (folder / f"{owner}-on-{node}.txt").write_text(text, encoding="utf-8")

    def _in_fork(self, work: Callable[[], None], on_done: Callable[[], None] = lambda: None) -> None:
        with suppress(OSError):  # A host that cannot fork must still see the attempt stopped properly.
            self._reactor.fork(work, lambda status: on_done())
            return
        on_done()

    def _name(self, worker: _Worker) -> str:
        return f"rank {worker.rank} of {worker.group.name}" if len(self._spec.groups) > 1 else f"rank {worker.rank}"

    def _exited(self, worker: _Worker, status: int) -> None:
        who = "the driver" if self._spec.ray else self._name(worker)
        self._note_exit(worker, 128 - status if status < 0 else status, f"{who} {family.describe_exit(status)}")

    def _note_exit(self, worker: _Worker, exit_code: int, message: str, hint: str | None = None) -> None:
        worker.report = replace(worker.report, exit_code=exit_code)
        if exit_code == 0 and not (self._reporter.stopping or worker.group.service):
            self._on_progress()
            self._reporter.note(
                finished=all(each.group.service or each.report.exit_code == 0 for each in self._workers)
            )
        if exit_code == 0 or self._reporter.stopping:
            self._reporter.record(workers=self._reports)
            return
        self._reporter.note(workers=self._reports)
        details = {"rank": worker.report.rank, "gpus": worker.bundle.gpus, "exit_code": exit_code, "hint": hint}
        self._reporter.fail("worker_failed", message, worker.log.tail(), **details)


def cannot_run(command: Sequence[str], error: OSError) -> tuple[int, str]:
    """The exit code, as a shell's, and why."""
    if isinstance(error, FileNotFoundError):
        return 127, f"cannot run {command[0]}: no such command"
    return 126, f"cannot run {command[0]}: {error.strerror}"
