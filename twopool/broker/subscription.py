"""Consuming one queue on a channel of its own."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiormq.abc import AbstractChannel

from twopool.broker.ack_writer import AckWriter
from twopool.broker.connection import Connection, never_called
from twopool.broker.port import Receiver
from twopool.errors import BrokerError, Unavailable
from twopool.wire.acks import Acks
from twopool.wire.frames import Closed, Delivery, Signal

# A channel keeps back the acks for a quorum queue past the first 32 in flight, and drops them if
# it closes. Only cancelling a consumer flushes them.
SAFE_ACKS = 24

ACKS_TAKE = 0.25  # seconds, at most, until the deliveries that they make room for have come


class RabbitSubscription:
    """A tag is only ever settled through this object, so it cannot reach a later channel."""

    def __init__(
        self,
        connection: Connection,
        channel: AbstractChannel,
        queue: str,
        receiver: Receiver,
        count: Callable[[str], Awaitable[tuple[int, int]]],
    ):
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._connection = connection
        self._channel = channel
        self._queue = queue
        self._receiver = receiver
        self._count = count
        self._acks = Acks(channel.number)
        self._writer = AckWriter(self._acks, self._write)
        self.ack = self._writer.add
        self._prefetch = 0
        self._cancelled_up_to: float = 0
        self._node_may_be_dead = False
        self._consumer: str | None = None
        self._consumers = (f"twopool-{count}" for count in itertools.count(1))
        connection.transport.listeners[channel.number] = self
        channel.on_consumer_cancel_callbacks.add(lambda _: self._end("the broker cancelled it"))

    @property
    def held(self) -> int:
        return len(self._acks.open) - len(self._writer.waiting)

    async def set_prefetch(self, count: int) -> None:
        """A consumer keeps the prefetch that it began with, so a new one replaces the old."""
        # An ack would send more to the old one, and its cancel returns what is on the way.
        with self._writer.paused(count):
            if count:
                await self._let_deliveries_come()
            async with self._connection.requests():
                if count:
                    await self._channel.basic_qos(prefetch_count=count)
                await self._cancel()  # first, or later messages would overtake what it returns
                if count:
                    self._consumer, self._prefetch = next(self._consumers), count
                    await self._channel.basic_consume(
                        self._queue, never_called, consumer_tag=self._consumer
                    )

    async def backlog(self) -> int:
        """A queue with no leader answers with no messages and no consumers, not even ours."""
        for _ in range(50):
            was_consuming = self._consumer is not None
            ready, consumers = await self._count(self._queue)
            if ready or consumers or not was_consuming:
                return ready
            await asyncio.sleep(0.1)
        raise Unavailable(f"queue {self._queue} has no leader to count its messages")

    def nack(self, tag: int, *, requeue: bool) -> None:
        self._write(self._acks.nack(tag, requeue=requeue))

    def has_stranded(self, tag: int) -> bool:
        """A cluster keeps what a cancelled consumer on a dead node held, until an election."""
        return self._node_may_be_dead and tag <= self._cancelled_up_to

    async def close(self) -> None:
        self._writer.flush()
        if self._writer.written > SAFE_ACKS and not self.ended.done():
            self._receiver = lambda _: None
            with suppress(BrokerError):
                if self._consumer is None:
                    await self.set_prefetch(1)
                await self.set_prefetch(0)
        self._end("it was closed")
        await self._connection.close_channel(self._channel)

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        if not self.ended.done():
            self._acks.delivered(deliveries[-1].tag)
            self._receiver(deliveries)

    def on_signal(self, signal: Signal) -> None:
        if isinstance(signal, Closed):
            self._node_may_be_dead = self._connection.is_clustered and signal.code == 0
            self._end(signal.text)

    async def _let_deliveries_come(self) -> None:
        """Until the consumer is full, or its last acks can bring no more."""
        acks, until = self._acks, self._writer.written_at + ACKS_TAKE
        room = self._prefetch - sum(tag > self._cancelled_up_to for tag in acks.open)
        full_at = acks.newest + room
        while acks.newest < full_at and self._loop.time() < until and not self.ended.done():
            await asyncio.sleep(0.001)

    async def _cancel(self) -> None:
        if (old := self._consumer) is not None:
            self._consumer, self._prefetch = None, 0
            self._cancelled_up_to = math.inf
            await self._channel.basic_cancel(old)
            self._cancelled_up_to = self._acks.newest
            self._writer.written = 0

    def _write(self, data: bytes) -> None:
        if data and not self.ended.done():
            self._connection.transport.write(data)

    def _end(self, cause: str) -> None:
        if not self.ended.done():
            self.ended.set_result(cause)
