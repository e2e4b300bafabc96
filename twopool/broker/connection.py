"""One AMQP connection: aio-pika for the handshake and requests, and our transport for messages."""

import asyncio
import itertools
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self

import aio_pika
import aiormq
from aiormq.abc import AbstractChannel, AbstractConnection
from yarl import URL

from twopool.broker.backoff import log
from twopool.broker.diagnosis import diagnose
from twopool.broker.dial import CONNECT_TIMEOUT
from twopool.broker.transport import MessageTransport
from twopool.config import describe
from twopool.errors import BrokerError, Rejected, Unavailable
from twopool.wire.frames import FRAME_MAX

HEARTBEAT = 7  # aiormq gives up on a silent peer after 3.5 periods and 3 s: within 30 s
REQUEST_TIMEOUT = 30
CLOSE_TIMEOUT = 1

# When a quorum queue does not answer within 250 ms, the broker says that it is empty.
DOUBTFUL_AFTER = 0.2
COUNT_TRIES = 80

# aiormq takes this long to wind up a refused channel, and logs an error if the loop ends first.
_CLEANUP_TURNS = 12
_FAULTS = (aiormq.AMQPError, OSError, RuntimeError)
_REFUSALS: dict[type[BaseException], int] = {
    aiormq.ChannelAccessRefused: 403,
    aiormq.ChannelNotFoundEntity: 404,
    aiormq.ChannelLockedResource: 405,
    aiormq.ChannelPreconditionFailed: 406,
}


class _Client(aio_pika.Connection):
    """aio-pika's connection, over our transport."""

    def __init__(self, url: URL, name: str, transport: MessageTransport) -> None:
        query = {"heartbeat": str(HEARTBEAT), "name": f"twopool {name}", **url.query}
        super().__init__(url.with_query(query))
        self.kwargs["transport_factory"] = transport

    def __del__(self) -> None:
        """aio-pika's finalizer would close it from whichever thread or forked child runs it."""


class Connection:
    """One open connection: aio-pika for its methods, and the transport for its messages."""

    def __init__(self, url: URL, transport: MessageTransport, client: AbstractConnection) -> None:
        self.url = url
        self.transport = transport
        self.is_closing = False  # at our own wish
        version = str(client.server_properties.get("version"))
        self.version = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self.takes_consumer_timeout = self.version >= (4, 3)
        self.round_trip = math.inf  # seconds, the least that opening a channel took
        self.frame_max = client.connection_tune.frame_max or 2**31
        self.channel_max = client.connection_tune.channel_max or 2047
        self._client = client
        self._spare: list[AbstractChannel] = []
        transport.longest_gap = 1.5 * (client.connection_tune.heartbeat or math.inf)
        # aiormq would reuse a closed channel's number at once, maybe before the broker frees it.
        self._numbers = itertools.cycle(range(1, self.channel_max + 1))
        client.closing.add_done_callback(lambda _: transport.abort("the broker went silent"))

    @classmethod
    async def open(cls, url: URL, name: str) -> Self:
        transport = MessageTransport()
        client = _Client(url, name, transport)
        try:
            await client.connect(CONNECT_TIMEOUT)
        except BaseException as error:
            fault = diagnose(url, transport.closed, error)
            transport.abort("the handshake failed")
            if isinstance(error, Exception) or not _is_being_cancelled():
                raise fault from None
            raise
        assert client.transport is not None
        connection = cls(url, transport, client.transport.connection)
        if connection.frame_max < FRAME_MAX:
            log.warning("the broker's frame_max is lowered: large headers may not be retried")
        return connection

    @property
    def is_open(self) -> bool:
        return self.transport.closed is None

    @asynccontextmanager
    async def requests(self) -> AsyncIterator[None]:
        """Whatever goes wrong inside leaves as `Rejected` or `Unavailable`."""
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                yield
        except (*_FAULTS, asyncio.CancelledError) as error:
            # When a connection dies, aiormq cancels the requests that wait on it.
            if _is_being_cancelled():
                raise asyncio.CancelledError from None
            if type(error) in _REFUSALS:
                for _ in range(_CLEANUP_TURNS):
                    await asyncio.sleep(0)
                raise Rejected(str(error.args[-1]), _REFUSALS[type(error)]) from None
            cause = self.transport.closed.text if self.transport.closed else repr(error)
            raise Unavailable(f"the broker at {describe(self.url)} failed: {cause}") from None

    async def channel(self, *, confirms: bool = False) -> AbstractChannel:
        for number in itertools.islice(self._numbers, 2**16):
            if self.is_open and number not in self._client.channels:
                began = time.monotonic()
                async with self.requests():
                    channel = await self._client.channel(number, publisher_confirms=confirms)
                self.round_trip = min(self.round_trip, time.monotonic() - began)
                if self.is_open:
                    return channel
            if self.transport.closed:
                raise Unavailable(f"lost {describe(self.url)}: {self.transport.closed.text}")
        raise Unavailable("the broker's channel_max allows no more channels")

    @asynccontextmanager
    async def request_channel(self) -> AsyncIterator[AbstractChannel]:
        """A refusal closes it, so no one else uses it meanwhile."""
        channel = self._spare.pop() if self._spare else await self.channel()
        async with self.requests():
            yield channel
        if self._spare:
            await self.close_channel(channel)
        else:
            self._spare.append(channel)

    async def count(self, queue: str) -> tuple[int, int]:
        """Ready messages and consumers. It asks again while the queue is too busy to answer."""
        for _ in range(COUNT_TRIES):
            began = time.monotonic()
            counts = await self.ask_count(queue)
            if any(counts) or time.monotonic() - began < self.round_trip + DOUBTFUL_AFTER:
                return counts
        raise Unavailable(f"queue {queue} is too busy to count its messages")

    async def ask_count(self, queue: str) -> tuple[int, int]:
        async with self.request_channel() as channel:
            reply = await channel.queue_declare(queue, passive=True)
        return reply.message_count or 0, reply.consumer_count or 0

    async def close_channel(self, channel: AbstractChannel) -> None:
        self.transport.listeners.pop(channel.number, None)
        with suppress(BrokerError):
            async with self.requests():
                await channel.close()

    async def close(self) -> None:
        """A blocked or silent broker never answers, so the socket is cut at a deadline."""
        self.is_closing = True
        closing = asyncio.create_task(self._client.close())
        try:
            await asyncio.wait([closing], timeout=CLOSE_TIMEOUT)
        finally:
            self.transport.abort("the connection was closed")
        await asyncio.wait([closing], timeout=CLOSE_TIMEOUT)


async def never_called(_: object) -> None:
    """aiormq wants a consumer's callback, but the transport takes every delivery first."""


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
