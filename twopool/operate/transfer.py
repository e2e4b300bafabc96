"""Going through a queue for an operator's command, and moving messages without losing any."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple

from twopool.broker.port import Sender, Subscription
from twopool.broker.session import RabbitSession
from twopool.errors import BrokerError, Unavailable
from twopool.runtime.settle import ack_if_confirmed
from twopool.wire.frames import Delivery

QUIET = 0.5  # seconds without a delivery, after which the broker is asked what is left
PATIENCE = 60  # such spells in a row, while it says that messages are left
LINGER_POLLS, LINGER_PAUSE = 150, 0.02
LARGEST_PAGE = 2000
LARGEST_PAGE_BYTES = 32 << 20


class Page(NamedTuple):
    source: Subscription
    deliveries: list[Delivery]


class Copy(NamedTuple):
    exchange: str
    key: str
    properties: bytes
    body: bytes


async def settled_count(session: RabbitSession, queue: str) -> tuple[int, int]:
    """Ready messages and consumers, once those that are leaving have had time to go.

    A quorum queue counts a consumer until its last acks and returns have reached the disk.
    """
    for _ in range(LINGER_POLLS):
        ready, consumers = await session.count(queue)
        if not consumers:
            break
        await asyncio.sleep(LINGER_PAUSE)
    return ready, consumers


async def pages(session: RabbitSession, queue: str) -> AsyncGenerator[Page]:
    """What the queue holds now, each message once. Use it under `aclosing`.

    Whatever is not acknowledged is back once it has closed. It consumes, because `basic.get`
    would go through aio-pika's decoder.
    """
    left, _ = await session.count(queue)
    inbox: list[Delivery] = []
    stirred = asyncio.Event()

    def receive(deliveries: list[Delivery]) -> None:
        inbox.extend(deliveries)
        stirred.set()

    async def fill(size: int) -> None:
        quiet = 0
        while len(inbox) < size and not source.ended.done():
            stirred.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(stirred.wait(), QUIET)
            quiet = 0 if stirred.is_set() else quiet + 1
            if quiet >= PATIENCE:
                raise Unavailable(f"queue {queue} has messages, but does not deliver them")
            if quiet and not (await session.count(queue))[0]:
                return  # another consumer has the rest

    source = await session.subscribe(queue, receive)
    try:
        size = 4
        while left > 0:
            # Each page has a consumer of its own, so holding earlier pages does not stall it.
            await source.set_prefetch(min(size, left))
            await fill(min(size, left))
            await source.set_prefetch(0)
            if source.ended.done():
                raise Unavailable(f"lost queue {queue}: {source.ended.result()}")
            if not inbox:
                return
            page, inbox = inbox, []
            left -= len(page)
            largest = max(len(each.body) + len(each.properties) for each in page)
            size = max(1, min(size * 8, LARGEST_PAGE, LARGEST_PAGE_BYTES // largest))
            yield Page(source, page)
    finally:
        is_lost = source.ended.done()
        await source.close()
        if not is_lost:
            with suppress(BrokerError):
                await settled_count(session, queue)


async def move(page: Page, sender: Sender, copy_of: Callable[[Delivery], Copy | None]) -> int:
    """Acknowledge each delivery once its copy is confirmed. One with no copy is left alone."""
    copies = {d.tag: sender.send(*copy) for d in page.deliveries if (copy := copy_of(d))}
    results = await asyncio.gather(*copies.values(), return_exceptions=True)
    for tag, copy_sent in copies.items():
        ack_if_confirmed(page.source, tag, copy_sent)
    for fault in filter(None, results):
        raise fault
    return len(copies)


async def transfer(
    session: RabbitSession,
    sender: Sender,
    queue: str,
    copy_of: Callable[[Delivery], Copy | None],
    progress: Callable[[int], object] = lambda _: None,
) -> int:
    """Move what the queue holds now. `progress` is told how many each page looked at."""
    moved = 0
    async with aclosing(pages(session, queue)) as reading:
        async for page in reading:
            moved += await move(page, sender, copy_of)
            progress(len(page.deliveries))
    return moved
