"""One pass over a queue: each message is seen once, and whatever is not removed goes back."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from twopool.broker.port import Sender
from twopool.broker.session import RabbitSession
from twopool.errors import BrokerError
from twopool.reading.expiries import Expiries
from twopool.reading.give_back import give_back
from twopool.reading.pages import Pages
from twopool.reading.turns import settled_count, wait_for_turn
from twopool.wire.frames import Delivery

FIRST_PAGE, LARGEST_PAGE = 16, 4000
LARGEST_PAGE_BYTES = 16 << 20  # judged by the last page; the inbox is what holds to a limit
SMALL_BYTES = 4 << 20
MOST_ROUNDS = 20
SETTLING = 10  # seconds in which the broker must get on with the last acks and returns

_HAS_PRIORITY = 0x08  # in the first byte of the properties

Visit = Callable[[list[Delivery]], Awaitable[None]]


class Copy(NamedTuple):
    exchange: str
    key: str
    properties: bytes
    body: bytes


class Scan:
    """Visits a queue's messages in batches. Given a sender, the visitor may move or delete them.

    A queue with a TTL needs `expiries`. It is always taken whole, since a part that went back
    alone would land behind what an earlier reader returned.
    """

    _pages: Pages

    def __init__(
        self,
        session: RabbitSession,
        sender: Sender | None,
        queue: str,
        tell: Callable[[str], None] = lambda _: None,
        expiries: Expiries | None = None,
    ) -> None:
        self.found = 0  # how many were ready when its turn came
        self.removed = 0
        self.missed = 0  # how many that it found left the queue some other way
        self._left = 0  # how many it handed back
        self._last_returned = 0
        self._session = session
        self._sender = sender
        self._queue = queue
        self._tell = tell
        self._expiries = expiries
        self._is_stopped = False
        self._fault: Exception | None = None
        self._copies: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._size = FIRST_PAGE
        self._has_priorities = False

    async def run(self, visit: Visit) -> None:
        """If it is cancelled once it holds messages, it first puts the queue in order."""
        while ready := await wait_for_turn(self._session, self._queue, self._tell):
            self.found = ready
            work = asyncio.create_task(self._try(visit))
            try:
                if await asyncio.shield(work):
                    return
            except asyncio.CancelledError:
                self.stop()
                await asyncio.gather(work, return_exceptions=True)
                raise
            await asyncio.sleep(random.uniform(0, 0.2))  # two began at once

    def stop(self) -> None:
        """No more messages are visited."""
        self._is_stopped = True

    def lasting(self) -> tuple[int, float]:
        """How many messages the queue should show afterwards, and for how many seconds."""
        if self._expiries is None:
            return self._left, math.inf
        return 1, self._expiries.at(self._last_returned) / 1000 - time.time() - 1

    def delete(self, tags: list[int]) -> None:
        self._pages.held.ack(tags)
        self.removed += len(tags)

    async def move(self, copies: dict[int, Copy]) -> None:
        """Each is deleted once its copy is confirmed, which may be while the next batch is sent."""
        assert self._sender is not None
        send, earlier = self._sender.send, len(self._copies)
        self._copies.extend((tag, send(*copy)) for tag, copy in copies.items())
        are_small = sum(len(each.body) for each in copies.values()) < SMALL_BYTES
        await self._confirm(earlier if are_small else len(self._copies))

    async def _confirm(self, count: int) -> None:
        confirmed = []
        for _ in range(count):
            tag, copy = self._copies.popleft()
            try:
                await copy
            except BrokerError as fault:
                self._fail(fault)
            else:
                confirmed.append(tag)
        self.delete(confirmed)

    def _fail(self, fault: Exception) -> None:
        self._fault = self._fault or fault
        self.stop()

    async def _try(self, visit: Visit) -> bool:
        """False if another reader turns out to have begun at the same moment."""
        connection, may_remove = await self._session.connection(), self._sender is not None
        self._pages = pages = Pages(self._session, connection, self._queue, may_remove)
        try:
            await pages.ask_for(min(self.found, FIRST_PAGE))
            await pages.receive()
            if await pages.has_company():
                await give_back(self._session, self._queue, pages.held, None)
                return False
            await self._visit_up_to(pages.held.taken, visit)
            await self._read_on(visit)
            await self._confirm(len(self._copies))
            await self._release()
        finally:
            await pages.close()
        await settled_count(self._session, self._queue)
        if self._fault is not None:
            raise self._fault
        return True

    async def _read_on(self, visit: Visit) -> None:
        """A queue that delivers by priority lets newcomers overtake, so one count is not enough."""
        held = self._pages.held
        await self._read_up_to(self.found, visit)
        for _ in range(MOST_ROUNDS):
            if not self._goes_on() or not (ready := await self._pages.rest()):
                break
            if await self._read_up_to(held.taken + ready, visit) and not self._has_priorities:
                break
        if self._expiries is None and not self._is_stopped:
            self.missed = max(self.found - held.taken, 0)

    async def _read_up_to(self, goal: int, visit: Visit) -> bool:
        """False if the queue ran out first."""
        pages, is_full = self._pages, True
        while is_full and (taken := pages.held.taken) < goal and self._goes_on():
            await pages.ask_for(min(self._size, goal - taken))
            await self._visit_up_to(taken, visit)  # while the broker reads the next page
            is_full = await pages.receive()
        await self._visit_up_to(pages.held.taken, visit)
        return is_full

    def _goes_on(self) -> bool:
        return not self._is_stopped or self._expiries is not None

    async def _visit_up_to(self, last: int, visit: Visit) -> None:
        largest = 0
        while batch := await self._pages.next_batch(last):
            if self._expiries is not None:
                self._expiries.add(batch)
            largest = max(largest, *[len(each.body) + len(each.properties) for each in batch])
            self._has_priorities |= any(each.properties[0] & _HAS_PRIORITY for each in batch)
            if not self._is_stopped:
                try:
                    await visit(batch)
                except Exception as fault:  # the queue must still be put in order
                    self._fail(fault)
        if largest:
            # A reader that is killed with a whole TTL queue in hand leaves it in order.
            is_hurried = self._expiries is not None and self._sender is None
            most = 3 * LARGEST_PAGE if is_hurried else LARGEST_PAGE
            self._size = max(1, min(self._size * 64, most, LARGEST_PAGE_BYTES // largest))

    async def _release(self) -> None:
        """Closing the channel is quickest. But it drops the acks that are not yet on disk, and
        RabbitMQ 4 counts it as a failed delivery, which follows a message to its next queue.
        """
        held = self._pages.held
        held.check()
        self._left = held.taken - held.acked
        if held.acked or self._expiries is not None:
            self._last_returned = await give_back(self._session, self._queue, held, self._expiries)
            await settled_count(self._session, self._queue, SETTLING)
            held.check()
