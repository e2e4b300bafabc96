"""A connection that is replaced when it is lost, and the requests made over it."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from typing import Self

from aiormq.abc import AbstractChannel
from yarl import URL

from twopool.broker.backoff import keep_trying, log
from twopool.broker.connection import Connection
from twopool.broker.lock import RabbitLock
from twopool.broker.port import Binding, Exchange, Queue, Receiver
from twopool.broker.subscription import RabbitSubscription
from twopool.config import describe
from twopool.errors import AccessRefused, Rejected, Unavailable

# When a quorum queue does not answer within 250 ms, the broker says that it is empty.
DOUBTFUL_AFTER = 0.2
COUNT_TRIES = 80


class RabbitSession:
    """A `patient` one waits for a lost broker to return. Any other raises `Unavailable`."""

    def __init__(self, urls: Sequence[URL], name: str, *, patient: bool = False) -> None:
        self.reconnects = 0
        self._urls = deque(urls)
        self._name = name
        self._patient = patient
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._spare: list[AbstractChannel] = []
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
            self._spare.clear()
            connection.is_clustered = len(self._urls) > 1
            return connection
        refused = all(isinstance(fault, AccessRefused) for fault in faults)
        raise (AccessRefused if refused else Unavailable)("; ".join(sorted(map(str, faults))))

    @asynccontextmanager
    async def channel(self) -> AsyncIterator[AbstractChannel]:
        """A channel for requests. A refusal closes it, so no one else uses it meanwhile."""
        connection = await self.connection()
        channel = self._spare.pop() if self._spare else await connection.channel()
        async with connection.requests():
            yield channel
        if self._spare or connection is not self._connection:
            await connection.close_channel(channel)
        else:
            self._spare.append(channel)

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
        return await _found(self._ask_count(name))

    async def count(self, queue: str) -> tuple[int, int]:
        """Ready messages and consumers. A queue with no leader has 0, so 0 proves nothing."""
        for _ in range(COUNT_TRIES):
            connection, began = await self.connection(), time.monotonic()
            counts = await self._ask_count(queue)
            if any(counts) or time.monotonic() - began < connection.round_trip + DOUBTFUL_AFTER:
                return counts
        raise Unavailable(f"queue {queue} is too busy to count its messages")

    async def _ask_count(self, queue: str) -> tuple[int, int]:
        async with self.channel() as channel:
            reply = await channel.queue_declare(queue, passive=True)
        return reply.message_count or 0, reply.consumer_count or 0

    async def subscribe(self, queue: str, receiver: Receiver) -> RabbitSubscription:
        connection = await self.connection()
        channel = await connection.channel()
        return RabbitSubscription(connection, channel, queue, receiver, self.count)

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
