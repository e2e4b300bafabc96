"""Publishing that ends in a confirm or in an error, across lost channels and connections."""

import asyncio
import time
from typing import cast

from aiormq.abc import AbstractChannel
from yarl import URL

from twopool.broker.backoff import keep_trying
from twopool.broker.confirms import Channel
from twopool.broker.connection import Connection
from twopool.broker.send_queue import PAUSE, TICK, KnownQueues, SendQueue
from twopool.broker.session import RabbitSession
from twopool.errors import AccessRefused, BrokerError, Rejected, Unavailable

# The broker is kept at work while the caller makes more. Once it has plenty, larger lots suit it.
FEWEST_A_WRITE = 32
SHARE_A_WRITE = 4  # one part in so many of those in flight


class RabbitSender:
    """With no `timeout`, it tries until the message is confirmed or its future is cancelled."""

    def __init__(self, session: RabbitSession, timeout: float | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._session = session
        self._timeout = timeout
        self._queue = SendQueue(timeout, self._flush_soon, self._loop.call_later)
        self._opening: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._flushing = self._is_closed = False
        self._until_write = FEWEST_A_WRITE
        self._timer: asyncio.TimerHandle | None = None
        self._known = KnownQueues()
        self._looking = asyncio.Lock()

    @property
    def url(self) -> URL | None:
        return self._queue.url

    def send(self, exchange: str, key: str, properties: bytes, body: bytes) -> asyncio.Future[None]:
        future = self._loop.create_future()
        if self._is_closed:
            future.set_exception(Unavailable("the publisher was closed"))
            return future
        self._queue.add(exchange, key, properties, body, future)
        self._until_write -= 1
        if not self._flushing:
            self._flush_soon()
        elif self._until_write <= 0:
            self._write()
        return future

    async def require(self, queue: str) -> None:
        if queue in self._known:
            return
        try:
            async with asyncio.timeout(self._timeout), self._looking:
                if queue not in self._known:
                    self._known.note(queue, await self._look_for(queue))
        except TimeoutError:
            raise Unavailable(self._queue.trouble) from None

    async def _look_for(self, queue: str) -> bool:
        while not self._is_closed:
            try:
                return await self._session.has_queue(queue)
            except Rejected as refusal:
                return self._known.may_exist(refusal)
            except AccessRefused:
                raise
            except Unavailable as fault:
                self._queue.trouble = str(fault)
                await asyncio.sleep(PAUSE)
        raise Unavailable("the publisher was closed")

    async def close(self) -> None:
        """What has a deadline is seen through to it first."""
        while futures := [m.future for m in self._queue.pending if not m.future.done()]:
            await asyncio.wait(cast(list[asyncio.Future[None]], futures))
        for cancellable in (self._opening, self._timer, *self._closing):
            if cancellable is not None:
                cancellable.cancel()
        self._is_closed = True
        await self._session.close()

    def _flush_soon(self) -> None:
        if not self._flushing and not self._is_closed:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Once a turn of the loop, so that many messages share one write."""
        self._flushing = False
        queue = self._queue
        if self._is_closed:
            return
        if queue.has_waiting() and queue.confirms is None and self._opening is None:
            self._opening = self._loop.create_task(self._open())
        if queue.pending and self._timer is None:
            self._timer = self._loop.call_later(TICK, self._tick)
        self._write()

    def _write(self) -> None:
        self._queue.flush()
        in_flight = self._queue.confirms.in_flight if self._queue.confirms else 0
        self._until_write = max(in_flight // SHARE_A_WRITE, FEWEST_A_WRITE)

    def _tick(self) -> None:
        self._timer = None
        self._queue.tick()
        self._flush_soon()

    async def _open(self) -> None:
        await asyncio.sleep(max(self._queue.reopen_at - time.monotonic(), 0))
        await keep_trying("publish", longest=1)(self._open_channel)
        self._opening = None
        self._flush_soon()

    async def _open_channel(self) -> None:
        if not self._queue.has_waiting():
            return
        try:
            connection = await self._session.connection()
            channel = await connection.channel(confirms=True)
        except BrokerError as fault:
            if self._queue.could_not_open(fault):
                raise
            return
        self._queue.opened(
            Channel(
                connection.url,
                connection.transport,
                channel.number,
                connection.frame_max,
                close=lambda: self._close_channel(connection, channel),
            )
        )

    def _close_channel(self, connection: Connection, channel: AbstractChannel) -> None:
        closing = self._loop.create_task(connection.close_channel(channel))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
