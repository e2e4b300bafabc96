"""A lock that needs no other server: an exclusive queue, which ends with its connection."""

import asyncio
from contextlib import suppress
from typing import Self

from aiormq.abc import AbstractChannel

from twopool.broker.connection import Connection, never_called
from twopool.broker.port import Receiver
from twopool.errors import BrokerError, Rejected
from twopool.wire.frames import Closed, Delivery, Signal


class RabbitLock:
    """It consumes its queue, because the broker tells only consumers that a queue is deleted."""

    def __init__(self, connection: Connection, channel: AbstractChannel, name: str) -> None:
        self.receiver: Receiver = lambda _: None  # of what is published to its queue
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._connection = connection
        self._channel = channel
        self._name = name
        self._releasing: asyncio.Task[None] | None = None
        connection.transport.listeners[channel.number] = self
        channel.on_consumer_cancel_callbacks.add(lambda _: self._lose("its queue was deleted"))

    @classmethod
    async def take(cls, connection: Connection, name: str) -> Self | None:
        channel = await connection.channel()
        lock = cls(connection, channel, name)
        is_declared = False
        try:
            async with connection.requests():
                await channel.queue_declare(
                    name, exclusive=True, arguments={"x-queue-type": "classic"}
                )
                is_declared = True
                await channel.basic_consume(name, never_called, no_ack=True)
        except Rejected as refusal:
            if is_declared:
                await lock._delete_queue()
            if refusal.code in (404, 405):  # 404: its last holder's queue is just going
                return None
            raise
        except BaseException:
            # The queue may be ours with nobody to release it, and would lock everyone out.
            connection.transport.abort("a lock was left half taken")
            raise
        return lock

    async def release(self) -> None:
        """Every caller waits for the one delete, which would else hit the next lock's queue."""
        if self._releasing is None:
            self._releasing = asyncio.create_task(self._clean_up(was_held=not self.lost.done()))
            self._lose("it was released")
        await asyncio.shield(self._releasing)

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        self.receiver(deliveries)

    def on_signal(self, signal: Signal) -> None:
        if isinstance(signal, Closed):
            self._lose(signal.text)

    async def _clean_up(self, *, was_held: bool) -> None:
        # In this order, or aiormq would warn of a consumer that the broker has cancelled.
        await self._connection.close_channel(self._channel)
        if was_held:
            await self._delete_queue()

    async def _delete_queue(self) -> None:
        with suppress(BrokerError):  # a lost connection takes the queue with it
            channel = await self._connection.channel()
            async with self._connection.requests():
                await channel.queue_delete(self._name)
            await self._connection.close_channel(channel)

    def _lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)
