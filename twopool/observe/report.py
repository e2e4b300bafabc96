"""A worker's metrics and health as plain data."""

from typing import Literal, NamedTuple

from twopool.observe.histogram import SECONDS, SIZES

STALLED_AFTER = 10.0  # seconds of a blocked event loop

# From "NAME LABEL LABEL ..." to one value, or to what a histogram reads.
Series = dict[str, list[float]]


class Metric(NamedTuple):
    type: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ("route", "pool")
    bounds: tuple[float, ...] = ()


METRICS = {
    "messages": Metric("counter", "Deliveries, by how they ended.", ("route", "pool", "outcome")),
    "parked": Metric("counter", "Messages parked, by reason.", ("route", "pool", "reason")),
    "runs": Metric("counter", "Messages that a handler ran, to any end."),
    "repeated_runs": Metric("counter", "Runs of a key that had run within a second. Sampled."),
    "repeated_seconds": Metric("counter", "Handler time spent on repeated runs. Sampled."),
    "wait_seconds": Metric("histogram", "From sent or due to started. Sampled.", bounds=SECONDS),
    "overflow_wait_seconds": Metric(
        "histogram", "The wait of messages from an overflow queue. Sampled.", bounds=SECONDS
    ),
    "handler_seconds": Metric("histogram", "The length of a handler's call.", bounds=SECONDS),
    "batch_size": Metric("histogram", "Messages in a batch.", bounds=SIZES),
    "flushes": Metric("counter", "Flushes of a buffer, by cause.", ("route", "pool", "trigger")),
    "slots": Metric("gauge", "The pool's concurrency."),
    "slots_in_use": Metric("gauge", "Slots that are at work."),
    "hung_runs": Metric("gauge", "Runs that go on past their timeout."),
    "prefetch": Metric("gauge", "How many deliveries the broker may send ahead."),
    "consumers": Metric("gauge", "1 while the pool is attached to its queues."),
    "paused": Metric("gauge", "1 while an operator has paused the pool."),
    "ticks": Metric("counter", "Ticks of a schedule that this worker sent.", ("schedule",)),
    "breaker_open": Metric("gauge", "1 while the breaker is open.", ("route",)),
    "owner": Metric("gauge", "1 while this worker owns the route.", ("route",)),
    "noisy_groups": Metric("gauge", "Groups with a backlog.", ("route",)),
    "group_breakers_open": Metric("gauge", "Groups whose breaker is open.", ("route",)),
    "blocked_keys": Metric("gauge", "Keys that wait for a retry.", ("route",)),
    "blocked_seconds": Metric("gauge", "How long the oldest of them has waited.", ("route",)),
    "followers": Metric("gauge", "Messages that wait in the broker for their key.", ("route",)),
    "reconnects": Metric("counter", "Times that a pool's connection was replaced.", ("pool",)),
    "processes": Metric("gauge", "Handler processes that take work.", ("pool",)),
    "restarts": Metric("counter", "Handler processes that ended and were replaced.", ("pool",)),
    "dropped_lines": Metric("counter", "Lines of output that nobody read.", ()),
}


class Report(NamedTuple):
    series: Series
    unready: list[str]  # the reasons, if any
    stuck: list[str]
