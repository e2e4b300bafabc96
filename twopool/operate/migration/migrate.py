"""Replacing and removing queues under traffic.

All state is on the broker, and each step can be repeated, so a second run finishes a killed one.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import replace

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt

from twopool.broker import admin
from twopool.broker.management import NoManagement
from twopool.broker.port import Binding, Exchange, Queue
from twopool.errors import Rejected
from twopool.operate.declare import ensure_all, refuse_foreign
from twopool.operate.live import Destination, LiveNamespace
from twopool.operate.migration.deletion import (
    NotEmpty,
    delete_if_empty,
    refuse_unless_countable,
    take_lock,
)
from twopool.topology import plan
from twopool.topology.declare import ensure_shared
from twopool.topology.drift import Drift
from twopool.topology.names import Target
from twopool.wire.properties import NO_PROPERTIES

ROUNDS = 3  # a message that was in flight, or a worker's repair, may undo one
SETTLE_SECONDS = 1  # a node that crashes just after declaring a queue forgets it


async def migrate(live: LiveNamespace) -> None:
    await take_lock(live)
    drift = await _full_survey(live)
    refuse_foreign(drift)
    outdated = {conflict.item.name for conflict in drift.outdated}
    doomed = sorted(outdated | {item.name for item in drift.leftovers if type(item) is Queue})
    for name in doomed:
        await live.refuse_if_consumed(name)
    await refuse_unless_countable(live, doomed)
    if routes := {*drift.unfinished, *map(live.names.route_of, outdated)}:
        await _refuse_unless_movable(live)
    await ensure_shared(live.session, live.names)
    await _side_by_side(
        _migrate_route(live, r, outdated) for r in live.config.routes if r in routes
    )
    # New bindings come before stale ones go, so that no message falls between them.
    await ensure_all(live)
    drift = await _full_survey(live)
    for binding in drift.stale:
        live.progress.step(f"unbinding {binding.queue} from {binding.exchange}")
        await admin.unbind(live.session, binding)
    await _side_by_side(_remove(live, item) for item in drift.leftovers)


async def _full_survey(live: LiveNamespace) -> Drift:
    drift = await live.survey()
    if drift.unchecked:
        raise NoManagement(drift.unchecked)
    return drift


async def _refuse_unless_movable(live: LiveNamespace) -> None:
    """Messages move through the nameless exchange. Try it now, on the lock, which drops them."""
    try:
        await live.sender.send("", live.names.lock, NO_PROPERTIES, b"")
    except Rejected as refusal:
        raise Rejected(
            f"a migration needs write permission on amq.default: {refusal}", refusal.code
        ) from None


async def _migrate_route(live: LiveNamespace, route: str, outdated: set[str]) -> None:
    marker = live.names.marker(route)
    live.progress.step(f"marking route {route} as migrating")
    await live.session.declare(Exchange(marker, "fanout"))
    items = plan.for_route(live.names, route, live.config.routes[route])
    queues = [item for item in items if isinstance(item, Queue)]
    try:
        for queue in queues:
            await _declare_if_absent(live, queue, items)
        await _side_by_side(_replace(live, route, q, q.name in outdated) for q in queues)
    except BaseException:
        live.progress.step(
            f"route {route} is half migrated, and keeps its messages. Run this command again to "
            "finish; to go back, restore the earlier twopool.toml first"
        )
        raise
    live.progress.step(f"releasing route {route}")
    await admin.delete_exchange(live.session, marker)


async def _declare_if_absent(live: LiveNamespace, queue: Queue, items: list[plan.Item]) -> None:
    """The queue that dead-letters to a missing one would never be empty."""
    for name in (queue.name, live.names.holding(queue.name)):
        if await live.session.has_queue(name):
            return
    await live.session.declare(queue)
    for item in items:
        if isinstance(item, Binding) and item.queue == queue.name:
            await live.session.declare(item)


async def _replace(live: LiveNamespace, route: str, queue: Queue, is_outdated: bool) -> None:
    """A queue cannot be renamed, so its traffic and its messages go to another and come back."""
    holding = plan.holding(live.names, queue)
    if is_outdated:
        live.progress.step(f"replacing {queue.name}: no producer may publish to it by that name")
        await _hand_over(live, route, queue.name, holding)
    if await live.session.has_queue(holding.name):
        await _hand_over(live, route, holding.name, queue)


async def _hand_over(live: LiveNamespace, route: str, old: str, new: Queue) -> None:
    live.progress.step(f"declaring {new.name}")
    existed = await live.session.has_queue(new.name)
    await live.session.declare(new)
    await asyncio.sleep(0 if existed else SETTLE_SECONDS)
    destination = Destination(route, Target("", new.name))
    again = retry_if_exception_type(NotEmpty)
    async for attempt in AsyncRetrying(stop=stop_after_attempt(ROUNDS), retry=again, reraise=True):
        with attempt:
            await _rebind(live, old, new.name)
            await live.move(old, lambda _: destination)
            await delete_if_empty(live, old)


async def _rebind(live: LiveNamespace, old: str, new: str) -> None:
    """For a moment both queues get each message: a duplicate is the price of losing none."""
    for binding in await live.bindings(old):
        live.progress.step(f"binding {new} to {binding.exchange}")
        await live.session.declare(replace(binding, queue=new))
        live.progress.step(f"unbinding {old} from {binding.exchange}")
        await admin.unbind(live.session, binding)


async def _remove(live: LiveNamespace, item: Exchange | Queue) -> None:
    if isinstance(item, Queue):
        await delete_if_empty(live, item.name)
    else:
        await admin.delete_exchange(live.session, item.name)


async def _side_by_side(jobs: Iterable[Awaitable[None]]) -> None:
    """Most of the time goes in waiting for samples. A job that fails does not stop the others."""
    faults = [fault for fault in await asyncio.gather(*jobs, return_exceptions=True) if fault]
    for fault in faults:
        if not isinstance(fault, NotEmpty):
            raise fault
    if faults:
        raise NotEmpty("; ".join(map(str, faults)))
