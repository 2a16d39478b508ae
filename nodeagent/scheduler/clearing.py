"""Supposes that running jobs end, one after another, until a waiting job fits."""

from collections.abc import Iterable
from functools import partial

from nodeagent.scheduler.floor import Floor, Outlook
from nodeagent.scheduler.hosts import Host
from nodeagent.scheduler.placement import fits
from nodeagent.scheduler.request import Demand, Holding


class Clearing:
    def __init__(self, floor: Floor, demand: Demand, outlook: Outlook) -> None:
        self.gone: dict[str, Holding] = {}
        self._demand, self._before = demand, floor.view(outlook).fork(partial(floor.free, outlook, ()))
        self._before.touch(floor.away)
        self.view = self._before.fork(partial(floor.free, outlook, self.gone))
        self._freed: dict[str, int] = {}  # GPUs, by node,
        self._short: dict[str, int] = {}  # and how many it takes for any bundle to fit there.

    def end(self, holdings: Iterable[Holding]) -> bool:
        """As many of them as it takes. Says whether the job then fits."""
        if fits(self._demand, self.view):
            return True
        freed, short, gone = self._freed, self._short, self.gone
        for holding in holdings:
            if holding.request.id in gone:
                continue
            gone[holding.request.id], changed = holding, []
            for node, part in holding.parts.items():
                if node not in freed:
                    freed[node], short[node] = 0, self._first_short(node)
                freed[node] += len(part.gpus)
                if freed[node] >= short[node]:  # Most ends free too little to be worth a closer look.
                    changed.append(node)
            if changed:
                self.view.touch(changed)
                if fits(self._demand, self.view):
                    return True
        return False

    def end_all(self, holdings: Iterable[Holding]) -> None:
        for holding in holdings:
            self.gone[holding.id] = holding
            self.view.touch(holding.parts)

    def spare(self, holding: Holding) -> None:
        """Lets it stay, if the job fits all the same."""
        del self.gone[holding.id]
        self.view.touch(holding.parts)
        if not fits(self._demand, self.view):
            self.gone[holding.id] = holding
            self.view.touch(holding.parts)

    def free_gpus(self, node: str) -> int:
        free = self._before.free(node)
        return (len(free.gpus) if free else 0) + self._freed.get(node, 0)

    def _first_short(self, node: str) -> int:
        if (free := self._before.free(node)) is None:
            return 1 << 30
        return least_gpus(self._demand, self.view.hosts[node]) - len(free.gpus)


def least_gpus(demand: Demand, host: Host) -> int:
    """Of any bundle of the demand's on the node."""
    whole = min((len(uuids) for _, uuids in host.models.values()), default=1)
    return min(whole if shape.gpus is None else shape.gpus for _, shape, _ in demand.own)
