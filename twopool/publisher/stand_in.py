"""The one place where a test replaces the broker and the clock of every publisher in a process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from twopool.broker.port import Broker
from twopool.clock import Clock
from twopool.fleet.cancels import CancelWriter


class StandIn(NamedTuple):
    """Blocking callers use its senders too, so these must answer at once, in any thread."""

    broker: Broker
    clock: Clock
    cancels: CancelWriter | None


current: StandIn | None = None

_REAL_CLOCK = Clock()


def clock() -> Clock:
    return current.clock if current else _REAL_CLOCK


@contextmanager
def standing_in(
    broker: Broker, clock: Clock, cancels: CancelWriter | None = None
) -> Iterator[None]:
    """Inside, every `Publisher` and `App` uses these, whenever it was made."""
    global current
    before, current = current, StandIn(broker, clock, cancels)
    try:
        yield
    finally:
        current = before
