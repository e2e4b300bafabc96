"""A quorum queue and its consumers: order, prefetch, returns and expiry."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from twopool.broker.port import Queue, Receiver
from twopool.testing.memory.stored import StoredMessage
from twopool.topology.plan import TTL
from twopool.wire.frames import Delivery


class Entry(NamedTuple):
    stored: StoredMessage
    expires: float


class MemoryQueue:
    def __init__(
        self, spec: Queue, dead_letter: Callable[[Queue, StoredMessage, str], None]
    ) -> None:
        self.spec = spec
        self.subscriptions: list[MemorySubscription] = []
        self._loop = asyncio.get_running_loop()
        self._dead_letter = dead_letter
        self._returned: deque[Entry] = deque()  # they go out before the fresh ones
        self._fresh: deque[Entry] = deque()
        self._dispatching = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def ready(self) -> list[StoredMessage]:
        return [entry.stored for entry in (*self._returned, *self._fresh)]

    @property
    def backlog(self) -> int:
        return len(self._returned) + len(self._fresh)

    @property
    def is_busy(self) -> bool:
        """Whether a message in it is in a consumer's hands, or is going to expire."""
        line = self._returned or self._fresh
        expiring = bool(line) and line[0].expires < math.inf
        return expiring or any(subscription.held for subscription in self.subscriptions)

    def cut_off_consumers(self) -> None:
        for subscription in list(self.subscriptions):
            subscription.end("its channel was cut")

    def purge(self) -> None:
        self._returned.clear()
        self._fresh.clear()

    def add(self, stored: StoredMessage) -> None:
        ttl = min(float(self.spec.arguments.get(TTL, "inf")), float(stored.expiration or "inf"))
        self._fresh.append(Entry(stored, self._loop.time() + ttl / 1000))
        self.stir()

    def take_back(self, entry: Entry) -> None:
        self._returned.append(entry._replace(stored=entry.stored.returned()))
        self.stir()

    def reject(self, entry: Entry) -> None:
        self._dead_letter(self.spec, entry.stored, "rejected")

    def stir(self) -> None:
        if not self._dispatching:
            self._dispatching = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatching = False
        if self._timer is not None:
            self._timer.cancel()
        while line := self._returned or self._fresh:
            if line[0].expires <= self._loop.time() + 1e-5:  # only ever at the head
                self._dead_letter(self.spec, line.popleft().stored, "expired")
            elif taker := next((each for each in self.subscriptions if each.has_room), None):
                taker.deliver(line.popleft())
                self.subscriptions.remove(taker)  # they take turns
                self.subscriptions.append(taker)
            else:
                if line[0].expires < math.inf:
                    self._timer = self._loop.call_at(line[0].expires, self.stir)
                break


class MemorySubscription:
    """It has no byte limit, since the queue itself is in this process's memory."""

    spooled = 0
    waited, weight = 0.0, 0

    def __init__(self, queue: MemoryQueue, receiver: Receiver) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._queue = queue
        self._receiver = receiver
        self._tags = itertools.count(1)
        self._held: dict[int, Entry] = {}
        self._on_the_way: list[Delivery] = []
        self._prefetch = 0
        self._counted: set[int] = set()  # a new prefetch comes on top of what is held
        queue.subscriptions.append(self)

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def is_consuming(self) -> bool:
        return bool(self._prefetch or self._held)

    @property
    def has_room(self) -> bool:
        return len(self._counted) < self._prefetch

    async def set_prefetch(self, count: int) -> None:
        self._prefetch, self._counted = count, set()
        self._queue.stir()

    async def backlog(self) -> int:
        await asyncio.sleep(0)  # for what was just published to be added
        return self._queue.backlog

    def deliver(self, entry: Entry) -> None:
        tag = next(self._tags)
        self._held[tag] = entry
        self._counted.add(tag)
        if not self._on_the_way:
            self._loop.call_soon(self._arrive)
        self._on_the_way.append(entry.stored.delivery(tag))

    def ack(self, *tags: int) -> None:
        for tag in tags:
            self._settle(tag)

    def forget(self, tags: Iterable[int]) -> None:
        """No bytes are counted."""

    def has_stranded(self, tag: int) -> bool:
        return False  # only a cluster strands deliveries

    def nack(self, tag: int, *, requeue: bool) -> None:
        if entry := self._settle(tag):
            (self._queue.take_back if requeue else self._queue.reject)(entry)

    async def close(self) -> None:
        self.end("it was closed")

    def end(self, cause: str) -> None:
        if not self.ended.done():
            for tag in list(self._held):
                self.nack(tag, requeue=True)
            self._queue.subscriptions.remove(self)
            self.ended.set_result(cause)

    def _settle(self, tag: int) -> Entry | None:
        if self.ended.done():
            return None
        self._counted.discard(tag)
        self._queue.stir()
        return self._held.pop(tag)

    def _arrive(self) -> None:
        deliveries, self._on_the_way = self._on_the_way, []
        if not self.ended.done():
            self.weight = sum(len(each.body) + len(each.properties) for each in deliveries)
            self._receiver(deliveries)
