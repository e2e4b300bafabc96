"""What one pool of one route tells the outside. Nothing here changes an outcome."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import random
from typing import Any, Protocol

from twopool.clock import Clock
from twopool.envelope import Envelope
from twopool.errors import InvalidBody, Park, Retry
from twopool.headers import QueueRole, Reason
from twopool.message import Message
from twopool.observe.histogram import SECONDS, SIZES, Histogram
from twopool.observe.sampling import Repeats, Sampler
from twopool.observe.tally import Tally, kind_of
from twopool.policy.buffer import Trigger
from twopool.policy.dedup import Claim
from twopool.policy.moves import Move, Outcome
from twopool.wire.frames import Delivery

log = logging.getLogger("twopool.worker")

PARKS_SHOWN = 20
WAITS_THINNED = 5
_QUICK = SECONDS[0]


@dataclass(frozen=True, slots=True)
class Parked:
    """What an `on_park` hook is given."""

    route: str
    message: Message[Any]
    reason: Reason
    error: str | None  # the last one
    attempts: int


class Work(Protocol):
    """A delivery that a handler was given."""

    arrived: float
    claim: Claim | None
    delivery: Delivery
    envelope: Envelope | None

    def open(self) -> Envelope: ...


class Meter:
    def __init__(
        self,
        route: str,
        pool: QueueRole,
        batch: bool,
        clock: Clock,
        on_park: Callable[[Parked], None],
    ) -> None:
        self.route = route
        self.pool = pool
        self.runs = 0  # one for each message of a batch
        self.outcomes: Counter[Outcome] = Counter()
        self.flushes: Counter[Trigger] = Counter()
        self.parked: Counter[Reason] = Counter()
        self.waits = Histogram(SECONDS)
        self.durations = Histogram(SECONDS)
        self.batch_sizes = Histogram(SIZES) if batch else None
        self.repeats = Repeats()
        self._sampler = Sampler()
        self._clock = clock
        self._on_park = on_park
        self._extra = {"route": route, "pool": pool.value}
        self._errors = Tally(f"{route} failed", self._extra)
        self._parks = Tally(f"{route} parked a message", self._extra, PARKS_SHOWN)

    def ran(self, jobs: Sequence[Work], began: float, ended: float) -> None:
        """A handler was called with these. Every message comes by here, so it does little."""
        seconds, sampler, repeats = ended - began, self._sampler, self.repeats
        if seconds <= _QUICK:  # only next to such a handler does a call to `add` show
            self.durations.counts[0] += 1
            self.durations.sum += seconds
        else:
            self.durations.add(seconds)
        if self.batch_sizes is not None:
            self.batch_sizes.add(len(jobs))
        if ended > sampler.review_at:
            sampler.review(ended, self.runs)
        for job in jobs:
            self.runs += 1
            if job.claim is not None:
                key = hash(job.claim.key)
            elif job.envelope is None:
                key = hash(job.delivery.body)
            else:
                key = hash(job.envelope.headers.key or job.envelope.body)
            if key in repeats.watched:
                repeats.came_back(key, began, seconds / len(jobs))
            if random() < sampler.chance:
                self._sample(job, key, began, ended)

    def failed(self, message: Message[Any], error: BaseException, move: Move) -> None:
        is_error = not isinstance(error, (Retry, Park, InvalidBody))
        if is_error and self._errors.is_news(kind_of(error)):
            log.error("%s failed", self.route, exc_info=error, extra=self._about(message))
        elif log.isEnabledFor(logging.DEBUG):
            log.debug("%s raised %r", self.route, move.headers.error, extra=self._about(message))

    def was_parked(self, message: Message[Any], move: Move) -> None:
        """The broker confirmed its copy."""
        reason, error = Reason(move.headers.reason or ""), move.headers.error
        attempts = move.headers.attempts or 0
        self.parked[reason] += 1
        if self._parks.is_news(reason):
            why = f"{reason}: {error!r}" if error else reason
            extra = self._about(message) | {"attempt": attempts, "reason": reason.value}
            log.warning("%s parked a message as %s", self.route, why, extra=extra)
        self._on_park(Parked(self.route, message, reason, error, attempts))

    def breaker_changed(self, is_open: bool) -> None:
        if is_open:
            log.warning("the breaker of %s opened: retries pause", self.route, extra=self._extra)
        else:
            log.info("the breaker of %s closed", self.route, extra=self._extra)

    def close(self) -> None:
        self._errors.flush()
        self._parks.flush()

    def _sample(self, job: Work, key: int, began: float, ended: float) -> None:
        weight = self._sampler.take()
        self.repeats.watch(key, ended, weight)
        thinning = min(weight, WAITS_THINNED)  # reading a wait costs as much as a whole message
        if random() * thinning < 1:
            self.waits.add(self._wait(job, began), weight * thinning)

    def _wait(self, job: Work, began: float) -> float:
        """Never less than the wait in this worker, whatever the producer's clock says."""
        headers, here = job.open().headers, began - job.arrived
        since_ms = max(headers.due or 0, headers.sent or 0)
        if not since_ms:
            return here
        began_wall = self._clock.wall() - (self._clock.monotonic() - began)
        return max(here, began_wall - since_ms / 1000)

    def _about(self, message: Message[Any]) -> dict[str, object]:
        return {**self._extra, "attempt": message.attempt, "message_id": message.message_id}
