"""What a namespace's queues hold now, who reads them, and what holds them up."""

import asyncio
from collections.abc import Awaitable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from twopool.broker.management import NoManagement, Record
from twopool.clock import Clock
from twopool.errors import Rejected, TopologyError, Unavailable
from twopool.fleet.pauses import PauseRecord
from twopool.fleet.reports import WorkerReport
from twopool.fleet.trouble import explain
from twopool.headers import POOLS, QueueRole
from twopool.operate.live import SWITCH_SECONDS, LiveNamespace
from twopool.operate.notices import Notice, describe_pause, notes_from, warnings_from
from twopool.operate.pauses import read_pauses
from twopool.operate.summaries import RouteSummary, summarise_routes
from twopool.operate.workers import read_fleet
from twopool.topology import plan

T = TypeVar("T")

AT_ONCE = 8  # queues being counted
PAUSES_TAKE = 2  # seconds that it waits for its turn to read them


@dataclass(frozen=True)
class QueueStatus:
    """None is unknown: the queue is missing, or the management API has not said."""

    ready: int | None
    consumers: int | None
    in_flight: int | None
    published_per_second: float | None
    acked_per_second: float | None


Queues = dict[QueueRole, QueueStatus]


@dataclass(frozen=True)
class Status:
    namespace: str
    routes: dict[str, Queues]
    ladder: int
    stray: int
    warnings: list[Notice]
    not_checked: str | None
    overflow: dict[str, int] = field(default_factory=dict)  # of the routes with such queues
    secondary_overflow: dict[str, int] = field(default_factory=dict)  # that pool's part of it
    ladder_is_held: bool = False  # a command is reading it, so its count is too low
    notes: list[Notice] = field(default_factory=list)  # pauses, owners, noisy groups, blocked keys
    pauses: list[PauseRecord] = field(default_factory=list)
    workers: list[WorkerReport] = field(default_factory=list)


async def read_status(live: LiveNamespace, *, series: bool = False) -> Status:
    """Depth and consumers come from AMQP, which is exact. The API's samples lag by seconds."""
    names = live.names
    unchecked: list[str] = []
    try:
        records = {r["name"]: r for r in await asyncio.to_thread(live.management.queues)}
    except NoManagement as fault:
        records, unchecked = {}, [f"in-flight counts and rates, because {fault}"]

    levels = list(names.ladder_queues)
    shared = [*levels, names.stray, names.pauses, names.schedules]
    shared += [names.workers, names.cancels, names.looks]
    own = {r: {role: names.queue(r, role) for role in QueueRole} for r in live.config.routes}
    aside = {route: queues for route in own if (queues := _overflow_queues(live, route, records))}
    every = [*shared, *(q for r in own for q in (*own[r].values(), *aside.get(r, ())))]
    found = await _look_at_all(live, every, records)
    pauses = await _if_able(live, read_pauses(live, PAUSES_TAKE), "pauses", unchecked) or []
    fleet = await _if_able(live, read_fleet(live, series=series), "workers", unchecked)

    def routes() -> dict[str, Queues]:
        return {route: {role: found[q] for role, q in own[route].items()} for route in own}

    def deaf(route: str, queues: Queues) -> list[QueueRole]:
        return _deaf(route, queues, pauses, reported.get(route))

    workers = fleet.workers if fleet else []
    reported = summarise_routes(workers)
    if doubted := [own[r][role] for r, queues in routes().items() for role in deaf(r, queues)]:
        await asyncio.sleep(SWITCH_SECONDS)
        found |= await _look_at_all(live, doubted, records)

    warnings, now = list[Notice](), Clock().unix_ms()
    for route, counted in routes().items():
        is_unreported = fleet is not None and route not in reported
        warnings += _route_warnings(route, counted, deaf(route, counted), is_unreported)
    warnings += warnings_from(reported)
    if fleet and fleet.silent:
        warnings.append(Notice(f"{fleet.silent} worker(s) are connected, but did not answer"))
    if missing := sum(queue.ready is None for queue in found.values()):
        warnings.append(Notice(f"{missing} queue(s) are missing: run `twopool declare`"))
    if stray := found[names.stray].ready or 0:
        text = "stray messages wait for a route that was gone: run `twopool declare`"
        warnings.append(Notice(text))

    def total(queues: list[str]) -> int:
        return sum(found[queue].ready or 0 for queue in queues)

    return Status(
        names.namespace,
        routes(),
        total(levels),
        stray,
        warnings,
        "; ".join(unchecked) or None,
        overflow={route: total(queues) for route, queues in aside.items()},
        secondary_overflow={
            route: total([queue for queue in queues if queue.endswith(QueueRole.SECONDARY)])
            for route, queues in aside.items()
        },
        notes=[*(Notice(describe_pause(p, now), p.route) for p in pauses), *notes_from(reported)],
        ladder_is_held=any(found[level].consumers for level in levels),
        pauses=pauses,
        workers=workers,
    )


def _overflow_queues(live: LiveNamespace, route: str, existing: Container[str]) -> list[str]:
    """Those that its settings need, and those that earlier settings have left."""
    needed = plan.further_queues(route, live.config.routes[route])
    names = {each: live.names.queue(*each) for each in plan.overflow_queues(route)}
    return [name for each, name in names.items() if each in needed or name in existing]


async def _if_able(
    live: LiveNamespace, reading: Awaitable[T], what: str, unchecked: list[str]
) -> T | None:
    """The depths are worth showing without it. A missing queue has a warning of its own."""
    try:
        return await reading
    except TopologyError:
        pass
    except Rejected as refusal:
        if refusal.code != 404:
            unchecked.append(f"{what}: {explain(refusal, live.names) or refusal}")
    except Unavailable as fault:
        unchecked.append(f"{what}, because {fault}")
    return None


def _deaf(
    route: str, queues: Queues, pauses: list[PauseRecord], reported: RouteSummary | None
) -> list[QueueRole]:
    """A worker that serves a pool has no consumer while it changes its prefetch, for example."""

    def is_meant(role: QueueRole) -> bool:
        pool = QueueRole.SECONDARY if role is QueueRole.SUSPECT else role
        if reported is not None and pool in reported.serving:
            return True
        return any(each.group is None and each.covers(route, pool) for each in pauses)

    return [r for r, queue in queues.items() if _lacks_consumer(r, queue) and not is_meant(r)]


def _lacks_consumer(role: QueueRole, queue: QueueStatus) -> bool:
    needs_one = role in POOLS or (role is QueueRole.SUSPECT and bool(queue.ready))
    return needs_one and queue.consumers == 0


async def _look_at_all(
    live: LiveNamespace, queues: Iterable[str], records: dict[str, Record]
) -> dict[str, QueueStatus]:
    left, found = iter(queues), {}

    async def look() -> None:
        for queue in left:
            found[queue] = await _look(live, queue, records.get(queue, {}))

    for result in await asyncio.gather(*(look() for _ in range(AT_ONCE)), return_exceptions=True):
        if result is not None:
            raise result
    return found


async def _look(live: LiveNamespace, queue: str, record: Record) -> QueueStatus:
    try:
        ready, consumers = await live.session.count(queue)
    except Rejected as refusal:
        if refusal.code == 403 and queue.startswith(f"{live.names.fleet}:"):
            return QueueStatus(0, None, None, None, None)  # which the lines on workers will say
        if refusal.code != 404:
            raise
        return QueueStatus(None, None, None, None, None)
    in_flight = record.get("messages_unacknowledged")
    return QueueStatus(ready, consumers, in_flight, _rate(record, "publish"), _rate(record, "ack"))


def _rate(record: Record, event: str) -> float | None:
    if "messages" not in record:  # not sampled yet
        return None
    return float(record.get("message_stats", {}).get(f"{event}_details", {}).get("rate", 0))


def _route_warnings(
    route: str, queues: Queues, deaf: list[QueueRole], is_unreported: bool
) -> Iterator[Notice]:
    if deaf:
        yield Notice(f"route {route} has no consumer on: {', '.join(deaf)}", route)
    if is_unreported and any(queues[pool].consumers for pool in POOLS):
        text = "does not report, and may ignore pauses: see its log for what to grant"
        yield Notice(f"route {route} has a consumer that {text}", route)
