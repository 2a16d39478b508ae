"""What the daemons' metrics share. Each scrape is made afresh from their state, so no series outlives its subject.

A released metric keeps its name and its labels for good: dashboards and alerts depend on them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Histogram, Metric, generate_latest

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
START_UP_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 1800)  # From a cache hit to a long build.

Labels = Mapping[str, str]
Series = Iterable[tuple[Labels, float | None]]  # One whose value is None is left out.


def gauge(name: str, description: str, series: Series) -> Metric:
    return _family("gauge", name, description, series)


def counter(name: str, description: str, series: Series) -> Metric:
    """`name` ends in `_total`."""
    return _family("counter", name, description, series)


class Durations:
    """A histogram of seconds. Its series are all named at the start, so they are bounded, and there at 0."""

    def __init__(self, name: str, description: str, buckets: Sequence[float], series: Sequence[Labels] = ({},)) -> None:
        self._whole = whole = Histogram(name, description, list(series[0]), registry=None, buckets=buckets)
        self._parts = {frozenset(labels.items()): whole.labels(**labels) if labels else whole for labels in series}

    def observe(self, seconds: float, **labels: str) -> None:
        self._parts[frozenset(labels.items())].observe(max(seconds, 0.0))  # The clock may have been set back.

    def family(self) -> Metric:
        [family] = self._whole.collect()
        family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return family


def render(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Scrape(families))


@dataclass(frozen=True)
class _Scrape:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return (family for family in self.families if family.samples)


def _family(kind: str, name: str, description: str, series: Series) -> Metric:
    family = Metric(name.removesuffix("_total"), description, kind)
    for labels, value in series:
        if value is not None:
            family.add_sample(name, dict(labels), value)
    return family
