"""Measuring a pool, and keeping its feed at the prefetch that suits it."""

from twopool.config import BufferSettings
from twopool.headers import QueueRole
from twopool.observe.meter import Meter
from twopool.policy.moves import Outcome
from twopool.policy.prefetch import Prefetch
from twopool.runtime.feed import Feed
from twopool.runtime.gate import MOST_ASIDE
from twopool.runtime.site import Site
from twopool.wire.frames import Delivery

# Reading a burst holds the loop, so the secondary pool's bursts are kept short.
MOST_AHEAD = {QueueRole.PRIMARY: 2000, QueueRole.SECONDARY: 400}
# A backlog that keeps failing is not hurried: a retry costs the broker many deliveries' work, and
# fresh messages would wait behind that. So failures do not deepen the secondary pool's prefetch.
MOST_MOVING = {QueueRole.PRIMARY: 2000, QueueRole.SECONDARY: 0}

_DONE = (Outcome.SUCCEEDED, Outcome.PARKED, Outcome.RERUN)
_HANDLED = {QueueRole.PRIMARY: (*_DONE, Outcome.RETRIED), QueueRole.SECONDARY: _DONE}
_PASSED = (Outcome.FOLDED, Outcome.SCHEDULED, Outcome.DEMOTED, Outcome.SUSPECTED)


class Pacer:
    def __init__(self, site: Site, buffer: BufferSettings | None, feed: Feed, meter: Meter) -> None:
        slots, buffered = site.concurrency, buffer.size if buffer else 0
        places = slots * (buffered if site.handler.batch else 1) + buffered
        self._prefetch = Prefetch(slots, places, MOST_AHEAD[site.pool], MOST_MOVING[site.pool])
        self._counted = _HANDLED[site.pool]
        self._throttled = site.throttle.limits(site.pool)
        self._now = site.shared.clock.monotonic
        self._feed = feed
        self._outcomes = meter.outcomes
        self._measured = self._now()
        self._passed = self._handled = 0
        feed.want(self._prefetch.asked)

    def weigh(self, deliveries: list[Delivery]) -> None:
        size = sum([len(delivery.body) + len(delivery.properties) for delivery in deliveries])
        self._prefetch.weigh(len(deliveries), size)

    def adjust(self, busy: float, backlog: bool, aside: int, moving: int) -> int:
        """Returns the prefetch that it aims for."""
        now = self._now()
        elapsed, self._measured = now - self._measured, now
        passed = sum(self._outcomes[outcome] for outcome in _PASSED)
        handled = sum(self._outcomes[outcome] for outcome in self._counted)
        # Slots that rest for a rate or a breaker are as slow as busy ones.
        busy = elapsed if backlog and self._throttled else busy
        self._prefetch.handled.note(handled - self._handled, busy)
        self._prefetch.passed.note(passed - self._passed, elapsed)
        self._passed, self._handled = passed, handled

        count = self._prefetch.adjust(min(aside, MOST_ASIDE), moving, self._feed.held)
        self._feed.want(self._prefetch.asked)
        return count
