"""Deleting a queue, only on proof that it is empty and that nothing leads to it."""

import asyncio
import time
from collections.abc import Iterable

from twopool.broker import admin
from twopool.broker.management import NoManagement, Record
from twopool.errors import BrokerError, Rejected, TopologyError
from twopool.operate.live import LiveNamespace

POLL_SECONDS = 0.25
SAMPLE_SECONDS = 150  # the broker samples every 5 s, unless it is told to do so less often
TOTALS_SECONDS = 6  # a quorum queue renews its totals every 5 s, with or without statistics
MOST_SAMPLES = 4  # the first two may still show messages that have just left


class NotEmpty(TopologyError):
    """A queue was kept, because it holds a message or may get one."""


async def take_lock(live: LiveNamespace) -> None:
    """Two commands at once could each delete a queue that the other is filling."""
    try:
        await admin.hold_lock(live.session, live.names.lock)
    except Rejected as refusal:
        if refusal.code != 405:
            raise
        raise BrokerError(f"another migration of {live.config.namespace} is running") from None
    if not await asyncio.to_thread(live.management.queue, live.names.lock):
        raise NoManagement("the management API shows another broker or vhost than the AMQP URL")


async def refuse_unless_countable(live: LiveNamespace, queues: Iterable[str]) -> None:
    """A queue that cannot be shown to be empty could be drained, but never deleted."""
    if unknown := sorted(set(queues) - set(await _totals(live))):
        raise NoManagement(f"the management API has no counts for queue {unknown[0]}")


async def delete_if_empty(live: LiveNamespace, queue: str) -> None:
    live.progress.step(f"waiting for the broker to show that {queue} is empty")
    await _two_empty_samples(live, queue)
    await take_lock(live)  # it is gone if the connection was replaced meanwhile
    if await live.bindings(queue):
        raise NotEmpty(f"queue {queue} was kept: something bound it again")
    await _refuse_if_in_use(live, queue)
    live.progress.step(f"deleting {queue}")
    await admin.delete_queue(live.session, queue)


async def _two_empty_samples(live: LiveNamespace, queue: str) -> None:
    """AMQP's count leaves out messages that are unacknowledged or await dead-lettering."""
    seen = {(await _record(live, queue)).get("reductions"), None}
    empty = 0
    for _ in range(MOST_SAMPLES):
        sample = await _fresh_sample(live, queue, seen)
        empty = empty + 1 if sample["messages"] == 0 and not sample.get("messages_dlx") else 0
        if empty == 2:
            return
    raise NotEmpty(
        f"queue {queue} was kept: it may hold messages ({sample['messages_ready']} ready, "
        f"{sample['messages_unacknowledged']} unacknowledged, "
        f"{_dead_letters(sample)} awaiting dead-lettering)"
    )


def _dead_letters(sample: Record) -> int:
    rest = sample["messages"] - sample["messages_ready"] - sample["messages_unacknowledged"]
    return int(sample.get("messages_dlx", rest))


async def _fresh_sample(live: LiveNamespace, queue: str, seen: set[int | None]) -> Record:
    """A sample has no time, but the count of work done by the queue's process grows in each.

    A broker that collects no statistics has no samples, only totals that are renewed on a timer.
    """
    began = time.monotonic()
    while (waited := time.monotonic() - began) < SAMPLE_SECONDS:
        await _refuse_if_in_use(live, queue)  # which also wakes an idle classic queue
        record = await _record(live, queue)
        if record.get("reductions") not in seen and "messages" in record:
            seen.add(record["reductions"])
            return record
        is_time = "reductions" not in record and waited > TOTALS_SECONDS
        if is_time and (record := (await _totals(live)).get(queue, {})):
            return record
        await asyncio.sleep(POLL_SECONDS)
    raise NoManagement(f"queue {queue} was kept: the management API has no fresh counts for it")


async def _refuse_if_in_use(live: LiveNamespace, queue: str) -> None:
    if ready := await live.refuse_if_consumed(queue):
        raise NotEmpty(f"queue {queue} was kept: it holds {ready:,} message(s)")


async def _totals(live: LiveNamespace) -> dict[str, Record]:
    records = await asyncio.to_thread(live.management.queue_totals)
    usable = (r for r in records if "messages" in r and r.get("state") not in ("down", "minority"))
    return {record["name"]: record for record in usable}


async def _record(live: LiveNamespace, queue: str) -> Record:
    return await asyncio.to_thread(live.management.queue, queue) or {}
