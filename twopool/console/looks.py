"""Looks at parked and waiting messages. Each reads the queues once, and pages use its copy."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from twopool.config import Config, Settings
from twopool.console.jobs import Job
from twopool.operate.live import open_namespace
from twopool.operate.messages.base import Messages
from twopool.operate.messages.selection import Selection
from twopool.operate.messages.snapshot import Snapshot
from twopool.operate.messages.summary import Summary
from twopool.operate.waiting.ladder import Waiting

T = TypeVar("T")

MOST_LOOKS = 4
SHARED_SECONDS = 1  # a look that ended so lately is as good as a new one
IDLE_SECONDS = 600


class Look:
    """One snapshot, from when it is asked for until nobody has used it for a while."""

    def __init__(self, looks: "Looks", kind: type[Messages], route: str | None, name: str) -> None:
        self.id = name
        self.kind, self.route = kind, route
        self.used = time.monotonic()
        self._looks = looks
        self._readers = 0
        self.is_dropped = False
        self.summary = lru_cache(maxsize=8)(Snapshot.summary)
        self.job: Job[Snapshot] = Job(self._take)

    async def read(self, reader: Callable[[Snapshot], T]) -> T:
        """In a thread. The snapshot stays open until then, even if the look is dropped."""
        assert self.job.result is not None
        self._readers += 1
        try:
            return await asyncio.to_thread(reader, self.job.result)
        finally:
            self._readers -= 1
            self._close_if_unused()

    @property
    def age(self) -> float:
        """Seconds since it ended."""
        return time.time() - self.job.ended if self.job.ended else 0

    def drop(self) -> None:
        self.is_dropped = True
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self.is_dropped and not self._readers and self.job.result:
            self.job.result.close()

    async def _take(self, job: Job[Snapshot]) -> Snapshot:
        looks = self._looks
        async with open_namespace(looks.settings, looks.config, job) as live:
            snapshot = await self.kind(live, Selection(self.route)).snapshot()
        if self.kind is Waiting and not snapshot.left_out:
            by = ("route", "reason")
            looks.on_count(await asyncio.to_thread(snapshot.summary, Selection(), by))
        return snapshot


class Looks:
    """The few latest looks. Everyone who has the console open shares them."""

    def __init__(
        self, settings: Settings, config: Config, on_count: Callable[[Summary], None]
    ) -> None:
        self.settings, self.config, self.on_count = settings, config, on_count
        self._kept: list[Look] = []
        self._began: dict[type[Messages], float] = {}

    def find(self, kind: type[Messages], route: str | None, look_id: str | None) -> Look | None:
        for look in self._kept:
            if look.id == look_id and look.kind is kind and look.route in (None, route):
                look.used = time.monotonic()
                return look
        return None

    def take(self, kind: type[Messages], route: str | None) -> Look:
        """All routes wait in one ladder, so a look at it is always for all."""
        route = None if kind is Waiting else route
        last = next((look for look in self._kept if (look.kind, look.route) == (kind, route)), None)
        if last and last.age < SHARED_SECONDS and not last.job.error:
            return last
        self._drop(lambda look: look is last)
        by_use = sorted(self._kept, key=lambda look: -look.used)
        self._drop(lambda look: look in by_use[MOST_LOOKS - 1 :])
        self._began[kind] = time.monotonic()
        # With the last one's id, whoever was paging through that goes on in this one.
        self._kept.append(
            look := Look(self, kind, route, last.id if last else secrets.token_hex(4))
        )
        return look

    def age(self, kind: type[Messages]) -> float:
        """Seconds since the last look of this kind began."""
        return time.monotonic() - self._began.get(kind, -math.inf)

    def forget(self, kind: type[Messages]) -> None:
        """After an action, they show messages that are gone."""
        self._drop(lambda look: look.kind is kind)

    def expire(self) -> None:
        self._drop(lambda look: time.monotonic() - look.used > IDLE_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(*(look.job.cancel() for look in self._kept))
        self._drop(lambda _: True)

    def _drop(self, is_unwanted: Callable[[Look], bool]) -> None:
        for look in [each for each in self._kept if each.job.ended and is_unwanted(each)]:
            self._kept.remove(look)
            look.drop()
