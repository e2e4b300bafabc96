"""One pass over a queue: each message is seen once, and whatever is not removed goes back."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from twopool.broker.held import Held
from twopool.broker.inbox import Inbox
from twopool.broker.port import Sender
from twopool.broker.session import RabbitSession
from twopool.errors import BrokerError, Unavailable
from twopool.operate.reading.expiries import Expiries
from twopool.operate.reading.give_back import give_back
from twopool.operate.reading.turns import POLL, settled_count, wait_for_turn
from twopool.wire.frames import Delivery

FIRST_PAGE, LARGEST_PAGE = 16, 4000
LARGEST_PAGE_BYTES = 16 << 20  # judged by the last page; the inbox is what holds to a limit
BATCH = 1000
SMALL_BYTES = 4 << 20
MOST_ROUNDS = 20
SILENCE = 30  # seconds without a delivery, while the broker says that it has some
SETTLING = 10

_HAS_PRIORITY = 0x08  # in the first byte of the properties

Visit = Callable[[list[Delivery]], Awaitable[None]]


class Copy(NamedTuple):
    exchange: str
    key: str
    properties: bytes
    body: bytes


class Scan:
    """It consumes, because `basic.get` would go through aio-pika's decoder.

    A queue with a TTL needs `expiries`. It is always taken whole, since a part that went back
    alone would land behind what an earlier reader returned.
    """

    def __init__(
        self,
        session: RabbitSession,
        sender: Sender,
        queue: str,
        tell: Callable[[str], None] = lambda _: None,
        expiries: Expiries | None = None,
    ) -> None:
        self.found = 0  # how many were ready when its turn came
        self.removed = 0
        self.missed = 0  # how many of those left the queue some other way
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
        self._held.ack(tags)
        self.removed += len(tags)

    async def move(self, copies: dict[int, Copy]) -> None:
        """Each is deleted once its copy is confirmed, which may be while the next batch is sent."""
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
        self._unread: deque[Delivery] = deque()
        self._inbox = Inbox(self._unread.extend)
        self._connection = await self._session.connection()
        self._held = held = Held(self._connection, self._queue, self._inbox.add)
        self._visited = 0
        try:
            size = min(self.found, FIRST_PAGE)
            await held.open_page(size)
            is_full = await self._finish_page(size)
            if (await self._session.count(self._queue))[1] > bool(held.taken):
                await give_back(self._session, self._queue, held, None)
                return False
            await self._visit_up_to(held.taken, visit)
            await self._read(visit, is_full)
            await self._confirm(len(self._copies))
            await self._release()
        finally:
            self._inbox.close()
            await held.close()
        await settled_count(self._session, self._queue)
        if self._fault is not None:
            raise self._fault
        return True

    async def _read(self, visit: Visit, is_full: bool) -> None:
        """A queue that delivers by priority lets newcomers overtake, so one count is not enough."""
        held, goal = self._held, self.found
        for round_number in range(MOST_ROUNDS):
            while held.taken < goal and self._goes_on() and (is_full or round_number):
                size, taken = min(self._size, goal - held.taken), held.taken
                await held.open_page(size)
                await self._visit_up_to(taken, visit)  # while the broker reads the next page
                if not (is_full := await self._finish_page(taken + size)):
                    break
            await self._visit_up_to(held.taken, visit)
            if not self._goes_on() or (round_number and is_full and not self._has_priorities):
                return
            if not (ready := await self._rest()):
                break
            goal = held.taken + ready
        if self._expiries is None:
            self.missed = max(self.found - held.taken, 0)

    def _goes_on(self) -> bool:
        return not self._is_stopped or self._expiries is not None

    async def _rest(self) -> int:
        """A reader that began a moment later is about to hand back its first page."""
        is_short = self._held.taken < self.found and self._expiries is None
        deadline = time.monotonic() + is_short
        while not (ready := (await self._session.count(self._queue))[0]):
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(POLL)
        return ready

    async def _finish_page(self, goal: int) -> bool:
        """False if the queue ran out first."""
        held, transport = self._held, self._connection.transport
        heard_at = time.monotonic()
        while held.taken < goal:
            held.stirred.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(held.stirred.wait(), 2 * POLL)
            held.check()
            if held.stirred.is_set() or time.monotonic() - transport.heard_at < POLL:
                heard_at = time.monotonic()
            elif not (await self._session.count(self._queue))[0]:
                break
            elif time.monotonic() - heard_at > SILENCE:
                raise Unavailable(f"queue {self._queue} has messages, but does not deliver them")
        began = time.monotonic()
        await held.close_page()
        if held.taken < goal:
            # The broker returns what was on its way to a cancelled consumer. The next count must
            # show it, and a return takes about as long as the cancel did.
            await asyncio.sleep(POLL + 2 * (time.monotonic() - began))
        return held.taken >= goal

    async def _visit_up_to(self, last: int, visit: Visit) -> None:
        unread, largest = self._unread, 0
        while self._visited < last:
            await asyncio.sleep(0)  # the socket is read, and the inbox passes on what it kept back
            if self._inbox.fault is not None:
                raise Unavailable(f"cannot read queue {self._queue}: {self._inbox.fault}")
            batch = [unread.popleft() for _ in range(min(len(unread), last - self._visited, BATCH))]
            if not batch:
                continue
            if self._expiries is not None:
                self._expiries.add(batch)
            largest = max(largest, *[len(each.body) + len(each.properties) for each in batch])
            self._has_priorities |= any(each.properties[0] & _HAS_PRIORITY for each in batch)
            if not self._is_stopped:
                try:
                    await visit(batch)
                except Exception as fault:  # the queue must still be put in order
                    self._fail(fault)
            self._inbox.forget(range(self._visited + 1, self._visited + len(batch) + 1))
            self._visited += len(batch)
        if largest:
            # A reader that is killed with a whole TTL queue in hand leaves it in order.
            is_hurried = self._expiries is not None and not self.removed
            most = 3 * LARGEST_PAGE if is_hurried else LARGEST_PAGE
            self._size = max(1, min(self._size * 64, most, LARGEST_PAGE_BYTES // largest))

    async def _release(self) -> None:
        """Closing the channel is quickest. But it drops the acks that are not yet on disk, and
        RabbitMQ 4 counts it as a failed delivery, which follows a message to its next queue.
        """
        held = self._held
        held.check()
        self._left = held.taken - held.acked
        if held.acked or self._expiries is not None:
            self._last_returned = await give_back(self._session, self._queue, held, self._expiries)
            await settled_count(self._session, self._queue, SETTLING)
            held.check()
