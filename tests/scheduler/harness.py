"""The scheduler in virtual time, with books of its own on what it was told to start and to stop."""

import math
from dataclasses import dataclass, fields, replace

from nodeagent.model.gpu import Gpu
from nodeagent.model.limits import Limits, Policy
from nodeagent.model.options import combine, read_layer
from nodeagent.model.spec import Code, GroupSpec, JobSpec
from nodeagent.scheduler.explain import Explainer
from nodeagent.scheduler.hosts import Host
from nodeagent.scheduler.request import Demand, Request
from nodeagent.scheduler.scheduler import Pause, Preempt, Scheduler
from nodeagent.scheduler.state import Start

GIB = 1 << 30
HOUR, DAY = 3600, 86_400


def host(name, gpus=8, model="NVIDIA H100 80GB HBM3", gpu_memory=80 * GIB, domain=None, **rest):
    cards = tuple(Gpu(f"{name}/{index}", index, model, gpu_memory, nvlink_domain=domain) for index in range(gpus))
    return Host(name, cards, 64_000, 512 * GIB, **rest)


def shape(**flags):
    return combine(read_layer(flags, str)).shape(["python"])


def group(name, colocate=None, **flags):
    return GroupSpec(("python",), shape(**flags), name=name, colocate=colocate)


def spec(*groups, **rest):
    return JobSpec("job", groups, Code(in_place="/code"), **rest)


@dataclass
class Run:
    bundles: tuple
    start: float
    end: float
    preempted_for: str | None = None


class Cluster:
    """A job runs to its time limit, if it has one, and a victim uses all of its grace, unless the test ends them."""

    def __init__(self, *hosts, users=None, **limits):
        self.scheduler = Scheduler(Policy(Limits(**limits), users or {}))
        self.floor, self.now = self.scheduler.floor, 1000.0
        self.requests, self.running = {}, {}  # By job id.
        self.started, self.preempted = [], []  # Job ids, in order.
        self._lengths, self._alarm = {}, math.inf
        for each in hosts:
            self.floor.set_host(each.name, each)

    @property
    def queued(self):
        return set(self.scheduler.queue.requests)

    def request(self, job, *groups, **options):
        """The options are a request's fields, and the flags of a shape."""
        own = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
        demand = own.pop("demand", None) or Demand.of(spec(*(groups or [group("main", **options)])))
        return Request(job, demand, submitted_at=self.now, arrival=len(self.requests), **own)

    def submit(self, job, *groups, runs=math.inf, **options):
        """Says whether it started at once."""
        self.requests[job], self._lengths[job] = self.request(job, *groups, **options), runs
        self.scheduler.wait(self.requests[job])
        self.settle()
        return job in self.running

    def end(self, *jobs):
        for job in jobs:
            self.scheduler.remove(job, self.now)
            if self.running.pop(job).preempted_for:
                self.scheduler.wait(self.requests[job])
        self.settle()

    def cancel(self, job):
        self.running.pop(job, None)
        self.scheduler.remove(job, self.now)
        self.settle()

    def set_priority(self, job, priority):
        self.requests[job] = request = replace(self.requests[job], priority=priority)
        if job in self.running:
            self.scheduler.hold(replace(self.floor.holdings[job], request=request), self.now)
        else:
            self.scheduler.wait(request)
        self.settle()

    def change(self, node, **changes):
        self.floor.set_host(node, replace(self.floor.hosts[node], **changes))
        self.settle()

    def disconnect(self, node, briefly=False):
        self.change(node, excuse="its agent is not connected", reachable=False, away=briefly)

    def connect(self, node):
        self.change(node, excuse=None, reachable=True, away=False)

    def advance(self, seconds):
        until = self.now + seconds
        while (due := min([self._alarm, *(run.end for run in self.running.values())])) <= until:
            self.now = due
            self.end(*[job for job, run in self.running.items() if run.end == due][:1])
        self.now = until

    def drain(self):
        """Ends the running jobs, the oldest first, until no other starts."""
        while self.running:
            self.end(next(iter(self.running)))

    def settle(self):
        self._alarm = self.now
        while self._alarm <= self.now:
            self._alarm = math.inf
            for decision in self.scheduler.decide(self.now):
                self.obey(decision)

    def obey(self, decision):
        match decision:
            case Start(job, bundles):
                assert job not in self.running
                self.running[job] = Run(bundles, self.now, self.now + min(self._lengths[job], self.requests[job].span))
                self.started.append(job)
            case Preempt(job, for_job):
                run = self.running[job]
                assert self.requests[job].preemptible
                assert run.preempted_for is None
                run.end, run.preempted_for = min(run.end, self.now + self.requests[job].grace), for_job
                self.preempted.append(job)
            case Pause(seconds):
                self._alarm = self.now + seconds

    def where(self, job):
        return [(bundle.node, bundle.gpus) for bundle in self.running[job].bundles]

    def nodes(self, job):
        return {bundle.node for bundle in self.running[job].bundles}

    def why(self, job):
        return Explainer(self.scheduler, self.now).waiting(self.requests[job])

    def forecast(self, **options):
        return Explainer(self.scheduler, self.now).forecast(self.request("new", **options))


def busy(**gpus):
    """Nodes of eight GPUs, with so many held on each by a job that is named after it and has no limit."""
    cluster = Cluster(*map(host, gpus))
    for node, count in gpus.items():
        assert not count or cluster.submit(f"on-{node}", gpus=count, on_node=node)
    return cluster
