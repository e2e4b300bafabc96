"""Publishing that ends in a confirm or in an error, across lost channels and connections."""

import asyncio
from collections import deque

from twopool.broker.backoff import keep_trying, log
from twopool.broker.confirms import Callbacks, Confirms, Outgoing
from twopool.broker.session import RabbitSession
from twopool.errors import (
    AccessRefused,
    BrokerError,
    OutcomeUnknown,
    Rejected,
    Unavailable,
    Unroutable,
)
from twopool.wire import frames
from twopool.wire.frames import Closed, Delivery

PAUSE = 0.2  # before a nacked message is sent again, or a lost connection replaced
FOUND_FOR = 60
TICK = 0.1

_SILENT = "the broker did not answer"
_NACKED = "the queue is full or has no leader"
_CHECK_THE_ROUTE = "check the route's name, and run `twopool declare`"


class RabbitSender:
    """With no `timeout`, it tries until the message is confirmed or its future is cancelled."""

    def __init__(self, session: RabbitSession, timeout: float | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._session = session
        self._timeout = timeout
        self._waiting: deque[Outgoing] = deque()
        self._pending: deque[Outgoing] = deque()  # all that is not done, oldest first
        self._channel: Confirms | None = None
        self._opening: asyncio.Task[None] | None = None
        self._flushing = self._is_closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._ticks = 0
        self._trouble = _SILENT
        self._blocked = False
        self._lost_at = -PAUSE
        self._quiet_until = 0.0
        self._retiring: dict[Confirms, asyncio.Task[None]] = {}
        self._found: dict[str, float] = {}  # each queue, and until when it is taken to exist
        self._looking = asyncio.Lock()

    def send(self, exchange: str, key: str, properties: bytes, body: bytes) -> asyncio.Future[None]:
        future = self._loop.create_future()
        if self._is_closed:
            future.set_exception(Unavailable("the publisher was closed"))
            return future
        message = Outgoing(frames.address(exchange, key), properties, body, future)
        if self._timeout is not None:
            message.deadline = self._ticks + 1 + self._timeout / TICK
            self._pending.append(message)
            self._timer = self._timer or self._loop.call_later(TICK, self._expire)
        self._enqueue(message)
        return future

    async def require(self, queue: str) -> None:
        if self._found.get(queue, 0) > self._loop.time():
            return
        try:
            async with asyncio.timeout(self._timeout), self._looking:
                if self._found.get(queue, 0) <= self._loop.time():
                    await self._look_for(queue)
        except TimeoutError:
            raise Unavailable(self._trouble) from None

    async def _look_for(self, queue: str) -> None:
        while True:
            if self._is_closed:
                raise Unavailable("the publisher was closed")
            try:
                found = await self._session.has_queue(queue)
                break
            except AccessRefused:
                raise
            except Unavailable as fault:
                self._trouble = str(fault)
                await asyncio.sleep(PAUSE)
        if not found:
            raise Unroutable(f"there is no queue {queue}: {_CHECK_THE_ROUTE}")
        self._found[queue] = self._loop.time() + FOUND_FOR

    async def close(self) -> None:
        """What has a deadline is seen through to it first."""
        while self._pending:
            await asyncio.wait([message.future for message in self._pending])
            _drop_done(self._pending)
        for cancellable in (self._opening, self._timer, *self._retiring.values()):
            if cancellable is not None:
                cancellable.cancel()
        self._is_closed = True
        await self._session.close()

    def _enqueue(self, message: Outgoing) -> None:
        self._waiting.append(message)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Once a turn of the loop, so that many messages share one write."""
        self._flushing = False
        _drop_done(self._pending)
        _drop_done(self._waiting)
        channel, waiting, parts = self._channel, self._waiting, []
        if channel is None:
            if waiting and self._opening is None and not self._is_closed:
                self._opening = self._loop.create_task(self._open())
            return
        self._report_block(channel.blocked)
        room = frames.room_for_properties(channel.connection.frame_max)
        while waiting and channel.has_room_for(waiting[0]):
            message = waiting.popleft()
            if len(message.properties) > room:
                _fail(message, Rejected(f"the headers are over the broker's limit of {room} bytes"))
            if not message.future.done():
                parts.append(channel.frame(message))
        if parts:
            channel.connection.transport.write(b"".join(parts))

    async def _open(self) -> None:
        await asyncio.sleep(self._lost_at + PAUSE - self._loop.time())
        await keep_trying("publish", longest=1)(self._open_channel)
        self._opening = None
        self._flush_soon()

    async def _open_channel(self) -> None:
        _drop_done(self._waiting)
        if not self._waiting:
            return
        try:
            connection = await self._session.connection()
            channel = await connection.channel(confirms=True)
        except BrokerError as fault:
            self._trouble = str(fault)
            if self._timeout is None or not isinstance(fault, AccessRefused):
                raise
            for message in self._waiting:
                self._give_up(message, AccessRefused)
            return
        self._trouble = _SILENT
        on = Callbacks(self._returned, self._nacked, self._closed, self._flush_soon)
        self._channel = Confirms(connection, channel, on)

    def _report_block(self, reason: str | None) -> None:
        if reason is not None and not self._blocked:
            self._trouble = f"the broker blocks publishing: {reason}"
            log.warning("%s", self._trouble)
        elif reason is None and self._blocked:
            self._trouble = _SILENT
            log.info("the broker takes messages again")
        self._blocked = reason is not None

    def _returned(self, message: Outgoing) -> None:
        to = Delivery(0, False, message.address, b"", b"")
        text = f"exchange {to.exchange!r} has no queue for {to.routing_key!r}"
        _fail(message, Unroutable(f"{text}: {_CHECK_THE_ROUTE}"))

    def _nacked(self, message: Outgoing) -> None:
        message.writes -= 1
        message.nacked = True
        self._loop.call_later(PAUSE, self._enqueue, message)
        if self._channel is not None and self._channel not in self._retiring:
            self._retiring[self._channel] = self._loop.create_task(self._replace(self._channel))

    async def _replace(self, channel: Confirms) -> None:
        """On RabbitMQ 3, a channel that first meets a queue without its leader nacks for ever."""
        if self._loop.time() > self._quiet_until:
            self._quiet_until = self._loop.time() + 60
            log.warning("the broker does not take a message, which is sent again: %s", _NACKED)
        await asyncio.sleep(1)
        if self._channel is channel:
            self._channel = None
            self._flush_soon()
        await channel.retire()
        del self._retiring[channel]

    def _closed(self, channel: Confirms, closed: Closed, unconfirmed: list[Outgoing]) -> None:
        if self._channel is channel:
            self._channel = None
        refused = channel.connection.is_open
        one_missing_exchange = closed.code == 404 and len({m.address for m in unconfirmed}) == 1
        if refused and (len(unconfirmed) == 1 or one_missing_exchange):
            for message in unconfirmed:
                _fail(message, _refusal(closed))
            return
        if not refused:
            self._trouble, self._lost_at = closed.text, self._loop.time()
        for message in unconfirmed:
            message.alone = refused  # the broker does not say which one it refused
        self._waiting.extendleft(reversed(unconfirmed))

    def _expire(self) -> None:
        """Deadlines count ticks, so time in which the caller blocks the loop fails nothing."""
        self._ticks += 1
        pending = self._pending
        while pending and pending[0].deadline <= self._ticks:
            self._give_up(pending.popleft())
        self._timer = self._loop.call_later(TICK, self._expire) if pending else None
        self._flush_soon()

    def _give_up(self, message: Outgoing, unsent: type[Unavailable] = Unavailable) -> None:
        why = _NACKED if message.nacked else self._trouble
        unknown = OutcomeUnknown(f"sent, but not confirmed: {why}")
        _fail(message, unknown if message.writes else unsent(why))


def _refusal(closed: Closed) -> BrokerError:
    if closed.code == 404:
        missing = closed.text.removeprefix("NOT_FOUND - ")
        return Unroutable(f"{missing}: check the namespace, and run `twopool declare`")
    return Rejected(closed.text, closed.code)


def _fail(message: Outgoing, error: BrokerError) -> None:
    if not message.future.done():
        message.future.set_exception(error)


def _drop_done(messages: deque[Outgoing]) -> None:
    while messages and messages[0].future.done():
        messages.popleft()
