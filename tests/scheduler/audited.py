"""A cluster that checks the scheduler's promises after every event."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from nodeagent.scheduler.floor import Floor, Outlook
from nodeagent.scheduler.placement import fits
from nodeagent.scheduler.state import ANYWHERE, UNRESERVED, Start
from tests.scheduler.harness import Cluster


@dataclass
class Promise:
    """Made to the job with the reservation."""

    job: str
    latest_start: float
    in_the_way: list  # The runs on its nodes, when it got them.
    last_limit: float  # Of those.


class Audited(Cluster):
    def __init__(self, *hosts, **limits):
        super().__init__(*hosts, **limits)
        self._promise, self._claims = None, {}

    def change(self, node, **changes):
        self._promise, self._claims = None, {}
        super().change(node, **changes)

    def set_priority(self, job, priority):
        self._promise, self._claims = None, {}
        super().set_priority(job, priority)

    def obey(self, decision):
        super().obey(decision)
        if isinstance(decision, Start):
            self._check_placement(self.requests[decision.job_id].demand, decision.bundles)

    def settle(self):
        started, claims = len(self.started), set(self.floor.claims)
        super().settle()
        fresh = self._fresh_floor()
        self._check_bookings()
        self._check_views(fresh)
        if not self.floor.away:  # Plans wait for such a node, however long it takes.
            self._check_reservation([*self.started[started:], *self.floor.claims.keys() - claims])
            self._check_claims()
        for job in self.queued:
            preempting = job in self.floor.claims and self.floor.claims[job].preempts
            if not (preempting or self.is_limited(job)):
                assert not fits(self.requests[job].demand, fresh.view(UNRESERVED)), f"{job} waits beside free room"
            assert self.why(job).reason.text

    def is_limited(self, job):
        """By its array, or by a quota that all its user's jobs together are over."""
        request, live = self.requests[job], [self.requests[each] for each in (*self.running, *self.queued)]
        quota = self.scheduler.policy.limits(request.user).gpu_quota
        wanted = sum(self.floor.size(each.demand) for each in live if each.user == request.user)
        served = {*self.running, *self.floor.claims, *filter(self.floor.is_reserved_for, self.queued)} - {job}
        siblings = sum(self.requests[each].array == request.array for each in served)
        return (quota is not None and wanted > quota) or (request.array and siblings >= request.max_running)

    def _check_placement(self, demand, bundles):
        for number, shape in enumerate(demand.shapes):
            own = [bundle for bundle in bundles if bundle.group == number]
            assert len(own) == shape.bundles
            assert not shape.spread or len({bundle.node for bundle in own}) == shape.bundles
            assert len({self.floor.hosts[each.node].gpus[index].model for each in own for index in each.gpus}) <= 1
            for bundle in own:
                host = self.floor.hosts[bundle.node]
                assert len(bundle.gpus) == (len(host.gpus) if shape.gpus is None else shape.gpus)
                assert shape.millicpus in (None, bundle.millicpus)
                assert shape.memory_bytes in (None, bundle.memory_bytes)
                assert not host.excuse, "a node that takes no work got some"
                assert host.out.keys().isdisjoint(bundle.gpu_uuids), "a GPU that is out was handed out"

    def _check_bookings(self):
        held = [(self.requests[job], bundle) for job, run in self.running.items() for bundle in run.bundles]
        uuids = Counter(uuid for _, bundle in held for uuid in bundle.gpu_uuids)
        assert set(uuids.values()) <= {1}, "a GPU is overbooked"
        for host in self.floor.hosts.values():
            here = [bundle for _, bundle in held if bundle.node == host.name]
            assert sum(bundle.millicpus for bundle in here) <= host.millicpus, "CPUs are overbooked"
            assert sum(bundle.memory_bytes for bundle in here) <= host.memory_bytes, "memory is overbooked"
        for user, gpus in Counter(request.user for request, bundle in held for _ in bundle.gpus).items():
            quota = self.scheduler.policy.limits(user).gpu_quota
            assert quota is None or gpus <= quota, "a quota is overbooked"
        members = Counter((each.array, each.max_running) for each in map(self.requests.get, self.running) if each.array)
        assert all(count <= most for (_, most), count in members.items()), "an array is overbooked"

    def _check_views(self, fresh):
        bundles = {bundle for job in self.queued for _, _, bundle in self.requests[job].demand.own}
        views = [(self.floor.idle, fresh.idle), (self.floor.whole, fresh.whole)]
        views += [(self.floor.view(each), fresh.view(each)) for each in (UNRESERVED, ANYWHERE, Outlook(True, 1))]
        for kept, built in views:
            assert _contents(kept, bundles) == _contents(built, bundles), "a view is stale"

    def _check_reservation(self, winners):
        if (promise := self._promise) and promise.job in (*self.queued, *self.running):
            successor = [self.floor.reservation.request.id] if self.floor.reservation else []
            if any(self._may_pass(job, promise.job) for job in winners + successor):
                promise = None
            else:
                self._check_promise(promise)
        if (kept := self.floor.reservation) is None or kept.awaited & self.floor.claims.keys():
            self._promise = None
            return
        job = kept.request.id
        if not promise or promise.job != job:
            runs = {other: run for other, run in self.running.items() if self.nodes(other) & kept.needs.keys()}
            limits = (run.start + self.requests[other].span for other, run in runs.items())
            ends = (run.end for run in runs.values() if run.preempted_for)
            promise = Promise(job, math.inf, list(runs.values()), max([0, *filter(math.isfinite, limits), *ends]))
        self._promise = replace(promise, latest_start=min(promise.latest_start, self.why(job).latest_start or math.inf))

    def _check_promise(self, promise):
        job = promise.job
        start = self.why(job).latest_start if job in self.floor.claims else None
        assert (start or self.now) <= promise.latest_start, f"{job} was delayed past its latest start"
        if job in self.running or job in self.floor.claims:
            return
        assert self.floor.is_reserved_for(job), f"{job} lost its reservation"
        if self.now > promise.last_limit:
            stays = any(run is each for run in self.running.values() for each in promise.in_the_way)
            assert stays, f"{job} was delayed by a job that came later"

    def _check_claims(self):
        for job, victims in self._claims.items():
            stays = any(run is each for run in self.running.values() for each in victims)
            assert stays or job not in self.queued, f"{job} preempted others, and did not start"
        self._claims = {
            job: [self.running[victim] for victim in claim.awaited if victim in self.running]
            for job, claim in self.floor.claims.items()
        }

    def _may_pass(self, job, holder):
        """Whether it could be ahead in the order, and either more urgent or at least as large."""
        one, other = self.requests[job], self.requests[holder]
        if job == holder or one.priority != other.priority:
            return one.priority > other.priority
        ahead = one.user != other.user or one.arrival < other.arrival or one.span < other.span
        return ahead and self.floor.size(one.demand) >= self.floor.size(other.demand)

    def _fresh_floor(self):
        fresh = Floor()
        for name, host in self.floor.hosts.items():
            fresh.set_host(name, host)
        for holding in self.floor.holdings.values():
            fresh.hold(holding)
        for claim in self.floor.claims.values():
            fresh.claim(claim)
        fresh.reserve(self.floor.reservation)
        return fresh


def _contents(view, bundles):
    offers = {bundle: view.offers(bundle) for bundle in bundles}
    counts = {key: ({m: nodes for m, nodes in o.nodes.items() if nodes}, +o.totals) for key, o in offers.items()}
    return {node: view.free(node) for node in view.hosts}, counts
