"""A publisher's connections: one for each event loop, outliving neither the loop nor its owner."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from twopool.broker.port import Sender

# Each task closes one connection when it is cancelled, as `asyncio.run` does at its end.
_keepers: set[asyncio.Task[None]] = set()


class Senders:
    def __init__(self) -> None:
        self._open: dict[asyncio.AbstractEventLoop, tuple[Sender, asyncio.Task[None]]] = {}
        self._holders: Counter[asyncio.AbstractEventLoop] = Counter()

    def hold(self) -> None:
        self._holders[asyncio.get_running_loop()] += 1

    async def let_go(self) -> None:
        """The last holder on this loop closes its connection."""
        loop = asyncio.get_running_loop()
        self._holders -= Counter([loop])
        if loop not in self._holders:
            await self.close()

    def get(self, make: Callable[[], Sender]) -> Sender:
        loop = asyncio.get_running_loop()
        if (entry := self._open.get(loop)) is None:
            keeper = loop.create_task(self._keep())
            _keepers.add(keeper)
            keeper.add_done_callback(_keepers.discard)
            entry = self._open[loop] = (make(), keeper)
        return entry[0]

    async def close(self) -> None:
        if entry := self._open.pop(asyncio.get_running_loop(), None):
            sender, keeper = entry
            await sender.close()
            keeper.cancel()

    def abandon(self) -> None:
        """Close them all, from any thread."""
        for loop, (_, keeper) in list(self._open.items()):
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(keeper.cancel)

    async def _keep(self) -> None:
        loop = asyncio.get_running_loop()
        with suppress(asyncio.CancelledError):
            await loop.create_future()
        if loop in self._open and self._open[loop][1] is asyncio.current_task():
            await self._open.pop(loop)[0].close()
