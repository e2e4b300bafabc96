"""Deleting a queue, only on proof that it is empty and that nothing leads to it."""

import asyncio

from twopool.broker import surgery
from twopool.broker.management import NoManagement, Record
from twopool.errors import BrokerError, Rejected, TopologyError
from twopool.operate.site import Site

POLL_SECONDS = 0.25
SAMPLE_SECONDS = 150  # the broker samples every 5 s, unless it is told to do so less often
MOST_SAMPLES = 4  # the first two may still show messages that have just left


class NotEmpty(TopologyError):
    """A queue was kept, because it holds a message or may get one."""


async def take_lock(site: Site) -> None:
    """Two commands at once could each delete a queue that the other is filling."""
    try:
        await surgery.hold_lock(site.session, site.names.lock)
    except Rejected as refusal:
        if refusal.code != 405:
            raise
        raise BrokerError(f"another migration of {site.config.namespace} is running") from None
    if not await asyncio.to_thread(site.management.queue, site.names.lock):
        raise NoManagement("the management API shows another broker or vhost than the AMQP URL")


async def delete_if_empty(site: Site, queue: str) -> None:
    site.progress.step(f"waiting for the broker to show that {queue} is empty")
    await _two_empty_samples(site, queue)
    await take_lock(site)  # it is gone if the connection was replaced meanwhile
    if await site.bindings(queue):
        raise NotEmpty(f"queue {queue} was kept: something bound it again")
    await _refuse_if_in_use(site, queue)
    site.progress.step(f"deleting {queue}")
    await surgery.delete_queue(site.session, queue)


async def _two_empty_samples(site: Site, queue: str) -> None:
    """AMQP's count leaves out messages that are unacknowledged or await dead-lettering."""
    seen = {(await _record(site, queue)).get("reductions"), None}
    empty = 0
    for _ in range(MOST_SAMPLES):
        sample = await _fresh_sample(site, queue, seen)
        empty = empty + 1 if sample["messages"] == 0 and not sample.get("messages_dlx") else 0
        if empty == 2:
            return
    raise NotEmpty(
        f"queue {queue} was kept: it may hold messages ({sample['messages_ready']} ready, "
        f"{sample['messages_unacknowledged']} unacknowledged, "
        f"{sample.get('messages_dlx', 0)} awaiting dead-lettering)"
    )


async def _fresh_sample(site: Site, queue: str, seen: set[int | None]) -> Record:
    """A sample has no time, but the count of work done by the queue's process grows in each."""
    for _ in range(int(SAMPLE_SECONDS / POLL_SECONDS)):
        await _refuse_if_in_use(site, queue)  # which also wakes an idle classic queue
        record = await _record(site, queue)
        if record.get("reductions") not in seen and "messages" in record:
            seen.add(record["reductions"])
            return record
        await asyncio.sleep(POLL_SECONDS)
    raise NoManagement(f"queue {queue} was kept: the management API has no fresh counts for it")


async def _refuse_if_in_use(site: Site, queue: str) -> None:
    await site.refuse_if_consumed(queue)
    ready, _ = await site.session.count(queue)
    if ready:
        raise NotEmpty(f"queue {queue} was kept: it holds {ready:,} message(s)")


async def _record(site: Site, queue: str) -> Record:
    return await asyncio.to_thread(site.management.queue, queue) or {}
