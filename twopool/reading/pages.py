"""Fetching a queue's messages a page at a time, within the byte limit."""

import asyncio
import time
from collections import deque

from twopool.broker.connection import Connection
from twopool.broker.held import Held
from twopool.broker.inbox import Inbox
from twopool.broker.session import RabbitSession
from twopool.errors import Unavailable
from twopool.reading.turns import LINGER, POLL
from twopool.waits import until_set
from twopool.wire.frames import Delivery

BATCH = 1000
SILENCE = 30  # seconds without a delivery, while the broker says that it has some


class Pages:
    """It consumes, because `basic.get` would go through aio-pika's decoder."""

    def __init__(
        self, session: RabbitSession, connection: Connection, queue: str, may_ack: bool
    ) -> None:
        self._session = session
        self._transport = connection.transport
        self._queue = queue
        self._unread: deque[Delivery] = deque()
        self._inbox = Inbox(self._unread.extend)
        self._batch = range(1, 1)  # the tags that were read last
        self._goal = 0
        self.held = Held(connection, queue, self._inbox.add, may_ack)

    async def ask_for(self, size: int) -> None:
        self._goal = self.held.taken + size
        await self.held.open_page(size)

    async def receive(self) -> bool:
        """Wait for the page that was asked for. False if the queue ran out first."""
        await self.held.opened()
        held, heard_at = self.held, time.monotonic()
        while held.taken < self._goal:
            held.stirred.clear()
            await until_set(held.stirred, 2 * POLL)
            held.check()
            if held.stirred.is_set() or time.monotonic() - self._transport.heard_at < POLL:
                heard_at = time.monotonic()
            elif not (await self._session.count(self._queue))[0]:
                break
            elif time.monotonic() - heard_at > SILENCE:
                raise Unavailable(f"queue {self._queue} has messages, but does not deliver them")
        began = time.monotonic()
        await held.close_page()
        if held.taken < self._goal:
            # The broker returns what was on its way to a cancelled consumer. The next count must
            # show it, and a return takes about as long as the cancel did.
            await asyncio.sleep(POLL + 2 * (time.monotonic() - began))
        return held.taken >= self._goal

    async def next_batch(self, last: int) -> list[Delivery]:
        """Empty once the tag `last` was read. The batch before no longer counts as memory."""
        self._inbox.forget(self._batch)
        unread, first = self._unread, self._batch.stop
        while first <= last:
            await asyncio.sleep(0)  # the socket is read, and the inbox passes on what it kept back
            if self._inbox.fault is not None:
                raise Unavailable(f"cannot read queue {self._queue}: {self._inbox.fault}")
            if unread:
                break
        size = min(len(unread), last + 1 - first, BATCH)
        self._batch = range(first, first + size)
        return [unread.popleft() for _ in self._batch]

    async def has_company(self) -> bool:
        return (await self._session.count(self._queue))[1] > self.held.consumers

    async def rest(self) -> int:
        """How many more are ready. A reader that began too late soon hands back its first page."""
        deadline = time.monotonic() + LINGER
        while True:
            ready, consumers = await self._session.count(self._queue)
            if ready or consumers <= self.held.consumers or time.monotonic() > deadline:
                return ready
            await asyncio.sleep(POLL)

    async def close(self) -> None:
        self._inbox.close()
        await self.held.close()
