"""Made-up time, and the one source of chance."""

import heapq
import itertools
import random


class Clock:
    def __init__(self, seed, trace=None):
        self.now, self.random, self.trace = 1000.0, random.Random(seed), trace
        self._agenda, self._order = [], itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + max(seconds, 0), next(self._order), action, arguments))

    def within(self, seconds, action, *arguments):
        self.after(self.random.random() * seconds, action, *arguments)

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, *what):
        if self.trace:
            self.trace(" ".join([f"{self.now:9.3f}", *map(str, what)]))

    def steps(self, until):
        """Takes one step each time that it is iterated. It ends early when nothing is left to do."""
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
            yield


class Process:
    """What it has planned dies with it."""

    def __init__(self, clock):
        self.clock, self.alive = clock, True

    def after(self, seconds, action, *arguments):
        self.clock.after(seconds, lambda: self.alive and action(*arguments))

    def within(self, seconds, action, *arguments):
        self.after(self.clock.random.random() * seconds, action, *arguments)
