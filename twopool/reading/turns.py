"""One reader of a queue at a time. Whoever holds a message counts as a consumer: that is the lock.

It needs no permission beyond reading, and ends with the reader's connection.
"""

import asyncio
import time
from collections.abc import Callable

from twopool.broker.session import RabbitSession
from twopool.errors import TopologyError

POLL = 0.01
LINGER = 3  # seconds in which a consumer that is leaving goes
PATIENCE = 30  # seconds in which another reader must get on
COURTESY = 0.1  # the last reader must see the queue free before the next one takes it


async def settled_count(
    session: RabbitSession, queue: str, patience: float = LINGER
) -> tuple[int, int]:
    """Ready messages and consumers, once there are none or neither number has moved for a while.

    A quorum queue counts a consumer until its last acks and returns have reached the disk.
    """
    counts = await session.count(queue)
    began = moved_at = time.monotonic()
    # A worker's queue moves for ever, so the whole wait has an end too.
    while counts[1] and (now := time.monotonic()) < min(moved_at + patience, began + patience**2):
        await asyncio.sleep(POLL)
        before, counts = counts, await session.count(queue)
        moved_at = moved_at if counts == before else now
    return counts


async def wait_for_turn(session: RabbitSession, queue: str, tell: Callable[[str], None]) -> int:
    """How many messages are ready, at a moment when nobody else holds any."""
    ready, consumers = await session.count(queue)
    notice = asyncio.get_running_loop().call_later(
        1, tell, f"waiting for another reader of {queue}"
    )
    try:
        while consumers:
            _, consumers = await settled_count(session, queue, PATIENCE)
            if consumers:
                raise TopologyError(f"queue {queue} has {consumers} consumer(s): stop them first")
            await asyncio.sleep(COURTESY)
            ready, consumers = await session.count(queue)
    finally:
        notice.cancel()
    return ready
