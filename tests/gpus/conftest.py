import asyncio
from contextlib import ExitStack
from functools import partial

import pytest

from nodeagent.gpus.sampler import Sampler


@pytest.fixture
def host(nvml, monkeypatch):
    """The stand-in, as the driver that this test's samplers find."""
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    return nvml


@pytest.fixture
def run():
    """`asyncio.run`, on one loop that lasts for the whole test."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def new_sampler(run):
    with ExitStack() as stack:

        def new(simulation=None, seed="node", *, deadline=60, **options):
            sampler = Sampler(simulation, seed, deadline=deadline, **options)
            stack.callback(lambda: run(sampler.close()))
            return sampler

        yield new


class Watched:
    """A sampler that has given its first sample. Its interval never ends, so its stream yields only for a cause."""

    def __init__(self, run, new_sampler, *arguments, **options):
        self._run = run
        self._heard = asyncio.Event()
        self.xids = []
        self.sampler = new_sampler(*arguments, interval=3600, on_xid=self._hear, **options)
        self.stream = self.sampler.samples()
        self.first = self.next_sample()

    def sample(self):
        return self._run(self.sampler.sample())

    def next_sample(self):
        return self._run(asyncio.wait_for(anext(self.stream), 30))

    def codes(self):
        return [xid.code for xid in self.xids]

    def wait_for_xids(self, count):
        """Takes no sample."""
        while len(self.xids) < count:
            self._heard.clear()
            self._run(asyncio.wait_for(self._heard.wait(), 30))

    def _hear(self, xid):
        self.xids.append(xid)
        self._heard.set()


@pytest.fixture
def watch(run, new_sampler):
    return partial(Watched, run, new_sampler)


@pytest.fixture
def sample(run, new_sampler):
    """Takes the next sample of the real GPUs, or of the stand-in where the test has a `host`."""
    sampler = new_sampler()
    return lambda: run(sampler.sample())
