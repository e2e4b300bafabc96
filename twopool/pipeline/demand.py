"""Measuring how many deliveries a pool can use."""

from collections import Counter

from twopool.headers import QueueRole
from twopool.pipeline.spec import PoolSpec
from twopool.policy.moves import Outcome
from twopool.policy.prefetch import Demand, Prefetch

# Reading a burst holds the loop, so the secondary pool's bursts are kept short.
MOST_AHEAD = {QueueRole.PRIMARY: 10_000, QueueRole.SECONDARY: 400}
# Groups are acknowledged out of order, and for each such ack the broker searches all that is held.
MOST_AHEAD_IN_GROUPS = 4000
# A backlog that keeps failing is not hurried: a retry costs the broker many deliveries' work, and
# fresh messages would wait behind that. So failures do not deepen the secondary pool's prefetch.
MOST_MOVING = {QueueRole.PRIMARY: 4000, QueueRole.SECONDARY: 0}
_DONE = (Outcome.SUCCEEDED, Outcome.PARKED, Outcome.RERUN)
_LATER = (Outcome.RETRIED, Outcome.POSTPONED)
_HANDLED = {QueueRole.PRIMARY: (*_DONE, *_LATER), QueueRole.SECONDARY: _DONE}
_MOVED = (Outcome.SCHEDULED, Outcome.DEMOTED, Outcome.OVERFLOWED, Outcome.SUSPECTED)
_PASSED = (Outcome.FOLDED, *_MOVED)


def prefetch_for(spec: PoolSpec) -> Prefetch:
    buffered = spec.buffer.size if spec.buffer else 0
    places = spec.slots * (buffered if spec.handler.batch else 1) + buffered
    ahead = MOST_AHEAD[spec.role]
    if spec.route.group is not None:
        ahead = min(ahead, MOST_AHEAD_IN_GROUPS)
    return Prefetch(spec.slots, places, ahead, MOST_MOVING[spec.role])


class DemandMeter:
    """Turns a pool's running counts of outcomes into what has happened since the last look."""

    def __init__(self, role: QueueRole, outcomes: Counter[Outcome], now: float) -> None:
        self._counted = _HANDLED[role]
        self._outcomes = outcomes
        self._measured = now
        self._handled = self._passed = 0

    def read(self, now: float, busy: float | None, aside: int, moving: int) -> Demand:
        """`busy` is None for slots that rested for a limit: they are as slow as busy ones."""
        handled = sum(self._outcomes[outcome] for outcome in self._counted) - self._handled
        passed = sum(self._outcomes[outcome] for outcome in _PASSED) - self._passed
        elapsed, self._measured = now - self._measured, now
        self._handled += handled
        self._passed += passed
        return Demand(handled, elapsed if busy is None else busy, passed, elapsed, aside, moving)
