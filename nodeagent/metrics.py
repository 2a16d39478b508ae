"""What the daemons' metrics share. Each scrape is made afresh from their state, so no series outlives its subject.

A released metric keeps its name and its labels for good: dashboards and alerts depend on them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

Labels = Mapping[str, str]
Series = Iterable[tuple[Labels, float | None]]  # One whose value is None is left out.


def gauge(name: str, description: str, series: Series) -> Metric:
    return _family("gauge", name, description, series)


def counter(name: str, description: str, series: Series) -> Metric:
    """`name` ends in `_total`."""
    return _family("counter", name, description, series)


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
