"""A relay's metrics."""

import time
from collections.abc import Mapping

from prometheus_client import REGISTRY, Counter, Gauge

from twopool.outbox.rows import State

PUBLISHED = Counter(
    "twopool_outbox_published", "Rows that this relay has published.", registry=None
)
_ROWS = Gauge("twopool_outbox_rows", "Rows in the outbox.", ["state"], registry=None)
_AGE = Gauge(
    "twopool_outbox_oldest_seconds", "The age of the oldest row.", ["state"], registry=None
)


def register() -> None:
    for metric in (PUBLISHED, _ROWS, _AGE):
        REGISTRY.register(metric)


def show_backlog(counts: Mapping[str, tuple[int, int]]) -> None:
    for state in State:
        rows, oldest_ms = counts.get(state, (0, None))
        _ROWS.labels(state.value).set(rows)
        _AGE.labels(state.value).set(max(time.time() - oldest_ms / 1000, 0) if oldest_ms else 0)
