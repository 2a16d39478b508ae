"""One try of a job on one placement. Its fields are what the database stores."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from nodeagent.model.attempt import MAX_ENDPOINTS, Bundle, Endpoint, Goal, GroupAddress, Phase, Report, Span
from nodeagent.model.net import join_address
from nodeagent.model.resolution import merged
from nodeagent.model.status import Failure, Reason
from nodeagent.model.units import counted


@dataclass
class _Tally:
    """Sums over the nodes' reports. Without them, each report of a large gang would cost a look at all the others."""

    phases: Counter[Phase] = field(default_factory=Counter)
    succeeded: int = 0  # Workers.

    def add(self, report: Report, times: int = 1) -> None:
        self.phases[report.phase] += times
        self.succeeded += times * sum(worker.exit_code == 0 for worker in report.workers)


@dataclass
class Attempt:
    id: str
    number: int
    bundles: tuple[Bundle, ...]
    master_address: str  # The first node's.
    simulated: bool = False
    goal: Goal = Goal.PREPARE
    resolution: str | None = None
    reports: dict[str, Report] = field(default_factory=dict)  # The latest from each node.
    launched: bool = False  # Whether the goal was ever JOIN or RUN. Until then, nothing of the job's has run.
    written_off: tuple[str, ...] = ()  # Nodes whose end is no longer waited for.
    finishing: bool = False  # A node's workers have exited within the job's `stall`, which is progress too.
    stalled: bool = False
    restored: bool = False  # It comes from a backup, so its nodes may know a later time limit than we do.
    borrowed_from: str | None = None  # The job whose reserved GPUs it took, until that one can start.
    placed_at: float | None = None
    prepared_at: float | None = None  # On every node, like the next.
    joined_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    reason: Reason | None = None  # Why it is stopping, or has ended.
    failure: Failure | None = None

    def __post_init__(self) -> None:
        self.launched |= self.goal in (Goal.JOIN, Goal.RUN)

    @cached_property
    def nodes(self) -> dict[str, list[Bundle]]:
        """In rank order."""
        nodes: dict[str, list[Bundle]] = {}
        for bundle in self.bundles:
            nodes.setdefault(bundle.node, []).append(bundle)
        return nodes

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """For each group."""
        groups = (list(bundles) for _, bundles in groupby(self.bundles, lambda bundle: bundle.group))
        return tuple(
            Span(own[0].index, own[0].first_rank, len(own), sum(b.workers for b in own), len({b.node for b in own}))
            for own in groups
        )

    @cached_property
    def addresses(self) -> tuple[GroupAddress, ...]:
        """For each group. Not to be asked before every node is prepared."""
        known = {each.rank: each for report in self.reports.values() for each in report.endpoints}
        return tuple(_address([known[rank] for rank in span.ranks if rank in known]) for span in self.spans)

    @cached_property
    def world_size(self) -> int:
        return sum(bundle.workers for bundle in self.bundles)

    @cached_property
    def gpu_count(self) -> int:
        return len({uuid for bundle in self.bundles for uuid in bundle.gpu_uuids})

    @property
    def preempted(self) -> bool:
        return self.reason is not None and self.reason.code == "preempted"

    @property
    def first(self) -> Report:
        return self.report_of(self.bundles[0].node)

    @property
    def driver_running(self) -> bool:
        running = self.first.phase is Phase.RUNNING and any(worker.exit_code is None for worker in self.first.workers)
        return running and self.bundles[0].node not in self.written_off

    @property
    def exited_cleanly(self) -> bool:
        return self._tally.succeeded == self.world_size

    @property
    def is_over_everywhere(self) -> bool:
        given_up = sum(not self.has_ended_on(node) for node in self.written_off)
        return self._tally.phases[Phase.ENDED] + given_up == len(self.nodes)

    @property
    def where(self) -> str:
        gpus = counted(self.gpu_count, "simulated GPU" if self.simulated else "GPU")
        return f"on {', '.join(self.nodes) if len(self.nodes) <= 4 else f'{len(self.nodes)} nodes'} with {gpus}"

    def goal_for(self, node: str, ray: bool) -> Goal:
        """Ray stays up under a driver that is stopping, so that its actors can still write a checkpoint."""
        spared = ray and self.goal is Goal.STOP and node != self.bundles[0].node and self.driver_running
        return Goal.RUN if spared and node not in self.written_off else self.goal

    def report_of(self, node: str) -> Report:
        return self.reports.get(node) or Report(self.id)

    def is_news(self, node: str, report: Report) -> bool:
        """A restarted agent knows less than we do, until its supervisor speaks."""
        if (last := self.reports.get(node)) is None or merged(self.resolution, report.resolution) != self.resolution:
            return True
        return last.phase is not Phase.ENDED and report.phase >= last.phase and self._kept(node, report) != last

    def record(self, node: str, report: Report) -> None:
        self.resolution = merged(self.resolution, report.resolution)
        kept = self._kept(node, report)
        if node in self.reports:
            self._tally.add(self.reports[node], -1)
        self._tally.add(kept)
        self.reports[node] = kept

    def all_reached(self, phase: Phase) -> bool:
        return sum(count for each, count in self._tally.phases.items() if each >= phase) == len(self.nodes)

    def has_ended_on(self, node: str) -> bool:
        return node in self.reports and self.reports[node].phase is Phase.ENDED

    def awaits(self, node: str) -> bool:
        """Whether the node may still hold something of it, and has not been written off."""
        return not self.has_ended_on(node) and node not in self.written_off

    def awaited(self) -> Iterator[str]:
        return filter(self.awaits, self.nodes)

    @cached_property
    def _tally(self) -> _Tally:
        tally = _Tally()
        for report in self.reports.values():
            tally.add(report)
        return tally

    def _kept(self, node: str, report: Report) -> Report:
        last = self.report_of(node)
        workers, finished = report.workers or last.workers, report.finished or last.finished
        return replace(report, workers=workers, finished=finished, resolution=None, log_ends=())


def _address(endpoints: list[Endpoint]) -> GroupAddress:
    if not endpoints:  # A supervisor under its job's own account can report anything.
        return GroupAddress()
    first, listed = endpoints[0], endpoints if len(endpoints) <= MAX_ENDPOINTS else []
    text = ",".join(join_address(each.address, each.port) for each in listed)
    return GroupAddress(first.address, first.port, first.master_port, text)
