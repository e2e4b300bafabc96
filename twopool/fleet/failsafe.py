"""A shared store, with process memory standing in while it is down. A doubt drops nothing."""

import asyncio
import logging
from collections.abc import Sequence

import tenacity

from twopool.clock import Clock
from twopool.extras import needs_extra
from twopool.fleet.memory import MemoryStore
from twopool.fleet.store import Finished, Store, StoreDown
from twopool.policy.dedup import UNKNOWN_ENDING, Claim, Ending, Rules, Verdict
from twopool.policy.limits import POLL, Grant, Health, Limits, Refusal, Released

log = logging.getLogger("twopool.dedup")


def open_store(url: str | None, time: Clock) -> Store:
    if not url:
        return MemoryStore(time)
    with needs_extra("redis", "TWOPOOL_DEDUP_URL"):
        from twopool.fleet.redis import RedisStore
    return FailSafe(RedisStore(url, time), time)


class FailSafe:
    """A route that needs one view notices the change by `lapses`, and then takes an owner."""

    def __init__(self, shared: Store, time: Clock) -> None:
        self.lapses = 0
        self._shared = self._store = shared
        self._time = time
        self._probing: asyncio.Task[None] | None = None

    @property
    def clock(self) -> str:
        return self._store.clock

    @property
    def is_shared(self) -> bool:
        return self._store is self._shared

    async def connect(self) -> None:
        try:
            await self._shared.connect()
        except StoreDown as fault:
            self._fall_back(fault)

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        while True:
            store = self._store
            try:
                verdicts = await store.begin(claims, rules)
            except StoreDown as fault:
                self._fall_back(fault)
            else:
                if store is self._store:  # a ticket means nothing to any other store
                    return verdicts

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        try:
            return await self._store.finish(runs, rules)
        except StoreDown as fault:
            self._fall_back(fault)
            return [UNKNOWN_ENDING] * len(runs)

    async def acquire(self, groups: Sequence[str | None], limits: Limits) -> list[Grant | Refusal]:
        store = self._store
        try:
            answers = await store.acquire(groups, limits)
            if store is self._store:
                return answers
        except StoreDown as fault:
            self._fall_back(fault)
        return [Refusal(POLL, is_for_route=True, is_open=False)] * len(groups)

    async def release(self, runs: Sequence[tuple[Grant, Health]], limits: Limits) -> list[Released]:
        try:
            return await self._store.release(runs, limits)
        except StoreDown as fault:
            self._fall_back(fault)
            return [Released(is_forgiven=False, is_open=False)] * len(runs)

    async def close(self) -> None:
        if self._probing is not None:
            self._probing.cancel()
        await self._shared.close()

    def _fall_back(self, fault: StoreDown) -> None:
        if self._store is self._shared:
            log.warning(
                "the dedup store is down, so duplicates may run, and routes take owners: %s",
                fault,
            )
            self._use(MemoryStore(self._time))
            self._probing = asyncio.create_task(self._come_back())

    @tenacity.retry(retry=tenacity.retry_if_exception_type(StoreDown))
    async def _come_back(self) -> None:
        await asyncio.sleep(1)
        await self._shared.connect()
        log.info("the dedup store is back")
        self._use(self._shared)

    def _use(self, store: Store) -> None:
        self._store = store
        self.lapses += 1
