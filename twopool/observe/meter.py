"""What one pool of one route tells the outside. Nothing here changes an outcome."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from random import random
from typing import Protocol

from twopool.clock import Clock
from twopool.envelope import Envelope
from twopool.headers import QueueRole, Reason
from twopool.log_limit import LogLimit
from twopool.observe.histogram import SECONDS, SIZES, Histogram
from twopool.observe.sampling import Repeats, Sampler
from twopool.policy.dedup import Claim
from twopool.policy.moves import Move, Outcome
from twopool.wire.frames import Delivery

log = logging.getLogger("twopool.worker")

PARKS_SHOWN = 20
WAITS_THINNED = 5
_QUICK = SECONDS[0]


class Work(Protocol):
    """A delivery that a handler was given."""

    arrived: float
    claim: Claim | None
    delivery: Delivery
    envelope: Envelope | None
    overflow: int | None

    def open(self) -> Envelope: ...


class Call(Protocol):
    """One call of a handler, or a series of instant ones."""

    is_series: bool
    began: float
    ended: float

    @property
    def jobs(self) -> Sequence[Work]: ...


class Meter:
    """One pool's counts, and its log of what is parked."""

    def __init__(self, route: str, pool: QueueRole, batch: bool, clock: Clock) -> None:
        self.route = route
        self.pool = pool
        self.runs = 0  # one for each message of a batch
        self.outcomes: Counter[Outcome] = Counter()
        self.parked: Counter[Reason] = Counter()
        self.waits = Histogram(SECONDS)
        self.overflow_waits = Histogram(SECONDS)  # or a flood would hide how the others fare
        self.durations = Histogram(SECONDS)
        self.batch_sizes = Histogram(SIZES) if batch else None
        self.repeats = Repeats()
        self._sampler = Sampler()
        self._clock = clock
        self._extra = {"route": route, "pool": pool.value}
        self._parks = LogLimit(log, f"{route} parked a message", self._extra, PARKS_SHOWN)
        self._cuts = LogLimit(log, f"{route} cut a run short", self._extra, PARKS_SHOWN)

    def ran(self, calls: Sequence[Call]) -> None:
        """Every message comes by here, so it does little."""
        sampler, repeats, watched = self._sampler, self.repeats, self.repeats.watched
        if calls[-1].ended > sampler.review_at:
            sampler.review(calls[-1].ended, self.runs)
        self._measure_sizes(calls)
        quick, quick_seconds, messages, chance = 0, 0.0, 0, sampler.chance
        for call in calls:
            seconds, size = call.ended - call.began, len(call.jobs)
            messages += size
            count = size if call.is_series else 1
            if seconds <= _QUICK * count:  # here a call to `add` would show
                quick += count
                quick_seconds += seconds
            else:
                self.durations.add(seconds)
            for job in call.jobs:
                if job.claim is not None:
                    key = hash(job.claim.key)
                elif job.envelope is None:
                    key = hash(job.delivery.body)
                else:
                    key = hash(job.envelope.headers.key or job.envelope.body)
                if key in watched:
                    repeats.came_back(key, call.began, seconds / size)
                if random() < chance:
                    self._sample(job, key, call.began, call.ended)
                    chance = sampler.chance
        self.runs += messages
        self.durations.counts[0] += quick
        self.durations.sum += quick_seconds

    def _measure_sizes(self, calls: Sequence[Call]) -> None:
        if self.batch_sizes is not None:
            for call in calls:
                self.batch_sizes.add(len(call.jobs))

    def was_parked(self, about: Mapping[str, object], move: Move) -> None:
        """The broker confirmed its copy."""
        reason, error = Reason(move.headers.reason or ""), move.headers.error
        self.parked[reason] += 1
        if self._parks.is_news(reason):
            why = f"{reason}: {error!r}" if error else reason
            own = {"attempt": move.headers.attempts or 0, "reason": reason.value}
            extra = {**self._extra, **about, **own}
            log.warning("%s parked a message as %s", self.route, why, extra=extra)

    def cut_short(self, about: Mapping[str, object], messages: int) -> None:
        if self._cuts.is_news("it runs again"):
            text = "%s cut short a run of %d message(s), which spend no attempt"
            log.warning(text, self.route, messages, extra={**self._extra, **about})

    def breaker_changed(self, is_open: bool) -> None:
        if is_open:
            log.warning("the breaker of %s opened: retries pause", self.route, extra=self._extra)
        else:
            log.info("the breaker of %s closed", self.route, extra=self._extra)

    def close(self) -> None:
        self._cuts.flush()
        self._parks.flush()

    def _sample(self, job: Work, key: int, began: float, ended: float) -> None:
        weight = self._sampler.take()
        self.repeats.watch(key, ended, weight)
        thinning = min(weight, WAITS_THINNED)  # reading a wait costs as much as a whole message
        if random() * thinning < 1:
            waits = self.waits if job.overflow is None else self.overflow_waits
            waits.add(self._wait(job, began), weight * thinning)

    def _wait(self, job: Work, began: float) -> float:
        """Never less than the wait in this worker, whatever the producer's clock says."""
        headers, here = job.open().headers, began - job.arrived
        since_ms = max(headers.due or 0, headers.sent or 0)
        if not since_ms:
            return here
        began_wall = self._clock.wall() - (self._clock.monotonic() - began)
        return max(here, began_wall - since_ms / 1000)
