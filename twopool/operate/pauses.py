"""Stopping and starting a route's work over the whole fleet."""

import asyncio
import getpass
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from twopool.clock import Clock
from twopool.errors import (
    BrokerError,
    ConfigError,
    OutcomeUnknown,
    Rejected,
    TopologyError,
    Unavailable,
)
from twopool.errors import seconds as checked_seconds
from twopool.fleet.pauses import NEWS, PauseList, PauseRecord, as_news
from twopool.fleet.peers import news
from twopool.fleet.records import Records
from twopool.fleet.trouble import explain
from twopool.operate.live import LiveNamespace

PATIENCE = 40  # seconds; the turn of a program that froze ends when its heartbeats lapse
STORE_SECONDS = 10
NEWS_SECONDS = 1
LONGEST_BY = 200


@dataclass(frozen=True)
class Resumed:
    lifted: list[PauseRecord]
    left: list[PauseRecord]  # the route's other pauses


async def pause(
    live: LiveNamespace,
    route: str,
    pool: str | None = None,
    group: str | None = None,
    seconds: float | None = None,
    by: str | None = None,
) -> PauseRecord:
    """It replaces a pause of the same pool and group. `by` is this user and machine if unset."""
    now = Clock().unix_ms()
    until = None if seconds is None else now + round(checked_seconds("seconds", seconds) * 1000)
    if until is not None and until <= now:
        raise ConfigError("a pause must last longer than 0s")
    wanted = PauseRecord(route, pool, group, now, until, (by or _this_user())[:LONGEST_BY])
    wanted.check(live.config)
    async with _changing(live) as pauses:
        return await pauses.add(wanted)


async def resume(
    live: LiveNamespace, route: str, pool: str | None = None, group: str | None = None
) -> Resumed:
    """Without a pool, both are resumed. A group's pause is lifted only by naming the group."""
    async with _changing(live) as pauses:
        # A pause that exists can be lifted, whatever the file says by now.
        if not any(each.scope == (route, pool or each.pool, group) for each in pauses.stored):
            PauseRecord(route, pool, group).check(live.config)
        lifted = await pauses.lift(route, pool, group)
        return Resumed(lifted, [each for each in pauses.in_force if each.route == route])


async def read_pauses(live: LiveNamespace, patience: float = PATIENCE) -> list[PauseRecord]:
    """Those in force. It takes a turn only if there may be any."""
    records = Records(live.session, live.sender, live.names.pauses)
    if await records.count() == 0:
        return []
    async with records.turn(patience) as turn:
        in_force = PauseList(turn, Clock().unix_ms()).in_force
    return sorted(in_force, key=lambda each: (each.route, each.group or "", each.pool or ""))


@asynccontextmanager
async def _changing(live: LiveNamespace) -> AsyncIterator[PauseList]:
    """The news goes out within the turn, so workers hear of changes in their order."""
    try:
        async with Records(live.session, live.sender, live.names.pauses).turn(PATIENCE) as turn:
            pauses = PauseList(turn, Clock().unix_ms())
            async with asyncio.timeout(STORE_SECONDS):
                yield pauses
            with suppress(BrokerError, TimeoutError):  # workers also look for themselves
                async with asyncio.timeout(NEWS_SECONDS):
                    await live.sender.send(*news(live.names, NEWS, "", as_news(pauses.stored)))
    except (TimeoutError, OutcomeUnknown):
        raise Unavailable(
            "the broker did not confirm the change, as under a memory or disk alarm: "
            "`twopool status` shows whether it holds"
        ) from None
    except Rejected as refusal:
        if refusal.code == 404:
            raise TopologyError("the queue of pauses is missing: run `twopool declare`") from None
        advice = explain(refusal, live.names)
        raise Rejected(f"{refusal}: {advice}" if advice else str(refusal), refusal.code) from None


def _this_user() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()
