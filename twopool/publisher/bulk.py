"""Sending many messages at the broker's pace."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Mapping

from pydantic import BaseModel

from twopool.broker.blocking_future import BlockingFuture
from twopool.broker.blocking_sender import BlockingSender
from twopool.broker.port import Sealed, Sender
from twopool.errors import ConfigError, TwopoolError
from twopool.publisher.options import Options

AnySender = Sender | BlockingSender

MOST_IN_FLIGHT = 1000
MOST_BYTES_IN_FLIGHT = 8 << 20
LONGEST_GATHER = 0.1  # nothing is written while a slow iterator has the loop

_ONE_ITEM = (str, bytes, bytearray, Mapping, BaseModel)  # iterable, but surely a mistake


def check_many(items: Iterable[object], options: Options) -> None:
    if options.get("message_id") is not None:
        raise ConfigError("publish_many gives each message its own message_id")
    if isinstance(items, _ONE_ITEM):
        raise ConfigError(f"publish_many takes many items, not one {type(items).__name__}")


async def send_all(sender: AnySender, messages: Iterable[Sealed]) -> int:
    """Keep a bounded number in flight, so that any amount takes the same memory."""
    flight: deque[tuple[asyncio.Future[None] | BlockingFuture, int]] = deque()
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
