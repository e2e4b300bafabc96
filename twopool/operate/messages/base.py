"""The commands that parked and waiting messages share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from typing import ClassVar

from twopool.broker.port import Sender
from twopool.clock import Clock
from twopool.errors import Rejected, TopologyError
from twopool.operate.live import LiveNamespace
from twopool.operate.messages.hiding import may_hide, wait_until_shown
from twopool.operate.messages.message import StoredMessage
from twopool.operate.messages.selection import Selection
from twopool.operate.messages.snapshot import Snapshot
from twopool.operate.messages.summary import Summary, Tally
from twopool.reading.scan import Copy, Scan
from twopool.reading.turns import settled_count
from twopool.wire.frames import Delivery

Act = Callable[[Scan, list[StoredMessage]], Awaitable[None]]
Reader = Callable[[list[Delivery]], list[StoredMessage]]


class Messages(ABC):
    """Those that a selection chooses. Each method goes through the broker's queues once.

    Progress goes to the namespace's `progress`. Make a new one for each command.
    """

    KIND: ClassVar[str]
    REASONS: ClassVar[tuple[str, ...]]
    DEFAULT_BY: ClassVar[tuple[str, ...]]

    def __init__(self, live: LiveNamespace, selection: Selection) -> None:
        if selection.route is not None:
            live.config.route(selection.route)
        self._live = live
        self._selection = selection
        self._began_ms = Clock().unix_ms()
        self._secondaries = {name: live.secondary(name).target[:2] for name in live.config.routes}

    async def summary(self, by: Sequence[str] = ()) -> Summary:
        """`by` has names from `FACTS`, or sources such as `json:customer`."""
        tally = Tally(by or self.DEFAULT_BY)

        def add(messages: list[StoredMessage]) -> None:
            for message in messages:
                tally.add(message.facts, message)

        await self.look(add)
        return tally.summary(self._selection)

    async def snapshot(self) -> Snapshot:
        """The caller closes it."""
        snapshot = Snapshot(self._open, self._began_ms)
        try:
            await self.look(snapshot.add)
        except BaseException:
            snapshot.close()
            raise
        return snapshot

    async def look(self, see: Callable[[list[StoredMessage]], object]) -> int:
        """`see` must be quick: the messages are held, and other readers wait."""

        async def show(_: Scan, messages: list[StoredMessage]) -> None:
            see(messages)

        return await self._go_through(show, self._first_sight(), only_looks=True)

    async def purge(self) -> int:
        async def delete(scan: Scan, messages: list[StoredMessage]) -> None:
            scan.delete([message.delivery.tag for message in messages])

        return await self._go_through(delete)

    @abstractmethod
    def _queues(self) -> list[str]: ...

    @abstractmethod
    def _scan(self, queue: str, sender: Sender | None) -> tuple[Scan, Reader]:
        """The reader leaves out messages that are no part of this command."""

    @abstractmethod
    def _open(self, route: str, delivery: Delivery) -> StoredMessage: ...

    def _reading(self) -> AbstractAsyncContextManager[None]:
        """What surrounds the scans."""
        return nullcontext()

    def _is_optional(self, queue: str) -> bool:
        """Whether a look goes on without those of its messages that a worker takes."""
        return False

    def _first_sight(self) -> Callable[[StoredMessage], bool] | None:
        """A test that is false for a message which a look meets again."""
        return None

    def _to_secondary(self, route: str, sealed: tuple[bytes, bytes]) -> Copy:
        return Copy(*self._secondaries[route], *sealed)

    async def _go_through(
        self,
        act: Act,
        is_wanted: Callable[[StoredMessage], bool] | None = None,
        *,
        only_looks: bool = False,
    ) -> int:
        """How many were chosen. Whatever `act` does not remove stays."""
        live, selection, queues = self._live, self._selection, self._queues()
        limit, count = math.inf if selection.limit is None else selection.limit, 0
        total = sum([await self._depth(queue) for queue in queues])
        is_unsure = await may_hide(live, queues)

        async def visit(deliveries: list[Delivery]) -> None:
            nonlocal count
            found = (each for each in read(deliveries) if selection.takes_facts(each.facts))
            chosen = []
            for message in filter(selection.takes_content, found) if is_slow else found:
                if is_wanted is None or is_wanted(message):
                    chosen.append(message)
                    if (count := count + 1) >= limit:
                        scan.stop()
                        break
            await act(scan, chosen)
            advance(len(deliveries))

        is_slow = selection.reads_content
        async with self._reading(), AsyncExitStack() as stack:
            advance = stack.enter_context(live.progress.bar(f"{self.KIND} messages", total))
            for queue in queues:
                if count >= limit:
                    break
                is_optional = only_looks and self._is_optional(queue)
                if is_optional and (await settled_count(live.session, queue))[1]:
                    live.progress.step(f"not included: {queue}, which a worker is going through")
                    continue
                scan, read = self._scan(queue, None if only_looks else live.sender)
                try:
                    await scan.run(visit)
                finally:
                    if is_unsure:
                        await wait_until_shown(live, queue, *scan.lasting())
                self._tell_of_missed(scan.missed, queue, is_optional)
        return count

    def _tell_of_missed(self, count: int, queue: str, is_optional: bool) -> None:
        text = f"another consumer took {count:,} message(s) from {queue}: try again"
        if count and not is_optional:
            raise TopologyError(text)
        if count:
            self._live.progress.step(text)

    async def _depth(self, queue: str) -> int:
        try:
            return (await self._live.session.count(queue))[0]
        except Rejected as refusal:
            if refusal.code != 404:
                raise
            raise TopologyError(f"there is no queue {queue}: run `twopool declare`") from None
