"""Readings in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

from outlast_observability.metrics import By, Readings

CONTENT_TYPE = CONTENT_TYPE_LATEST


class Definition(NamedTuple):
    name: str
    kind: str
    labels: tuple[str, ...]
    description: str


@cache
def definitions(table: type[Readings]) -> dict[str, Definition]:
    """By field."""
    return {
        field: Definition(
            name=table.prefix + field,
            kind="counter" if field.endswith("_total") else "gauge",
            labels=next((each.labels for each in info.metadata if isinstance(each, By)), ()),
            description=" ".join((info.description or "").split()),
        )
        for field, info in table.model_fields.items()
    }


def render(readings: Iterable[Readings], labels: Mapping[str, str] = {}) -> bytes:
    """`labels` go on every series."""
    return generate_latest(_Collector(readings, labels))


@dataclass(frozen=True)
class _Collector:
    readings: Iterable[Readings]
    labels: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        for table in self.readings:
            for field, value in table:
                if value is not None:
                    series = value if isinstance(value, dict) else {(): value}
                    yield self._family(definitions(type(table))[field], series)

    def _family(self, metric: Definition, series: Mapping[str | tuple[str, ...], float]) -> Metric:
        family = Metric(metric.name.removesuffix("_total"), metric.description, metric.kind)
        for key, number in series.items():
            own = zip(metric.labels, (key,) if isinstance(key, str) else key, strict=True)
            family.add_sample(metric.name, {**self.labels, **dict(own)}, number)
        return family
