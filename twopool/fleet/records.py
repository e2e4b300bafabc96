"""A few JSON records that must last, kept as the messages of a quorum queue.

Reading a queue hides its messages from others, so readers take turns, under a lock.
"""

import asyncio
import json
import math
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from twopool.broker.port import Sender, Session, Subscription
from twopool.errors import Unavailable
from twopool.wire.frames import Delivery
from twopool.wire.properties import ONLY_PERSISTENT

T = TypeVar("T")

MOST_READ = 10_000
DELIVERIES_TAKE = 10  # seconds, at most

# The broker's lock is a connection's, so the tasks that share one must take turns too.
_users: WeakKeyDictionary[Session, defaultdict[str, asyncio.Lock]] = WeakKeyDictionary()


class Turn:
    """All the records, by number. One that is not JSON reads as None."""

    def __init__(self, send: Callable[[object], Awaitable[None]]) -> None:
        self.records: dict[int, Any] = {}
        self.added = 0
        self.removed: set[int] = set()
        self._send = send

    async def add(self, record: object) -> None:
        """It is stored once this returns."""
        await self._send(record)
        self.added += 1

    def remove(self, number: int) -> None:
        """It goes when the turn ends without an error."""
        self.removed.add(number)


class Records:
    """The queue of this name. An exchange and key lead to it: by default, one of its own name."""

    def __init__(
        self, session: Session, sender: Sender, name: str, via: tuple[str, str] | None = None
    ) -> None:
        self._via = via or (name, "")
        self._session = session
        self._sender = sender
        self._name = name
        self._in_use = _users.setdefault(session, defaultdict(asyncio.Lock))[name]

    async def count(self) -> int | None:
        """A cheap hint, which takes no turn. None while someone has one."""
        ready, consumers = await self._session.count(self._name)
        return None if consumers else ready

    async def add(self, record: object) -> None:
        """It is stored once this returns. It needs no turn."""
        await self._sender.send(*self._via, *as_message(record))

    @asynccontextmanager
    async def turn(self, patience: float = math.inf) -> AsyncIterator[Turn]:
        """Raises `Unavailable` if someone else's turn outlasts `patience` seconds."""
        session, deadline = self._session, asyncio.get_running_loop().time() + patience
        async with self._in_use, AsyncExitStack() as stack:
            lock = await self._poll(lambda: session.try_lock(f"{self._name}:lock"), deadline)
            stack.push_async_callback(lock.release)
            # The lock of a reader that was killed is free before its messages are back.
            ready = await self._poll(self.count, deadline)
            turn = Turn(self.add)
            async with self._reading(turn, ready) as subscription:
                yield turn
                for number in turn.removed:
                    subscription.ack(number)
            if turn.removed:
                left = await self._poll(self.count, deadline + DELIVERIES_TAKE)
                if left >= len(turn.records) + turn.added:  # nothing confirms an ack
                    raise Unavailable(f"queue {self._name} did not take the change: try again")

    async def finish(self, seconds: float) -> None:
        """Let a turn that has begun end, and begin no more."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._in_use.acquire()

    @asynccontextmanager
    async def _reading(self, turn: Turn, ready: int) -> AsyncIterator[Subscription]:
        deliveries: list[Delivery] = []
        arrived = asyncio.Event()

        def receive(more: list[Delivery]) -> None:
            deliveries.extend(more)
            arrived.set()

        subscription = await self._session.subscribe(self._name, receive, at_least=MOST_READ)
        try:
            # A queue with no leader also says 0, so that needs proof.
            if total := min(ready or await subscription.backlog(), MOST_READ):
                await subscription.set_prefetch(total)
            try:
                async with asyncio.timeout(DELIVERIES_TAKE):
                    while len(deliveries) < total:
                        await arrived.wait()
                        arrived.clear()
            except TimeoutError:
                raise Unavailable(f"queue {self._name} does not deliver its messages") from None
            turn.records = {each.tag: _parse(each.body) for each in deliveries}
            yield subscription
        finally:
            await subscription.close()

    async def _poll(self, ask: Callable[[], Awaitable[T | None]], deadline: float) -> T:
        """Never under a timeout: to cancel `try_lock` is to lose the connection."""
        pause = 0.004
        while (answer := await ask()) is None:
            if asyncio.get_running_loop().time() > deadline:
                raise Unavailable(f"another program is reading queue {self._name}: try again")
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 0.25)
        return answer


def as_message(record: object) -> tuple[bytes, bytes]:
    """Its properties and body."""
    return ONLY_PERSISTENT, json.dumps(record).encode()


def _parse(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None
