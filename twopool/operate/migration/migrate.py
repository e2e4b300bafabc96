"""Replacing and removing queues under traffic.

All state is on the broker, and each step can be repeated, so a second run finishes a killed one.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import replace

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt

from twopool.broker import admin
from twopool.broker.management import NoManagement
from twopool.broker.port import Exchange, Queue
from twopool.operate.declare import ensure_all, refuse_foreign
from twopool.operate.live import Destination, LiveNamespace
from twopool.operate.migration.deletion import NotEmpty, delete_if_empty, take_lock
from twopool.topology import plan
from twopool.topology.declare import ensure_shared
from twopool.topology.drift import Drift
from twopool.topology.names import Target

ROUNDS = 3  # a message that was in flight, or a worker's repair, may undo one
SETTLE_SECONDS = 1  # a node that crashes just after declaring a queue forgets it


async def migrate(live: LiveNamespace) -> None:
    await take_lock(live)
    drift = await _full_survey(live)
    refuse_foreign(drift)
    outdated = {conflict.item.name for conflict in drift.outdated}
    for name in sorted(outdated | {item.name for item in drift.leftovers if type(item) is Queue}):
        await live.refuse_if_consumed(name)
    await ensure_shared(live.session, live.names)
    routes = {*drift.unfinished, *map(live.names.route_of, outdated)}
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


async def _migrate_route(live: LiveNamespace, route: str, outdated: set[str]) -> None:
    marker = live.names.marker(route)
    live.progress.step(f"marking route {route} as migrating")
    await live.session.declare(Exchange(marker, "fanout"))
    items = plan.for_route(live.names, route, live.config.routes[route])
    queues = (item for item in items if isinstance(item, Queue))
    await _side_by_side(_replace(live, route, q, q.name in outdated) for q in queues)
    live.progress.step(f"releasing route {route}")
    await admin.delete_exchange(live.session, marker)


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
