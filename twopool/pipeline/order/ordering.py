"""An ordered route's terms, one after another, for as long as this worker may run it."""

import asyncio
import heapq
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from twopool.broker.backoff import keep_trying
from twopool.broker.port import Session
from twopool.errors import Unavailable
from twopool.fleet.reports import MOST_LISTED
from twopool.headers import QueueRole
from twopool.log_limit import LogLimit
from twopool.pipeline.consume import Pause
from twopool.pipeline.order.journal import Entry, Journal
from twopool.pipeline.order.pool import OrderedPool
from twopool.pipeline.order.suspects import Suspects
from twopool.pipeline.order.term import Term
from twopool.pipeline.pool import Services
from twopool.waits import until

log = logging.getLogger("twopool.worker")

STEP = 0.02
LONGEST_WAIT_FOR_RUNS = 10  # that were cut short, and must not overlap their key's next run


class Ordering:
    """A key's messages move between the pools, so a reason to pause either pauses both."""

    def __init__(
        self, pools: Mapping[QueueRole, OrderedPool], session: Session, services: Services
    ) -> None:
        self.term: Term | None = None
        self.is_open = False  # it has a subscription
        self._pools = pools
        self._spec = pools[QueueRole.PRIMARY].spec
        self._session = session
        self._services = services
        self._changed = asyncio.Event()
        self._is_lost = False
        self._warnings = LogLimit(log)
        self._set_recovering(True)
        for pool in pools.values():
            pool.pauses.listeners.append(self._changed.set)

    @property
    def is_wanted(self) -> bool:
        return not any(pool.pauses.reasons - {Pause.RECOVERING} for pool in self._pools.values())

    def lose(self) -> None:
        """Another worker may own the route already, so there is no time to finish."""
        self._is_lost = True
        self._changed.set()

    def facts(self) -> dict[str, Any]:
        records = list(self.term.sequencer.recorded.items()) if self.term else []
        blocked = [(since, name) for name, (_, since, retry, _) in records if retry]
        now_ms, first = self._services.clock.unix_ms(), heapq.nsmallest(MOST_LISTED, blocked)
        oldest = {name.replace("\0", "/"): max(now_ms - at, 0) / 1000 for at, name in first}
        return {
            "blocked_keys": len(blocked),
            "blocked_for": max(oldest.values(), default=0),
            "oldest_blocked": oldest,
            "followers": sum(self.term.sequencer.stored) if self.term else 0,
        }

    async def run(self) -> None:
        while True:
            await keep_trying(f"keep the order of route {self._spec.name}", 1)(self._serve)

    async def _serve(self) -> None:
        while not self.is_wanted:
            await self._wait_for_change()
        services, self._is_lost = self._services, False
        journal = Journal(self._spec, self._session, services.sender, services.clock.monotonic)
        async with AsyncExitStack() as stack:
            stack.push(self._ask_for_repair)
            if not await self._is_alone(journal.queue):
                return
            self.is_open = True
            stack.callback(setattr, self, "is_open", False)
            stack.push_async_callback(journal.close)
            state = await journal.open(services.clock.unix_ms())
            generation = state.generation
            if self.is_wanted and not self._is_lost:
                generation = await self._run_term(journal, state)
            if not self._is_lost:
                await journal.end(generation)

    async def _run_term(self, journal: Journal, state: Entry) -> str:
        """Returns the journal's generation, if the term ends in order."""
        clock, follows_a_crash = self._services.clock, state.term and not state.is_last
        suspects = (
            Suspects(self._spec, self._services.quarantine, clock) if follows_a_crash else None
        )
        self.term = term = Term(self._pools, self._session, journal, state, suspects, clock)
        try:
            await self._follow(term)
        finally:
            await self._close(term)
        return term.sequencer.generation

    async def _is_alone(self, journal: str) -> bool:
        """Until the broker has taken back all that others held, later messages would come first."""
        await self._services.repair.check_may_consume(self._spec.name)
        pools = self._pools.values()
        await until(lambda: not any(p.execution.overdue for p in pools), LONGEST_WAIT_FOR_RUNS)
        queues = [journal, *(pool.consumers[0].queue for pool in pools)]
        began = self._services.clock.monotonic()
        while self.is_wanted and any([(await self._session.count(each))[1] for each in queues]):
            if is_long := self._services.clock.monotonic() - began > 2:
                self._warnings.warning(f"route {self._spec.name} waits for other consumers to go")
            for pool in pools:
                pool.is_waiting_for_others = is_long
            await asyncio.sleep(0.25 if is_long else STEP)
        for pool in pools:
            pool.is_waiting_for_others = False
        return self.is_wanted

    async def _follow(self, term: Term) -> None:
        term.ended.add_done_callback(lambda _: self._changed.set())
        term.start()
        while not self._is_lost and not term.ended.done():
            self._set_recovering(not self.is_wanted)
            if self.is_wanted:
                await self._wait_for_change()
            elif term.is_settled:
                return
            else:
                await asyncio.sleep(STEP)
        if term.ended.done():
            term.ended.result()
        raise Unavailable("its lock was lost")

    async def _close(self, term: Term) -> None:
        self.term = None
        self._set_recovering(True)
        for pool in self._pools.values():
            pool.cut_short()
        await term.close()

    def _ask_for_repair(self, kind: object, *_: object) -> None:
        if kind is not None and kind is not asyncio.CancelledError:
            self._services.repair.request(self._spec.name)

    def _set_recovering(self, holds: bool) -> None:
        for pool in self._pools.values():
            pool.pauses.set(Pause.RECOVERING, holds)

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
