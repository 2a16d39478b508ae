"""What is free on every node under one assumption, worked out again only for the nodes that have changed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from nodeagent.model.spec import Shape
from nodeagent.scheduler.hosts import Host, Resources, capacity

Look = Callable[[Host], Resources | None]  # None for a node that takes no work.


@dataclass
class Offers:
    """How many bundles of one shape fit."""

    nodes: dict[str, dict[str, int]] = field(default_factory=dict)  # By GPU model, then by node. None is 0.
    totals: Counter[str] = field(default_factory=Counter)  # By GPU model.
    seen: int = 0  # The view's last change that is counted.
    used: bool = True

    def hold(self, bundles: int) -> bool:
        return max(self.totals.values(), default=0) >= bundles

    def names(self) -> set[str]:
        return set[str]().union(*self.nodes.values())


class View:
    def __init__(self, hosts: Mapping[str, Host], look: Look, parent: "View | None" = None) -> None:
        self.hosts, self._look, self._parent = hosts, look, parent
        self._free: dict[str, Resources | None] = {}
        self._offers: dict[Shape, Offers] = {}
        self._changed: dict[str, int] = {}  # The number of each node's last change, in that order.
        self._changes, self._kept = 0, 32

    def fork(self, look: Look) -> "View":
        """A short-lived view that is like this one but for the nodes that it is told to `touch`."""
        return View(self.hosts, look, self)

    def touch(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self._changes += 1
            self._free.pop(node, None)
            self._changed.pop(node, None)
            self._changed[node] = self._changes

    def free(self, node: str) -> Resources | None:
        if node not in self._free:
            if self._parent and node not in self._changed:
                return self._parent.free(node)
            self._free[node] = self._look(self.hosts[node]) if node in self.hosts else None
        return self._free[node]

    def offers(self, bundle: Shape) -> Offers:
        if (offers := self._offers.get(bundle)) is None:
            offers = self._offers[bundle] = self._first_offers(bundle)
        if offers.seen != self._changes:
            for node in reversed(self._changed):
                if self._changed[node] <= offers.seen:
                    break
                self._count(offers, bundle, node)
        offers.seen, offers.used = self._changes, True
        return offers

    def tidy(self) -> None:
        """Once there are many, forgets the shapes that nobody has asked about since the last time."""
        if len(self._offers) > 2 * self._kept:
            self._offers = {bundle: offers for bundle, offers in self._offers.items() if offers.used}
            self._kept = max(len(self._offers), 32) * 3 // 4
            for offers in self._offers.values():
                offers.used = False

    def _first_offers(self, bundle: Shape) -> Offers:
        if self._parent:
            theirs = self._parent.offers(bundle)
            return Offers({model: nodes.copy() for model, nodes in theirs.nodes.items()}, theirs.totals.copy())
        offers = Offers(seen=self._changes)
        for node in self.hosts:
            self._count(offers, bundle, node)
        return offers

    def _count(self, offers: Offers, bundle: Shape, node: str) -> None:
        for model, nodes in offers.nodes.items():
            if node in nodes:
                offers.totals[model] -= nodes.pop(node)
        if (free := self.free(node)) is not None:
            for model, count in capacity(bundle, self.hosts[node], free):
                offers.nodes.setdefault(model, {})[node] = count
                offers.totals[model] += count
