"""Finding the cancelled messages among those that are about to run."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable

from twopool.clock import Clock
from twopool.errors import BrokerError, Rejected
from twopool.fleet.cancel_list import CancelList, Entry
from twopool.fleet.cancels import ASK_EVERY, TRUSTED_FOR, CancelReader
from twopool.fleet.store import StoreDown
from twopool.fleet.trouble import Trouble
from twopool.pipeline.consume import Pause
from twopool.pipeline.job import Job
from twopool.pipeline.pool import Pool
from twopool.topology.names import Names

log = logging.getLogger("twopool.worker")

_PURPOSE = "read which routes have cancels"


class Cancelling:
    """It keeps only which routes have cancels. No other route's runs wait for the store.

    A route's secondary pool pauses while its cancels are out of reach: the store is down, or the
    broker's list says that they are in one which this worker does not have.
    """

    def __init__(
        self,
        store: CancelReader | None,
        listed: CancelList,
        names: Names,
        clock: Clock,
        trouble: Trouble,
    ) -> None:
        self.routes: set[str] = set()  # those with cancels in the store
        self.unready: dict[str, str] = {}  # each route with cancels elsewhere, and what to do
        self.store = store
        self._listed = listed
        self._names = names
        self._now = clock.monotonic
        self._trouble = trouble
        self._pools: dict[str, Pool] = {}
        self._own: set[Entry] = set()  # what the list should say of this worker's store
        self._asking = asyncio.Lock()
        self._is_wanted = asyncio.Event()
        self._trusted_until = self._refused_until = -math.inf
        self._is_down = False

    async def start(self, pools: list[Pool]) -> None:
        self._pools = {pool.spec.name: pool for pool in pools if pool.spec.is_secondary}
        for route, pool in self._pools.items():
            pool.look_up_cancels(_Lookup(self, route))
        if self._pools:
            await self._ask_unless_trusted()

    async def run(self) -> None:
        """Without a store, it asks only while secondary runs begin, or are held up."""
        while self._pools:
            if self.store is None and not self.unready:
                await self._is_wanted.wait()
            await asyncio.sleep(ASK_EVERY)
            self._is_wanted.clear()
            async with self._asking:
                await self._ask()
            if not self._own <= self._listed.entries:  # as after a purge, or on a new broker
                await self._use_list(lambda: self._listed.add(self._own))

    def may_have_cancels(self, route: str) -> bool:
        self._is_wanted.set()
        return route in self.routes or not self._is_trusted

    async def mark(self, route: str, jobs: list[Job]) -> None:
        await self._ask_unless_trusted()
        if self.store is None or route not in self.routes:
            return
        asked = [(job, sending) for job in jobs for sending in job.sendings]
        try:
            times = await self.store.times(route, [sending.message_id for _, sending in asked])
        except StoreDown as fault:
            self._lost_store(fault)
            self._hold_pools()
        else:
            answers = zip(asked, times, strict=True)
            counts = Counter(job for (job, sending), at in answers if sending.is_cancelled(at))
            for job in jobs:
                job.cancelled = counts[job]

    @property
    def _is_trusted(self) -> bool:
        """A store that is down takes no cancels, so the last answer then stands."""
        return self._is_down or self._now() < self._trusted_until

    async def _ask_unless_trusted(self) -> None:
        if not self._is_trusted:
            async with self._asking:
                while not (self._is_trusted or await self._ask()):
                    await asyncio.sleep(ASK_EVERY)

    async def _ask(self) -> bool:
        """False if the broker could not tell. It comes first, as a store has its id by then."""
        asked, store = self._now(), self.store
        is_shared = store is None or store.is_remote
        if is_shared and not await self._use_list(self._listed.refresh):
            return False
        try:
            store_id, self.routes = await store.in_use(self._pools) if store else (None, set())
        except StoreDown as fault:
            self.routes |= {entry.route for entry in self._listed.entries} & self._pools.keys()
            self._lost_store(fault)
        else:
            self._is_down = False
            self._trusted_until = asked + TRUSTED_FOR if is_shared else math.inf
            self._note_elsewhere({e.route for e in self._listed.entries if e.store != store_id})
            self._own = {Entry(route, store_id) for route in self.routes} if store_id else set()
        self._hold_pools()
        return True

    async def _use_list(self, use: Callable[[], Awaitable[None]]) -> bool:
        """A worker that is refused the list goes on without it."""
        if self._now() < self._refused_until:
            return True
        try:
            await use()
        except BrokerError as fault:
            pause = self._trouble.handle(_PURPOSE, fault)
            if not isinstance(fault, Rejected):
                return False
            self._refused_until = self._now() + pause
        else:
            self._trouble.is_over(_PURPOSE)
        return True

    def _note_elsewhere(self, routes: set[str]) -> None:
        before = self.unready
        self.unready = {route: self._explain(route) for route in routes & self._pools.keys()}
        for route in self.unready.keys() - before.keys():
            log.error("%s", self.unready[route], extra={"route": route})

    def _explain(self, route: str) -> str:
        cause = "has no TWOPOOL_DEDUP_URL"
        if self.store is not None:
            cause = "has another in TWOPOOL_DEDUP_URL, or that Redis has lost its data"
        return (
            f"route {route} has cancels in a Redis, but this worker {cause}, so it runs none of "
            f"the route's retries and scheduled messages. Give it the Redis of those who cancel; "
            f"or, to give those cancels up, purge the queue {self._names.cancels}"
        )

    def _lost_store(self, fault: StoreDown) -> None:
        if not self._is_down and self.routes:
            text = "Redis is down, so retries and scheduled messages wait on routes that cancel: %s"
            log.warning(text, fault)
        self._is_down = True

    def _hold_pools(self) -> None:
        for route, pool in self._pools.items():
            is_held = route in self.unready or (self._is_down and route in self.routes)
            pool.pauses.set(Pause.NO_CANCELS, is_held)


class _Lookup:
    """What one route's secondary pool asks."""

    def __init__(self, cancelling: Cancelling, route: str) -> None:
        self._cancelling = cancelling
        self._route = route

    def is_needed(self) -> bool:
        return self._cancelling.may_have_cancels(self._route)

    async def mark(self, jobs: list[Job]) -> None:
        await self._cancelling.mark(self._route, jobs)
