"""Handing messages back to a quorum queue in a chosen order.

A channel with 32 requests in flight merges the next ones, in an order of its own. Nothing
confirms a return, so after every few requests the queue's count is watched until it shows them.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator

from twopool.broker.held import Held, Return
from twopool.broker.session import RabbitSession
from twopool.clock import Clock
from twopool.reading.expiries import TOLERANCE_MS, Expiries

REQUESTS_AT_ONCE = 12
SHORTEST_WAIT, LONGEST_WAIT = 0.01, 2  # seconds


async def give_back(
    session: RabbitSession, queue: str, held: Held, expiries: Expiries | None
) -> int:
    """Those that expire first go first, or else they go as they came. The result is a last tag."""
    clock = Clock()

    def seconds_left(tag: int) -> float:
        at = expiries.at(tag) if expiries else 0
        return (at - clock.unix_ms()) / 1000 if at else LONGEST_WAIT

    order = expiries.order() if expiries else range(1, held.taken + 1)
    ready, _ = await session.count(queue)
    least = _Least(ready, seconds_left)
    on_the_way = last = 0
    for step in _steps(held.returns(order, may_mix=lambda tag: seconds_left(tag) < 0)):
        if on_the_way:
            patience = min(max(seconds_left(step[0].first), SHORTEST_WAIT), LONGEST_WAIT)
            ready = await _applied(session, queue, ready, on_the_way, least, patience)
        held.check()
        held.write(b"".join(request.frame for request in step))
        on_the_way, last = sum(request.size for request in step), step[-1].first
        least.add(step[0].first, on_the_way)
    return last


class _Least:
    """What the count must reach once all returns are applied: those that cannot have expired.

    Without it, a slow queue falls a little further behind at each step, until requests merge.
    """

    def __init__(self, ready: int, seconds_left: Callable[[int], float]) -> None:
        self.is_trusted = True  # until a wait for it runs out
        self._count = ready
        self._seconds_left = seconds_left
        self._steps: deque[tuple[int, int]] = deque()  # the first tag, and the size

    def add(self, first: int, size: int) -> None:
        self._steps.append((first, size))
        self._count += size

    def is_met_by(self, ready: int) -> bool:
        while self._steps and self._seconds_left(self._steps[0][0]) < TOLERANCE_MS / 1000:
            self._count -= self._steps.popleft()[1]
        return ready >= self._count or not self.is_trusted


def _steps(requests: Iterator[Return]) -> Iterator[list[Return]]:
    """Two channels keep no order between them, so a step stays on one."""
    step: list[Return] = []
    for request in requests:
        if step and (len(step) == REQUESTS_AT_ONCE or request.channel != step[0].channel):
            yield step
            step = []
        step.append(request)
    if step:
        yield step


async def _applied(
    session: RabbitSession, queue: str, before: int, returned: int, least: _Least, patience: float
) -> int:
    """Messages also arrive and expire, so any move of the count shows that the queue gets on."""
    deadline = enough_at = time.monotonic() + patience
    while True:
        await asyncio.sleep(0.001)
        ready, _ = await session.count(queue)
        now = time.monotonic()
        if (ready >= before + returned or now >= enough_at) and least.is_met_by(ready):
            return ready
        if now >= deadline:
            least.is_trusted = False
            return ready
        if ready != before:
            enough_at = min(enough_at, now + SHORTEST_WAIT)
