"""Measurements of how long a fresh message waits, from its publish to the start of its handler."""

import math
import time
from collections.abc import Sequence

from bench.bare import Sample
from bench.job import Letter
from bench.probe import OUTAGE
from bench.results import Figures
from bench.trial import Trial

SECONDS = 3
CUT_OFF = 3
DEMOTE_AFTER = 2
BACKLOG = 5000
PUNCTUAL_PER_SECOND, LONGEST_FLOOD = 25, 120
TIMED = Letter("timed")


def of(trial: Trial, sent: list[int], after: float = 0) -> Figures:
    """A message that is still waiting at the cut-off counts with its wait so far.

    The first seconds, up to `after`, were asked for, and do not count.
    """
    finished = trial.within(CUT_OFF + after, lambda: trial.probe.starts().keys() >= set(sent))
    starts, now = trial.probe.starts(), time.monotonic_ns()
    waits = sorted((starts.get(moment, now) - moment) / 1e6 - 1000 * after for moment in sent)
    return {
        "p99": waits[math.ceil(0.99 * len(waits)) - 1],
        "p50": waits[len(waits) // 2],
        "cut_off": not finished,
    }


def measure(
    trial: Trial, fresh: Sample, seconds: float = SECONDS, customers: Sequence[int] = (0,)
) -> Figures:
    """The other runs show that the backlog was really at work meanwhile."""
    seconds *= trial.scale
    before = trial.done + trial.failed - len(trial.probe.starts())
    sent = trial.stream(fresh, seconds, customers)
    others = trial.done + trial.failed - len(trial.probe.starts()) - before
    return {"others": max(others, 0) / seconds, "memory": trial.megabytes()} | of(trial, sent)


def warm_up(trial: Trial, fresh: Sample, customers: Sequence[int] = (0,)) -> None:
    trial.start_worker()
    trial.await_consumer(fresh)
    sent = trial.stream(fresh, 0.3, customers)
    trial.expect("the first messages", lambda: sent[-1] in trial.probe.starts())


def idle(trial: Trial) -> Figures:
    [fresh] = trial.capture(TIMED)
    warm_up(trial, fresh)
    return measure(trial, fresh)


def backlog(trial: Trial, letter: Letter, count: int = BACKLOG) -> Figures:
    """The backlog starts in the queue to which the contestant's retries return."""
    [fresh] = trial.capture(TIMED)
    trial.fill(trial.capture(letter), int(count * trial.scale))
    trial.start_worker()
    trial.expect("the first failure", lambda: trial.failed)
    trial.await_consumer(fresh)
    trial.stream(fresh, trial.job.delay + 0.2)  # until the first failures are back
    return measure(trial, fresh)


def scheduled(trial: Trial, count: int) -> Figures:
    [fresh] = trial.capture(TIMED)
    later = trial.capture(Letter("work", "scheduled"))
    warm_up(trial, fresh)
    trial.fill(later, int(count * trial.scale))
    before = trial.done + 1  # the last of the warm-up may still have been running
    trial.expect("the first to fall due", lambda: trial.done > before)
    return measure(trial, fresh)


def downtime(trial: Trial) -> Figures:
    [fresh] = trial.capture(TIMED)
    trial.fill(trial.capture(Letter()), int(BACKLOG * trial.scale))
    time.sleep(DEMOTE_AFTER + 0.5)
    trial.start_worker()
    trial.await_consumer(fresh)
    return measure(trial, fresh)


def outage(trial: Trial) -> Figures:
    """Only messages sent in the second after the first success count."""
    [fresh] = trial.capture(TIMED)
    warm_up(trial, fresh)
    trial.probe.shared[OUTAGE] = 1
    trial.stream(fresh, SECONDS)
    trial.probe.shared[OUTAGE] = 0
    repaired = time.monotonic_ns()
    sent = trial.stream(fresh, trial.job.timeout + 1.2)
    starts = [start for start in trial.probe.starts().values() if start > repaired]
    if not starts:
        raise trial.failure("nothing ran after the outage")
    success = min(starts) + trial.job.work_seconds * 1e9
    return of(trial, [moment for moment in sent if 0 <= moment - success <= 1e9])


def punctuality(trial: Trial, count: int, delay: float) -> Figures:
    """How late a short delay ends, for as long as another route's flood is in the ladder."""
    short, _ = trial.capture(Letter("timed", "scheduled"))
    trial.start_worker()
    first = trial.stream(short, 0.1)
    trial.expect("the first messages", lambda: first[-1] in trial.probe.starts())
    count, sent = int(count * trial.scale), list[int]()
    trial.start_flood(count, delay)
    while trial.done - len(trial.probe.starts()) < count:
        sent += trial.stream(short, 1, per_second=PUNCTUAL_PER_SECOND)
        if len(sent) > LONGEST_FLOOD * PUNCTUAL_PER_SECOND:
            raise trial.failure("the flood did not end")
    return of(trial, sent, after=trial.job.delay)


def neighbour(trial: Trial) -> Figures:
    fresh, _ = trial.capture(TIMED)
    _, hanging = trial.capture(Letter("hang"))
    warm_up(trial, fresh)
    trial.fill([hanging], 200)
    return measure(trial, fresh)
