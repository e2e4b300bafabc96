"""The application's own Prometheus metrics, from all its handler processes, as one page."""

import re
import threading
from collections.abc import Iterable, Mapping

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from twopool.observe.exposition import page_of

_SUMMED = ("counter", "histogram", "summary")
# The library's own, which the main process has too.
_BUILT_IN = re.compile(
    r"python_(info|gc_\w+)|process_((virtual|resident)_memory_bytes|(cpu|start_time)_seconds"
    r"|(open|max)_fds)"
)

_Key = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels
_Families = dict[str, tuple[Metric, dict[_Key, float]]]


class MergedMetrics:
    """Counts are summed, and outlast their process. A gauge gains the label `process`."""

    def __init__(self) -> None:
        self._past: _Families = {}
        self._lock = threading.Lock()

    def page(self, ended: Iterable[bytes], pages: Mapping[str, bytes]) -> bytes:
        with self._lock:
            for page in ended:
                _add(self._past, page, None)
            families = {name: (each, dict(values)) for name, (each, values) in self._past.items()}
        for process, page in pages.items():
            _add(families, page, process)
        return page_of([_family(*each) for each in families.values()])


def _add(families: _Families, page: bytes, process: str | None) -> None:
    for family in text_string_to_metric_families(page.decode()):
        is_summed = family.type in _SUMMED
        is_wanted = (is_summed or process) and not family.name.endswith("_created")
        if is_wanted and not _BUILT_IN.fullmatch(family.name):
            values = families.setdefault(family.name, (family, {}))[1]
            for name, labels, value, *_ in family.samples:
                named = labels if is_summed else {"process": str(process), **labels}
                key = (name, tuple(named.items()))
                values[key] = values.get(key, 0) + value


def _family(first: Metric, values: dict[_Key, float]) -> Metric:
    family = Metric(first.name, first.documentation, first.type)
    for (name, labels), value in values.items():
        family.add_sample(name, dict(labels), value)
    return family
