"""Taking a queue's messages in pages, and holding them while only their numbers are kept."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from aiormq.abc import AbstractChannel

from twopool.broker.connection import Connection, never_called
from twopool.broker.port import Receiver
from twopool.errors import BrokerError, Unavailable
from twopool.wire import frames
from twopool.wire.frames import Closed, Delivery, Signal

# For each ack, a channel searches all that it holds. So one that had this many takes no more.
CROWDED = 4000
# RabbitMQ 3 keeps the order of at most this many messages that one request returns.
ORDERLY = 32
WRITING_TAKES = 0.001  # seconds, for the turns of the loop in which a request reaches the socket


@dataclass(slots=True)
class _Channel:
    """One of the channels over which the held deliveries are spread."""

    amqp: AbstractChannel
    before: int  # how many deliveries the earlier channels had
    oldest: int  # no tag below this is held


class _Page(NamedTuple):
    """A run of deliveries on one channel, up to the tag `last`."""

    last: int
    channel: _Channel


class Return(NamedTuple):
    """One request that hands messages back to their queue."""

    first: int
    size: int
    channel: int
    frame: bytes


class Held:
    """Tags count from 1 over all its channels. A message costs one byte once it is passed on.

    Each page has a consumer of its own, so that holding earlier pages does not stall it.
    """

    def __init__(
        self, connection: Connection, queue: str, receiver: Receiver, may_ack: bool
    ) -> None:
        self.taken = 0
        self.acked = 0
        self.lost: str | None = None
        self.stirred = asyncio.Event()
        self._connection = connection
        self._queue = queue
        self._receiver = receiver
        self._may_ack = may_ack
        self._settled = bytearray(1)  # by tag
        self._channels: list[_Channel] = []
        self._pages: list[_Page] = []
        self._opening: asyncio.Task[None] | None = None

    async def open_page(self, size: int) -> None:
        """The broker answers only once it has read the page, so `opened` waits for that."""
        if not self._channels or self._is_crowded():
            amqp = await self._connection.channel()
            self._connection.transport.listeners[amqp.number] = self
            amqp.on_consumer_cancel_callbacks.add(lambda _: self._lose("the broker cancelled it"))
            self._channels.append(_Channel(amqp, self.taken, self.taken + 1))
        amqp = self._channels[-1].amqp
        async with self._connection.requests():
            await amqp.basic_qos(prefetch_count=size)
        self._opening = asyncio.create_task(self._consume(amqp))
        await asyncio.wait([self._opening], timeout=WRITING_TAKES)

    async def opened(self) -> None:
        if (opening := self._opening) is not None:
            self._opening = None
            await opening

    async def _consume(self, amqp: AbstractChannel) -> None:
        async with self._connection.requests():
            await amqp.basic_consume(self._queue, never_called, consumer_tag=self._consumer)

    async def close_page(self) -> None:
        """Only now may its messages be settled, which would otherwise bring more."""
        self.check()
        async with self._connection.requests():
            await self._channels[-1].amqp.basic_cancel(self._consumer)
        self._pages.append(_Page(self.taken, self._channels[-1]))

    @property
    def consumers(self) -> int:
        """As the broker counts them: a cancelled one stays until all of its page is settled."""
        ends = [1, *(page.last + 1 for page in self._pages)]
        return sum(self._settled.find(0, *span) > 0 for span in pairwise(ends))

    def check(self) -> None:
        if self.lost is not None:
            raise Unavailable(f"lost queue {self._queue}: {self.lost}")

    def ack(self, tags: Iterable[int]) -> None:
        """The tags are in rising order."""
        settled = self._settled
        for page, some in groupby(tags, self._page_of()):
            channel, done = page.channel, list(some)
            for tag in done:
                settled[tag] = 1
            self.acked += len(done)
            front = bisect_left(done, self._oldest(channel))
            number, before = channel.amqp.number, channel.before
            parts = [frames.ack(number, tag - before) for tag in done[front:]]
            if front:
                parts.insert(0, frames.ack(number, done[front - 1] - before, multiple=True))
            self.write(b"".join(parts))

    def returns(self, order: Iterable[int], may_mix: Callable[[int], bool]) -> Iterator[Return]:
        """The requests that return what is held in this order, but for a tag that `may_mix`."""
        settled = self._settled
        for page, some in groupby((tag for tag in order if not settled[tag]), self._page_of()):
            channel, run = page.channel, list[int]()
            for tag in some:
                is_oldest = tag == self._oldest(channel)
                if run and not (is_oldest and (len(run) < ORDERLY or may_mix(tag))):
                    yield _return(channel, run, multiple=True)
                    run = []
                settled[tag] = 1
                if is_oldest:
                    run.append(tag)
                else:
                    yield _return(channel, [tag], multiple=False)
            if run:
                yield _return(channel, run, multiple=True)

    def write(self, data: bytes) -> None:
        if self.lost is None:
            self._connection.transport.write(data)

    async def close(self) -> None:
        """The broker takes back what is still held."""
        with suppress(BrokerError):
            await self.opened()
        for channel in self._channels:
            await self._connection.close_channel(channel.amqp)

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        if before := self._channels[-1].before:
            for delivery in deliveries:
                delivery.tag += before
        self.taken += len(deliveries)
        self._settled += bytes(len(deliveries))
        self._receiver(deliveries)
        self.stirred.set()

    def on_signal(self, signal: Signal) -> None:
        if isinstance(signal, Closed):
            self._lose(signal.text)

    @property
    def _consumer(self) -> str:
        """When a channel closes, RabbitMQ 3 returns its pages in the order of these names."""
        return f"twopool-page-{len(self._pages):07}"

    def _is_crowded(self) -> bool:
        has_room = len(self._channels) < self._connection.channel_max // 2
        return self._may_ack and has_room and self.taken - self._channels[-1].before >= CROWDED

    def _oldest(self, channel: _Channel) -> int:
        found = self._settled.find(0, channel.oldest)
        channel.oldest = self.taken + 1 if found < 0 else found
        return channel.oldest

    def _page_of(self) -> Callable[[int], _Page]:
        pages, lasts = self._pages, list(map(attrgetter("last"), self._pages))
        return lambda tag: pages[bisect_left(lasts, tag)]

    def _lose(self, cause: str) -> None:
        self.lost = self.lost or cause
        self.stirred.set()


def _return(channel: _Channel, tags: list[int], *, multiple: bool) -> Return:
    number = channel.amqp.number
    frame = frames.nack(number, tags[-1] - channel.before, requeue=True, multiple=multiple)
    return Return(tags[0], len(tags), number, frame)
