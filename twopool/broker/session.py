"""A connection that is replaced when it is lost, and the requests made over it."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from typing import Self

from aiormq.abc import AbstractChannel
from yarl import URL

from twopool.broker.backoff import keep_trying, log
from twopool.broker.connection import Connection
from twopool.broker.inbox import Inbox
from twopool.broker.lock import RabbitLock
from twopool.broker.port import Binding, Exchange, Queue, Receiver
from twopool.broker.subscription import RabbitSubscription
from twopool.config import describe
from twopool.errors import AccessRefused, Rejected, Unavailable


class RabbitSession:
    """A `patient` one waits for a lost broker to return. Any other raises `Unavailable`.

    Both raise `AccessRefused`, which waiting does not mend. One that `gathers` takes a
    stream of deliveries in fewer reads, and each a few milliseconds later.
    """

    def __init__(
        self, urls: Sequence[URL], name: str, *, patient: bool = False, gathers: bool = False
    ) -> None:
        self.reconnects = 0
        self._urls = deque(urls)
        self._name = name
        self._patient = patient
        self._gathers = gathers
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._locks: dict[str, RabbitLock] = {}
        self._locking = asyncio.Lock()

    @property
    def heard_at(self) -> float:
        return self._connection.transport.heard_at if self._connection else -math.inf

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def connect(self) -> None:
        await self._connect(patient=False)

    async def connection(self) -> Connection:
        return await self._connect(self._patient)

    async def _connect(self, patient: bool) -> Connection:
        async with self._connecting:
            if self._connection is None or not self._connection.is_open:
                opening = keep_trying(f"connect ({self._name})")
                self._connection = await (opening(self._open) if patient else self._open())
            return self._connection

    async def _open(self) -> Connection:
        if self._connection is not None and self._connection.url == self._urls[0]:
            self._urls.rotate(-1)  # the node that just failed is tried last
        faults = []
        for _ in range(len(self._urls)):
            try:
                connection = await Connection.open(self._urls[0], self._name)
            except Unavailable as fault:
                faults.append(fault)
                self._urls.rotate(-1)
                continue
            if self._connection is not None:
                self.reconnects += 1
                log.info("reconnected to %s (%s)", describe(connection.url), self._name)
            connection.transport.may_gather = self._gathers
            return connection
        # Else one node that stays down would keep a patient session trying an old password.
        refused = (any if self._patient else all)(isinstance(f, AccessRefused) for f in faults)
        raise (AccessRefused if refused else Unavailable)("; ".join(sorted(map(str, faults))))

    @asynccontextmanager
    async def channel(self) -> AsyncIterator[AbstractChannel]:
        async with (await self.connection()).request_channel() as channel:
            yield channel

    async def declare(self, item: Exchange | Queue | Binding) -> None:
        async with self.channel() as channel:
            match item:
                case Exchange(name, kind, arguments):
                    await channel.exchange_declare(
                        name, exchange_type=kind, durable=True, arguments=dict(arguments)
                    )
                case Queue(name, arguments):
                    await channel.queue_declare(name, durable=True, arguments=dict(arguments))
                case Binding(exchange, queue, key, arguments):
                    await channel.queue_bind(queue, exchange, key, arguments=dict(arguments))

    async def has_exchange(self, name: str) -> bool:
        async def look() -> None:
            async with self.channel() as channel:
                await channel.exchange_declare(name, passive=True)

        return await _found(look())

    async def has_queue(self, name: str) -> bool:
        return await _found((await self.connection()).ask_count(name))

    async def count(self, queue: str) -> tuple[int, int]:
        """Ready messages and consumers. A queue with no leader has 0, so 0 proves nothing."""
        return await (await self.connection()).count(queue)

    async def takes_consumer_timeout(self) -> bool:
        return (await self.connection()).takes_consumer_timeout

    async def subscribe(
        self,
        queue: str,
        receiver: Receiver,
        *,
        longest_hold: float | None = None,
        at_least: int = 1,
    ) -> RabbitSubscription:
        connection, inbox = await self.connection(), Inbox(receiver, at_least)
        channel = await connection.channel()
        return RabbitSubscription(connection, channel, queue, inbox, longest_hold, self.count)

    async def try_lock(self, name: str) -> RabbitLock | None:
        async with self._locking:
            if known := self._locks.get(name):
                if not known.lost.done():
                    return known
                await self._locks.pop(name).release()
            if lock := await RabbitLock.take(await self.connection(), name):
                self._locks[name] = lock
            return lock

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()


async def _found(lookup: Awaitable[object]) -> bool:
    try:
        await lookup
    except Rejected as refusal:
        if refusal.code == 404:
            return False
        raise
    return True
