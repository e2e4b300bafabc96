"""Finishing a look at the ladder that was cut short, and so may have left a level out of order.

A reader publishes a note and holds it unacknowledged, on the connection that holds the messages.
If that is lost, the broker takes back the note with them, and a worker finds it. All notes are
alike, so it does not matter whose a reader holds.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from twopool.broker.port import Sender
from twopool.broker.session import RabbitSession
from twopool.errors import BrokerError, Rejected
from twopool.reading.levels import restore_order
from twopool.topology.names import Names
from twopool.waits import until_set
from twopool.wire.frames import Delivery
from twopool.wire.properties import ONLY_PERSISTENT

NOTE_TAKES = 1  # seconds, at most; under an alarm the broker takes none, and looks must still work


class _Notes:
    """Those that one reader holds."""

    def __init__(self) -> None:
        self.tags: list[int] = []
        self.arrived = asyncio.Event()
        self.is_done = False  # they are removed when it lets go

    def receive(self, deliveries: list[Delivery]) -> None:
        self.tags += [each.tag for each in deliveries]
        self.arrived.set()


@asynccontextmanager
async def _holding(session: RabbitSession, names: Names) -> AsyncIterator[_Notes]:
    notes = _Notes()
    subscription = await session.subscribe(names.looks, notes.receive)
    try:
        await subscription.set_prefetch(1)
        yield notes
    finally:
        if notes.is_done:
            subscription.ack(*notes.tags)
        await subscription.close()


@asynccontextmanager
async def noted_look(session: RabbitSession, sender: Sender, names: Names) -> AsyncIterator[None]:
    """A user who may not write a note looks without one."""
    notes = _Notes()
    async with AsyncExitStack() as stack:
        with suppress(Rejected):
            notes = await stack.enter_async_context(_holding(session, names))
            with suppress(BrokerError, TimeoutError):
                note = sender.send(names.looks, "", ONLY_PERSISTENT, b"")
                await asyncio.wait_for(note, NOTE_TAKES)
                notes.is_done = True
        try:
            yield
        except BrokerError:  # after any other fault, or a signal, the scan has restored the order
            notes.is_done = False
            raise


async def finish_looks(session: RabbitSession, names: Names) -> bool:
    """Whether there was one to finish."""
    async with _holding(session, names) as notes:
        await until_set(notes.arrived, NOTE_TAKES)
        if notes.tags:  # or else another worker has it
            await restore_order(session, names)
            notes.is_done = True
    return notes.is_done
