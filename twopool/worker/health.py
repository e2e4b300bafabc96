"""Reading a worker's metrics and health. It is done from other threads, and takes no lock."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from twopool.config import Route
from twopool.headers import Reason
from twopool.observe.address import Address
from twopool.observe.report import Report, Series
from twopool.pipeline.consume import Pause
from twopool.pipeline.pool import Pool
from twopool.policy.buffer import Trigger
from twopool.policy.moves import Outcome
from twopool.worker.worker import Worker

STARTING = Report({}, ["starting"], [])


def served(
    address: Address | None, read: Callable[[], Report], more: Callable[[], bytes] = bytes
) -> AbstractContextManager[None]:
    """`more` gives further metrics, in Prometheus's format."""
    if address is None:
        return nullcontext()
    from twopool.observe.server import serving  # only now is prometheus_client needed

    return serving(address, read, more)


def read(worker: Worker) -> Report:
    series, unready, stuck = worker.executors.health()
    for role, session in worker.sessions.items():
        series[f"reconnects {role}"] = [session.reconnects]
    for name, facts in worker.facts().items() if worker.pools else ():
        series.update(_route_series(name, facts, worker.routes[name].pools[0].spec.route))
    for schedule, count in worker.control.ticker.sent.items():
        series[f"ticks {schedule}"] = [count]
    for pool in worker.pools:
        series.update(_series(pool))
        if pool.execution.overdue and (trouble := pool.execution.executor.trouble):
            stuck.append(f"{pool.spec} {trouble}")
    return Report(series, worker.unready() + unready, stuck)


def _route_series(name: str, facts: dict[str, Any], route: Route) -> Series:
    series: Series = {}
    if facts["role"] is not None:
        series[f"owner {name}"] = [facts["role"] == "owner"]
    if route.group is not None:
        series[f"noisy_groups {name}"] = [facts["noisy_group_count"]]
        series[f"group_breakers_open {name}"] = [facts["open_group_count"]]
    if route.order is not None:
        series[f"blocked_keys {name}"] = [facts["blocked_keys"]]
        series[f"blocked_seconds {name}"] = [facts["blocked_for"]]
        series[f"followers {name}"] = [facts["followers"]]
    return series


def _series(pool: Pool) -> Iterator[tuple[str, list[float]]]:
    spec, meter = pool.spec, pool.meter
    labels = f"{spec.name} {spec.role}"
    for outcome in Outcome:
        yield f"messages {labels} {outcome}", [meter.outcomes[outcome]]
    for reason in Reason:
        yield f"parked {labels} {reason}", [meter.parked[reason]]
    for trigger in Trigger:
        yield f"flushes {labels} {trigger}", [pool.scheduler.flushes[trigger]]
    yield f"runs {labels}", [meter.runs]
    yield f"repeated_runs {labels}", [meter.repeats.runs]
    yield f"repeated_seconds {labels}", [meter.repeats.seconds]
    yield f"wait_seconds {labels}", meter.waits.read()
    if spec.route.group or spec.route.order:
        yield f"overflow_wait_seconds {labels}", meter.overflow_waits.read()
    yield f"handler_seconds {labels}", meter.durations.read()
    if meter.batch_sizes is not None:
        yield f"batch_size {labels}", meter.batch_sizes.read()
    yield f"slots {labels}", [spec.slots]
    yield f"slots_in_use {labels}", [pool.execution.busy_slots]
    yield f"hung_runs {labels}", [len(pool.execution.overdue)]
    yield f"prefetch {labels}", [pool.consumers[0].prefetch]
    yield f"paused {labels}", [int(Pause.OPERATOR in pool.pauses.reasons)]
    yield f"consumers {labels}", [int(pool.is_attached)]
    if pool.throttle.breaker is not None:
        yield f"breaker_open {spec.name}", [int(pool.throttle.breaker.is_open)]
