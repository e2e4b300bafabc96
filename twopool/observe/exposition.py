"""Series in Prometheus's text format."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, core, generate_latest
from prometheus_client.registry import Collector

from twopool.observe.report import METRICS, Series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Family = core.CounterMetricFamily | core.GaugeMetricFamily | core.HistogramMetricFamily


def exposition(series: Series) -> bytes:
    """The default registry has the process's own metrics, and an embedded application's."""
    return page_of(_families(series)) + generate_latest()


def page_of(families: list[core.Metric]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(families))
    return generate_latest(registry)


@dataclass(eq=False)
class _Snapshot(Collector):
    families: list[core.Metric]

    def collect(self) -> Iterable[core.Metric]:
        return self.families


def _families(series: Series) -> list[core.Metric]:
    families = {name: _family(name) for name in METRICS}
    for key, values in series.items():
        name, *labels = key.split()
        family = families[name]
        if isinstance(family, core.HistogramMetricFamily):
            bounds = [*map(str, METRICS[name].bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(values[:-1]), strict=True))
            family.add_metric(labels, buckets, values[-1])
        else:
            family.add_metric(labels, values[0])
    return [family for family in families.values() if family.samples]


def _family(name: str) -> _Family:
    kinds: dict[str, type[_Family]] = {
        "counter": core.CounterMetricFamily,
        "gauge": core.GaugeMetricFamily,
        "histogram": core.HistogramMetricFamily,
    }
    metric = METRICS[name]
    return kinds[metric.type](f"twopool_{name}", metric.help, labels=metric.labels)
