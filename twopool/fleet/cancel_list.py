"""Which routes have cancels, and in which Redis. The broker keeps this, so every worker sees it."""

import asyncio
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from twopool.fleet.records import Records

READ_EVERY = 60  # seconds, while it has entries: one may have taken another's place
TURN_TAKES = 5  # seconds, at most


class Entry(NamedTuple):
    """A route, and the id of a store that has cancels of it. As JSON, it is a stored format."""

    route: str
    store: str


class CancelList:
    """A worker's copy. While the list does not change, keeping it fresh costs one count."""

    def __init__(self, records: Records, now: Callable[[], float]) -> None:
        self.entries: set[Entry] = set()
        self._records = records
        self._now = now
        self._read_at = -math.inf

    async def refresh(self) -> None:
        is_old = self.entries and self._now() - self._read_at > READ_EVERY
        if await self._count() != len(self.entries) or is_old:
            await self._read()

    async def add(self, wanted: set[Entry]) -> None:
        """Those that it lacks, without a turn: an alarm may keep the broker from confirming."""
        for entry in wanted - self.entries:
            await self._records.add(entry._asdict())

    async def _read(self) -> None:
        """It removes the repeats that racing writers have left."""
        found: set[Entry] = set()
        async with self._records.turn(TURN_TAKES) as turn:
            for number, record in turn.records.items():
                if (entry := _entry(record)) is None or entry in found:
                    turn.remove(number)
                else:
                    found.add(entry)
        self.entries, self._read_at = found, self._now()

    async def _count(self) -> int | None:
        """Another's turn is waited out. To take one for that would make the next worker do so."""
        deadline = self._now() + TURN_TAKES
        while (count := await self._records.count()) is None and self._now() < deadline:
            await asyncio.sleep(random.uniform(0.01, 0.05))
        return count


def _entry(record: Any) -> Entry | None:
    match record:
        case {"route": str(route), "store": str(store)}:
            return Entry(route, store)
    return None
