"""`Publisher`: every way to publish, for async and for blocking callers."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from typing import Self, Unpack

from twopool.broker.port import Broker, Sender
from twopool.broker.rabbit import Rabbit
from twopool.clock import Clock
from twopool.config import Settings, load_settings
from twopool.errors import ConfigError, TwopoolError, seconds
from twopool.notes import Place
from twopool.observe import tracing
from twopool.publisher import background
from twopool.publisher.draft import Draft, Options
from twopool.topology.names import Names

MOST_IN_FLIGHT = 1000
MOST_BYTES_IN_FLIGHT = 8 << 20
LONGEST_GATHER = 0.1  # nothing is written while a slow iterator has the loop


class Publisher:
    """It connects when first used, and again whenever it must. `timeout` is each message's."""

    clock = Clock()

    def __init__(self, namespace: str, url: str | None = None, *, timeout: float = 5) -> None:
        self._aim(namespace, url)
        self._timeout = seconds("timeout", timeout)
        self._senders: dict[asyncio.AbstractEventLoop, tuple[Sender, asyncio.Task[None]]] = {}

    def _aim(self, namespace: str, url: str | None) -> None:
        self.settings: Settings = load_settings(url=url)
        self.broker: Broker = Rabbit(self.settings.urls)
        self._names = Names(namespace)

    async def publish(self, route: str, data: object, **options: Unpack[Options]) -> str:
        """Send bytes as they are, and anything else as JSON. Returns its id once confirmed.

        Raises `Unroutable`, `Unavailable` or `Rejected` if it was not published, and
        `OutcomeUnknown` if it may have been.
        """
        draft = Draft(self._names, route, options, self.clock)
        sender = self._sender()
        if draft.is_scheduled:
            await sender.require(self._names.queue(route, Place.SECONDARY))
        with tracing.publishing(route) as trace:
            draft.carry(trace)
            message_id, message = draft.message(data)
            await sender.send(*message)
        return message_id

    async def publish_many(
        self, route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> int:
        """Returns how many, once all are confirmed. An error says how many were, in `published`."""
        if options.get("message_id") is not None:
            raise ConfigError("publish_many gives each message its own message_id")
        if isinstance(items, str | bytes | dict):
            raise ConfigError(f"publish_many takes many items, not one {type(items).__name__}")
        draft = Draft(self._names, route, options, self.clock)
        sender = self._sender()
        if draft.is_scheduled:
            await sender.require(self._names.queue(route, Place.SECONDARY))
        with tracing.publishing(route) as trace:
            draft.carry(trace)
            return await send_all(sender, (draft.message(data)[1] for data in items))

    def publish_sync(self, route: str, data: object, **options: Unpack[Options]) -> str:
        """`publish` for blocking code. Safe in any thread, and after a fork."""
        return background.run(self.publish(route, data, **options))

    def publish_many_sync(
        self, route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> int:
        # A lazy query must run in the caller's thread.
        listed = items if isinstance(items, str | bytes | dict) else list(items)
        return background.run(self.publish_many(route, listed, **options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Wait for what is in flight on this event loop, and close its connection."""
        if entry := self._senders.pop(asyncio.get_running_loop(), None):
            sender, keeper = entry
            await sender.close()
            keeper.cancel()

    def _sender(self) -> Sender:
        loop = asyncio.get_running_loop()
        if loop not in self._senders:
            keeper = loop.create_task(self._close_with_the_loop(), name=background.KEEPER)
            self._senders[loop] = (self.broker.sender("publisher", self._timeout), keeper)
        return self._senders[loop][0]

    async def _close_with_the_loop(self) -> None:
        """`asyncio.run` cancels the tasks that are left, so no connection outlives its loop."""
        loop, keeper = asyncio.get_running_loop(), asyncio.current_task()
        try:
            await loop.create_future()
        except asyncio.CancelledError:
            if loop in self._senders and self._senders[loop][1] is keeper:
                await self.close()


async def send_all(sender: Sender, messages: Iterable[tuple[str, str, bytes, bytes]]) -> int:
    """Keep a bounded number in flight, so that any amount takes the same memory."""
    flight: deque[tuple[asyncio.Future[None], int]] = deque()
    published = size = 0
    landed = time.monotonic()

    async def land(most: int, most_bytes: int) -> None:
        nonlocal published, size, landed
        while len(flight) > most or size > most_bytes:
            await flight[0][0]
            size -= flight.popleft()[1]
            published += 1
        landed = time.monotonic()

    try:
        try:
            for message in messages:
                flight.append((sender.send(*message), len(message[3])))
                size += len(message[3])
                if len(flight) >= MOST_IN_FLIGHT or size >= MOST_BYTES_IN_FLIGHT:
                    await land(MOST_IN_FLIGHT * 3 // 4, MOST_BYTES_IN_FLIGHT * 3 // 4)
                elif time.monotonic() - landed > LONGEST_GATHER:
                    await land(0, 0)
        except Exception:  # a bad item does not take those before it along
            await land(0, 0)
            raise
        await land(0, 0)
    except TwopoolError as error:
        error.published = published
        raise
    finally:
        for future, _ in flight:
            if not future.cancel() and not future.cancelled():
                future.exception()  # the first error speaks for the rest
    return published
