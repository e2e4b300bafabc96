"""Consuming one queue on a channel of its own."""

import asyncio
import itertools
import math
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from aiormq.abc import AbstractChannel

from twopool.broker.ack_writer import DEEP, AckWriter
from twopool.broker.connection import Connection, never_called
from twopool.broker.inbox import Inbox
from twopool.config import format_duration
from twopool.errors import BrokerError, Unavailable
from twopool.wire.acks import Acks
from twopool.wire.frames import Closed, Delivery, Signal

# A channel keeps back the acks for a quorum queue past the first 32 in flight, and drops them if
# it closes. Only cancelling a consumer flushes them.
SAFE_ACKS = 24

ACKS_TAKE = 0.25  # seconds, as a rule, until the deliveries that they make room for have come
QUEUE_TAKES = 5  # seconds, at most, until a queue with messages has filled a consumer
LOOK_TAKES = 1  # seconds, at most, to find out what became of a lost connection's deliveries

LONGEST_HOLD_MS = 2**32 - 1  # Erlang's timers have a limit
_TIMED_OUT = re.compile(r"acknowledgement on channel \d+ timed out(?:\D+(?<!-)(\d+) ms)?")


class RabbitSubscription:
    """A tag is only ever settled through this object, so it cannot reach a later channel."""

    def __init__(
        self,
        connection: Connection,
        channel: AbstractChannel,
        queue: str,
        inbox: Inbox,
        longest_hold: float | None,
        count_anew: Callable[[str], Awaitable[tuple[int, int]]],
    ):
        """`count_anew` counts a queue's messages and consumers over the next connection."""
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._connection = connection
        self._channel = channel
        self._queue = queue
        self._inbox = inbox
        self._longest_hold = longest_hold
        self._count_anew = count_anew
        self._acks = Acks(channel.number)
        self._writer = AckWriter(self._acks, self._write, self.forget)
        self.ack = self._writer.add
        self._prefetch = 0
        self._changing = asyncio.Lock()
        self._spooled_at = -math.inf
        self._cancelled_up_to: float = 0
        self._node_may_be_dead = False
        self._looking: asyncio.Task[None] | None = None
        self._consumer: str | None = None
        # A closed channel's deliveries go back consumer by consumer, sorted by these names.
        self._consumers = (f"twopool-{count:09}" for count in itertools.count(1))
        connection.transport.listeners[channel.number] = self
        channel.on_consumer_cancel_callbacks.add(lambda _: self._end("the broker cancelled it"))

    @property
    def held(self) -> int:
        return len(self._acks) - len(self._writer.waiting)

    @property
    def spooled(self) -> int:
        return self._inbox.spooled

    @property
    def waited(self) -> float:
        return self._inbox.waited

    @property
    def weight(self) -> int:
        return self._inbox.weight

    async def set_prefetch(self, count: int) -> None:
        async with self._changing:
            if self._inbox.fault is None or self.ended.done():  # else it is about to end
                await self._replace_consumer(count)

    async def backlog(self) -> int:
        """A queue with no leader answers with two zeros, which a consumer of ours belies."""
        ready, consumers = await self._connection.count(self._queue)
        if ready or consumers:
            return ready
        async with self._changing:
            is_paused, newest = self._consumer is None, self._acks.newest
            if is_paused:
                await self._replace_consumer(1)
            try:
                ready = await self._count_while_consuming()
            finally:
                if is_paused:
                    await self._replace_consumer(0)
            return ready + self._acks.newest - newest

    def nack(self, tag: int, *, requeue: bool) -> None:
        self._write(self._acks.nack(tag, requeue=requeue))
        self.forget([tag])

    def forget(self, tags: Iterable[int]) -> None:
        self._inbox.forget(tags)
        if self._inbox.fault is not None:
            self._loop.call_soon(self._end_once_settled)

    def has_stranded(self, tag: int) -> bool:
        """A cluster keeps what a cancelled consumer on a dead node held, until an election."""
        return self._node_may_be_dead and tag <= self._cancelled_up_to

    async def close(self) -> None:
        self._inbox.close()
        self._writer.flush()
        if self._writer.written > SAFE_ACKS and not self.ended.done():
            with suppress(BrokerError):
                if self._consumer is None:
                    await self._replace_consumer(1)
                await self._replace_consumer(0)
        self._end("it was closed")
        await self._connection.close_channel(self._channel)

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        if not self.ended.done():
            self._acks.newest = deliveries[-1].tag
            self._inbox.add(deliveries, settled=self._writer.waiting)
            if self._prefetch >= DEEP:
                self._connection.transport.gather()
            if self._inbox.spooled:
                self._spooled_at = self._loop.time()

    def on_signal(self, signal: Signal) -> None:
        if not isinstance(signal, Closed) or self.ended.done():
            return
        # One address may stand for a cluster, and a node that dies says no goodbye. From 4.3 the
        # broker itself returns what a cancelled consumer held there.
        self._node_may_be_dead = signal.code == 0 and self._connection.version < (4, 3)
        is_ours = self._connection.is_closing
        if not is_ours and any(map(self.has_stranded, self._acks)):
            self._inbox.close()
            self._looking = self._loop.create_task(self._end_after_a_look(signal.text))
        else:
            self._node_may_be_dead = False
            self._end(self._explained(signal.text))

    async def _replace_consumer(self, count: int) -> None:
        """A consumer keeps the prefetch that it began with, so a new one replaces the old."""
        # An ack would send more to the old one, and its cancel returns what is on the way.
        with self._writer.paused(count):
            await self._let_deliveries_come()
            async with self._connection.requests():
                if count:
                    await self._channel.basic_qos(prefetch_count=count)
                await self._cancel()  # first, or later messages would overtake what it returns
                if count:
                    await self._consume(count)

    async def _consume(self, count: int) -> None:
        arguments = {}
        if self._longest_hold is not None and self._connection.takes_consumer_timeout:
            milliseconds = math.ceil(self._longest_hold * 1000)
            arguments["x-consumer-timeout"] = min(milliseconds, LONGEST_HOLD_MS)
        self._consumer, self._prefetch = next(self._consumers), count
        self._writer.written_at = -math.inf
        await self._channel.basic_consume(
            self._queue, never_called, consumer_tag=self._consumer, arguments=dict(arguments)
        )
        if self._connection.version < (4, 0):
            # If its queue is deleted and at once made again, the broker moves a consumer there,
            # and then loses all that it is sent. Under a limit for the whole channel, which a
            # quorum queue otherwise ignores, that move fails, and the consumer is cancelled.
            await self._channel.basic_qos(prefetch_count=65_535, global_=True)

    async def _let_deliveries_come(self) -> None:
        """Until the consumer is full, or its queue has sent all that it has."""
        acks, patience = self._acks, self._loop.time() + QUEUE_TAKES
        room = self._prefetch - sum(tag > self._cancelled_up_to for tag in acks)
        full_at = acks.newest + room
        while acks.newest < full_at and not self.ended.done():
            self._inbox.forget(self._writer.waiting)
            now = self._loop.time()
            is_quiet = now >= max(self._writer.written_at, self._spooled_at) + ACKS_TAKE
            if is_quiet and (now > patience or not await self._has_ready()):
                return
            await asyncio.sleep(0.001)

    async def _has_ready(self) -> bool:
        with suppress(BrokerError):
            return (await self._connection.count(self._queue))[0] > 0
        return False

    async def _count_while_consuming(self) -> int:
        for _ in range(QUEUE_TAKES * 10):
            ready, consumers = await self._connection.count(self._queue)
            if ready or consumers:
                return ready
            await asyncio.sleep(0.1)
        raise Unavailable(f"queue {self._queue} has no leader to count its messages")

    async def _cancel(self) -> None:
        if (old := self._consumer) is not None:
            self._consumer, self._prefetch = None, 0
            self._cancelled_up_to = math.inf
            await self._channel.basic_cancel(old)
            self._cancelled_up_to = self._acks.newest
            self._writer.written = 0

    async def _end_after_a_look(self, cause: str) -> None:
        """A queue counts a cancelled consumer while that holds anything, dead or not."""
        with suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(LOOK_TAKES):
                while self._node_may_be_dead:
                    ready, consumers = await self._count_anew(self._queue)
                    self._node_may_be_dead = consumers > 0 or ready == 0
                    await asyncio.sleep(0.02)
        self._looking = None
        self._end(cause)

    def _end_once_settled(self) -> None:
        """The broker then takes back what the inbox dropped, and keeps its order."""
        is_busy = self._writer.waiting or self._inbox.is_closed
        if self._inbox.is_empty and not is_busy:
            self._end(str(self._inbox.fault))

    def _explained(self, cause: str) -> str:
        found = _TIMED_OUT.search(cause)
        if not found or self._longest_hold is None:
            return cause
        if self._connection.takes_consumer_timeout:
            return f"a delivery was held for over {format_duration(self._longest_hold)}"
        after = f" after {format_duration(int(found[1]) / 1000)}" if found[1] else ""
        return (
            f"the broker took its messages back{after}, so any that still run will run again. "
            f"Set consumer_timeout = {math.ceil(self._longest_hold * 1000)} in rabbitmq.conf, "
            "and raise any consumer-timeout policy to that"
        )

    def _write(self, data: bytes) -> None:
        if data and not self.ended.done():
            self._connection.transport.write(data)

    def _end(self, cause: str) -> None:
        if not self.ended.done():
            self._inbox.close()
            if self._looking is not None:
                self._looking.cancel()
            self.ended.set_result(cause)
