"""Looking at a route's parked messages, and replaying or deleting them."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from twopool.clock import Clock
from twopool.errors import TopologyError
from twopool.headers import QueueRole
from twopool.operate.live import LiveNamespace
from twopool.operate.parked import export_line
from twopool.operate.parked.message import ParkedMessage, Selection
from twopool.operate.transfer import Copy, Page, move, pages
from twopool.wire.frames import Delivery

MOST_GROUPS = 10_000
OTHER_ERRORS = "(other errors)"


@dataclass(slots=True)
class Group:
    """Messages with the same reason and error. Times are Unix ms."""

    reason: str | None
    error: str | None
    first_id: str | None
    count: int = 0
    oldest: int | None = None
    newest: int | None = None

    def add(self, parked: int | None) -> None:
        self.count += 1
        if parked is not None:
            self.oldest = min(self.oldest or parked, parked)
            self.newest = max(self.newest or parked, parked)


class Replay(NamedTuple):
    replayed: int
    left_expired: int


class Parked:
    """Each method goes once through what is parked when it starts, a page at a time."""

    def __init__(self, live: LiveNamespace, route: str, selection: Selection) -> None:
        self._live = live
        self._route = route
        self._selection = selection
        self._queue = live.names.queue(route, QueueRole.PARKED)
        self._primary_queue = live.names.queue(route, QueueRole.PRIMARY)
        self._demote_after = live.config.route(route).primary.demote_after
        self._now_ms = Clock().unix_ms()

    async def groups(self) -> list[Group]:
        """The largest first."""
        groups: dict[tuple[str | None, str | None], Group] = {}

        async def tally(_: Page, messages: list[ParkedMessage]) -> None:
            for message in messages:
                key = (message.headers.reason, message.headers.error)
                if key not in groups and len(groups) >= MOST_GROUPS:
                    key = (message.headers.reason, OTHER_ERRORS)
                if key not in groups:
                    groups[key] = Group(*key, message.message_id)
                groups[key].add(message.headers.parked)

        await self._go_through(tally)
        return sorted(groups.values(), key=lambda group: -group.count)

    async def show(self, tell: Callable[[ParkedMessage], None]) -> int:
        async def tell_each(_: Page, messages: list[ParkedMessage]) -> None:
            for message in messages:
                await asyncio.to_thread(tell, message)

        return await self._go_through(tell_each, bar=False)

    async def export(self, file: BinaryIO) -> int:
        async def write(_: Page, messages: list[ParkedMessage]) -> None:
            # In a thread, because a slow reader must not stop the heartbeats.
            await asyncio.to_thread(file.writelines, map(export_line.write, messages))

        # Behind a pipe, another program may be writing to the same terminal.
        return await self._go_through(write, bar=file.seekable() and not file.isatty())

    async def replay(self, *, expired: bool) -> Replay:
        left = 0

        def is_wanted(message: ParkedMessage) -> bool:
            nonlocal left
            stays = not expired and message.has_expired(self._now_ms)
            left += stays
            return not stays

        async def send(page: Page, messages: list[ParkedMessage]) -> None:
            copies = {message.tag: self._fresh_copy(message) for message in messages}
            await move(page, self._live.sender, lambda delivery: copies.get(delivery.tag))

        return Replay(await self._go_through(send, is_wanted), left)

    async def purge(self) -> int:
        async def delete(page: Page, messages: list[ParkedMessage]) -> None:
            for message in messages:
                page.source.ack(message.tag)  # the one acknowledgement with no copy and no run

        return await self._go_through(delete)

    def _fresh_copy(self, message: ParkedMessage) -> Copy:
        headers = message.headers.afresh()
        if message.has_expired(self._now_ms):
            headers = headers._replace(expires=None)
        exchange, key, _ = self._live.names.target(self._route, QueueRole.SECONDARY)
        return Copy(exchange, key, *message.envelope.seal(headers))

    async def _go_through(
        self,
        act: Callable[[Page, list[ParkedMessage]], Awaitable[None]],
        is_wanted: Callable[[ParkedMessage], bool] = lambda _: True,
        *,
        bar: bool = True,
    ) -> int:
        """How many were chosen. Whatever `act` does not acknowledge stays parked."""
        session, limit, count = self._live.session, self._selection.limit or math.inf, 0
        if not await session.has_queue(self._queue):
            raise TopologyError(f"there is no queue {self._queue}: run `twopool declare`")
        # What another reader holds would be left out without a word.
        unseen = await self._live.refuse_if_consumed(self._queue)
        quiet = nullcontext(lambda _: None)
        with self._live.progress.bar(self._queue, unseen) if bar else quiet as advance:
            async with aclosing(pages(session, self._queue)) as reading:
                async for page in reading:
                    chosen: list[ParkedMessage] = []
                    for message in filter(self._selection.takes, map(self._open, page.deliveries)):
                        if count + len(chosen) < limit and is_wanted(message):
                            chosen.append(message)
                    await act(page, chosen)
                    advance(len(page.deliveries))
                    unseen -= len(page.deliveries)
                    if (count := count + len(chosen)) >= limit:
                        return count
        if unseen > 0:
            raise TopologyError(
                f"another consumer took {unseen:,} message(s) from {self._queue}: try again"
            )
        return count

    def _open(self, delivery: Delivery) -> ParkedMessage:
        return ParkedMessage.open(delivery, self._primary_queue, self._demote_after, self._now_ms)
