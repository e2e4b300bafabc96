"""What a namespace's queues hold now, and who reads them."""

import asyncio
from dataclasses import dataclass

from twopool.broker.management import NoManagement, Record
from twopool.errors import Rejected
from twopool.headers import QueueRole
from twopool.operate.live import SWITCH_SECONDS, LiveNamespace
from twopool.policy.ladder import LEVELS


@dataclass(frozen=True)
class QueueStatus:
    """None is unknown: the queue is missing, or the management API has not said."""

    ready: int | None
    consumers: int | None
    in_flight: int | None
    published_per_second: float | None
    acked_per_second: float | None


@dataclass(frozen=True)
class Status:
    namespace: str
    routes: dict[str, dict[QueueRole, QueueStatus]]
    ladder: int
    stray: int
    warnings: list[str]
    not_checked: str | None


async def read_status(live: LiveNamespace) -> Status:
    """Depth and consumers come from AMQP, which is exact. The API's samples lag by seconds."""
    names, not_checked = live.names, None
    try:
        records = {r["name"]: r for r in await asyncio.to_thread(live.management.queues)}
    except NoManagement as fault:
        records, not_checked = {}, f"in-flight counts and rates, because {fault}"

    async def look(queue: str) -> QueueStatus:
        return await _look(live, queue, records.get(queue, {}))

    routes = {
        route: {role: await look(names.queue(route, role)) for role in QueueRole}
        for route in live.config.routes
    }
    levels = [await look(names.level(level)) for level in range(LEVELS)]
    stray = await look(names.stray)
    if doubted := [(route, role) for route in routes for role in _deaf(routes[route])]:
        await asyncio.sleep(SWITCH_SECONDS)
        for route, role in doubted:
            routes[route][role] = await look(names.queue(route, role))
    warnings = _warnings(routes, [*levels, stray])
    if stray.ready:
        warnings.append("stray messages wait for a route that was gone: run `twopool declare`")
    ladder = sum(level.ready or 0 for level in levels)
    return Status(names.namespace, routes, ladder, stray.ready or 0, warnings, not_checked)


def _deaf(queues: dict[QueueRole, QueueStatus]) -> list[QueueRole]:
    return [role for role, queue in queues.items() if _lacks_consumer(role, queue)]


def _lacks_consumer(role: QueueRole, queue: QueueStatus) -> bool:
    needs_one = role in (QueueRole.PRIMARY, QueueRole.SECONDARY) or (
        role is QueueRole.SUSPECT and bool(queue.ready)
    )
    return needs_one and queue.consumers == 0


async def _look(live: LiveNamespace, queue: str, record: Record) -> QueueStatus:
    try:
        ready, consumers = await live.session.count(queue)
    except Rejected as refusal:
        if refusal.code != 404:
            raise
        return QueueStatus(None, None, None, None, None)
    in_flight = record.get("messages_unacknowledged")
    return QueueStatus(ready, consumers, in_flight, _rate(record, "publish"), _rate(record, "ack"))


def _rate(record: Record, event: str) -> float | None:
    if "messages" not in record:  # not sampled yet
        return None
    return float(record.get("message_stats", {}).get(f"{event}_details", {}).get("rate", 0))


def _warnings(
    routes: dict[str, dict[QueueRole, QueueStatus]], shared: list[QueueStatus]
) -> list[str]:
    warnings = [
        f"route {route} has no consumer on: {', '.join(deaf)}"
        for route, queues in routes.items()
        if (deaf := _deaf(queues))
    ]
    every = [*shared, *(queue for queues in routes.values() for queue in queues.values())]
    if missing := sum(queue.ready is None for queue in every):
        warnings.append(f"{missing} queue(s) are missing: run `twopool declare`")
    return warnings
