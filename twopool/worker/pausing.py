"""Obeying operators' pauses."""

import asyncio
import logging
import math

from twopool.clock import Clock
from twopool.errors import BrokerError, Unavailable
from twopool.fleet.pauses import NEWS, PauseList, PauseRecord, from_news
from twopool.fleet.peers import Peers
from twopool.fleet.records import Records
from twopool.fleet.trouble import Trouble
from twopool.pipeline.consume import Pause
from twopool.pipeline.pool import Pool

log = logging.getLogger("twopool.worker")

COUNT_EVERY = 1
READ_EVERY = 60  # while there is any pause
_PURPOSE = "read the pauses, and so may miss one"


class Pausing:
    """It reads the pauses before the worker consumes, and hears of each change from the command.

    News can be lost, as when a memory alarm stops all publishing, so it also counts the records.
    """

    def __init__(self, records: Records, peers: Peers, clock: Clock, trouble: Trouble) -> None:
        self.in_force: list[PauseRecord] = []
        self._records = records
        self._trouble = trouble
        self._clock = clock
        self._pools: list[Pool] = []
        self._stored: list[PauseRecord] = []
        self._read_at = -math.inf
        self._wait: float = COUNT_EVERY
        self._timer: asyncio.TimerHandle | None = None
        peers.on(NEWS, lambda _, data: self.follow(from_news(data)))

    async def start(self, pools: list[Pool]) -> None:
        """Only a refusal lets a worker begin without them."""
        self._pools = pools
        while isinstance(await self._look(), Unavailable):
            await asyncio.sleep(self._wait)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._wait)
            await self._look()

    def follow(self, stored: list[PauseRecord]) -> None:
        self._stored = stored
        self._apply()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def _look(self) -> BrokerError | None:
        try:
            if await self._may_have_changed():
                async with self._records.turn() as turn:
                    self.follow(PauseList(turn, self._clock.unix_ms()).stored)
                self._read_at, self._wait = self._clock.monotonic(), COUNT_EVERY
                self._trouble.is_over(_PURPOSE)
        except BrokerError as fault:
            self._read_at, self._wait = -math.inf, self._trouble.handle(_PURPOSE, fault)
            return fault
        return None

    async def _may_have_changed(self) -> bool:
        age = self._clock.monotonic() - self._read_at
        if age == math.inf or (self._stored and age > READ_EVERY):
            return True
        return await self._records.count() not in (None, len(self._stored))

    def _apply(self) -> None:
        now_ms, routes = self._clock.unix_ms(), {pool.spec.name for pool in self._pools}
        before = self.in_force
        self.in_force = [p for p in self._stored if p.route in routes and p.holds(now_ms)]
        _log_changes(before, self.in_force)
        for pool in self._pools if self.in_force != before else ():
            groups = {p.group for p in self.in_force if p.covers(pool.spec.name, pool.spec.role)}
            pool.pauses.set(Pause.OPERATOR, None in groups)
            pool.set_paused_groups(set(filter(None, groups)))
        self.close()
        if ends := [pause.until for pause in self.in_force if pause.until is not None]:
            seconds = (min(ends) - now_ms) / 1000
            self._timer = asyncio.get_running_loop().call_later(seconds, self._apply)


def _log_changes(before: list[PauseRecord], after: list[PauseRecord]) -> None:
    for pause in set(after) - set(before):
        log.warning("paused %r, as %r asked", str(pause), pause.by, extra={"route": pause.route})
    scopes = {pause.scope for pause in after}
    for pause in before:
        if pause.scope not in scopes:
            log.info("resumed %r", str(pause), extra={"route": pause.route})
