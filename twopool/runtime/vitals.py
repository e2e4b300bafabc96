"""Reading a worker's metrics and health. It is done from other threads, and takes no lock."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from twopool.headers import Reason
from twopool.observe import report
from twopool.observe.report import Report, Series
from twopool.policy.buffer import Trigger
from twopool.policy.moves import Outcome
from twopool.runtime.pool import Pool
from twopool.runtime.worker import Worker


def served(worker: Worker) -> AbstractContextManager[None]:
    if worker.http is None:
        return nullcontext()
    from twopool.observe.server import serving  # only now is prometheus_client needed

    return serving(worker.http, partial(read, worker), with_registry=True)


def read(worker: Worker) -> Report:
    series: Series = {"processes": [1]}
    for role, session in worker.sessions.items():
        series[f"reconnects {role}"] = [session.reconnects]
    for pool in worker.pools:
        series.update(_series(pool))
    return Report(series, worker.unready(), list(_stuck(worker)))


def _series(pool: Pool) -> Iterator[tuple[str, list[float]]]:
    site, meter = pool.site, pool.meter
    labels = f"{site.name} {site.pool}"
    for outcome in Outcome:
        yield f"messages {labels} {outcome}", [meter.outcomes[outcome]]
    for reason in Reason:
        yield f"parked {labels} {reason}", [meter.parked[reason]]
    for trigger in Trigger:
        yield f"flushes {labels} {trigger}", [meter.flushes[trigger]]
    yield f"runs {labels}", [meter.runs]
    yield f"repeated_runs {labels}", [meter.repeats.runs]
    yield f"repeated_seconds {labels}", [meter.repeats.seconds]
    yield f"wait_seconds {labels}", meter.waits.read()
    yield f"handler_seconds {labels}", meter.durations.read()
    if meter.batch_sizes is not None:
        yield f"batch_size {labels}", meter.batch_sizes.read()
    yield f"slots {labels}", [site.concurrency]
    yield f"slots_in_use {labels}", [pool.slots.active]
    yield f"hung_runs {labels}", [len(pool.slots.overrun)]
    yield f"prefetch {labels}", [pool.feeds[0].prefetch]
    yield f"consumers {labels}", [int(pool.is_attached)]
    if site.throttle.breaker is not None:
        yield f"breaker_open {site.name}", [int(site.throttle.breaker.is_open)]


def _stuck(worker: Worker) -> Iterator[str]:
    if (blocked := worker.watchdog.blocked_for) > report.STALLED_AFTER:
        yield f"the event loop has been blocked for {blocked:.0f} s"
    for pool in worker.pools:
        if pool.is_stuck:
            yield f"the {pool.site.pool} pool of route {pool.site.name} is stuck on hung runs"
