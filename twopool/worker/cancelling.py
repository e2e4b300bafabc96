"""Finding the cancelled messages among those that are about to run."""

import asyncio
import logging
import math
from collections import Counter
from contextlib import suppress

from twopool.broker.port import Admin, Exchange
from twopool.clock import Clock
from twopool.errors import BrokerError
from twopool.fleet.cancels import ASK_EVERY, TRUSTED_FOR, CancelReader
from twopool.fleet.store import StoreDown
from twopool.pipeline.consume import Pause
from twopool.pipeline.job import Job
from twopool.pipeline.pool import Pool
from twopool.topology.declare import if_permitted
from twopool.topology.names import Names

log = logging.getLogger("twopool.worker")


class Cancelling:
    """It keeps only which routes have cancels. No other route's runs wait for the store.

    While the store is down, the secondary pools of those routes pause. An exchange marks each of
    them in the broker, for a worker that starts during the outage.
    """

    def __init__(self, store: CancelReader, admin: Admin, names: Names, clock: Clock) -> None:
        self.routes: set[str] = set()
        self.store = store
        self._admin = admin
        self._names = names
        self._now = clock.monotonic
        self._pools: dict[str, Pool] = {}
        self._marked: set[str] = set()
        self._trusted_until = -math.inf
        self._is_down = False

    async def start(self, pools: list[Pool]) -> None:
        self._pools = {pool.spec.name: pool for pool in pools if pool.spec.is_secondary}
        for route, pool in self._pools.items():
            pool.look_up_cancels(_Lookup(self, route))
        if self._pools:
            await self._ask()
        for route in self._pools if self._is_down else ():
            if await if_permitted(self._admin.has_exchange(self._names.cancels(route))):
                self.routes.add(route)
        self._hold_pools()

    async def run(self) -> None:
        while self._pools and self.store.is_remote:
            for route in self.routes - self._marked:
                self._marked.add(route)
                with suppress(BrokerError):
                    await self._admin.declare(Exchange(self._names.cancels(route), "fanout"))
            await asyncio.sleep(ASK_EVERY)
            await self._ask()

    def may_have_cancels(self, route: str) -> bool:
        """A store that is down takes no cancels, so the last answer then stands."""
        return route in self.routes or not (self._is_down or self._now() < self._trusted_until)

    def lost_store(self, fault: StoreDown) -> None:
        if not self._is_down and self.routes:
            text = "Redis is down, so retries and scheduled messages wait on routes that cancel: %s"
            log.warning(text, fault)
        self._is_down = True
        self._hold_pools()

    async def _ask(self) -> None:
        asked = self._now()
        try:
            self.routes = await self.store.in_use(self._pools)
        except StoreDown as fault:
            self.lost_store(fault)
        else:
            self._is_down = False
            self._trusted_until = asked + TRUSTED_FOR if self.store.is_remote else math.inf
            self._hold_pools()

    def _hold_pools(self) -> None:
        for route, pool in self._pools.items():
            pool.pauses.set(Pause.NO_CANCELS, self._is_down and route in self.routes)


class _Lookup:
    """What one route's secondary pool asks."""

    def __init__(self, cancelling: Cancelling, route: str) -> None:
        self._cancelling = cancelling
        self._route = route

    def is_needed(self) -> bool:
        return self._cancelling.may_have_cancels(self._route)

    async def mark(self, jobs: list[Job]) -> None:
        asked = [(job, sending) for job in jobs for sending in job.sendings]
        ids = [sending.message_id for _, sending in asked]
        try:
            times = await self._cancelling.store.times(self._route, ids)
        except StoreDown as fault:
            self._cancelling.lost_store(fault)
        else:
            answers = zip(asked, times, strict=True)
            counts = Counter(job for (job, sending), at in answers if sending.is_cancelled(at))
            for job in jobs:
                job.cancelled = counts[job]
