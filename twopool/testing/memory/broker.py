"""The runtime's `Broker` interface, over queues in memory."""

import asyncio
from datetime import UTC, datetime

from twopool.broker.port import Binding, Exchange, Queue, Receiver
from twopool.clock import Clock
from twopool.errors import ConfigError, Rejected, Unroutable
from twopool.testing.memory.lock import MemoryLock
from twopool.testing.memory.queues import MemoryQueue, MemorySubscription
from twopool.testing.memory.routing import Routing
from twopool.testing.memory.stored import StoredMessage
from twopool.topology.names import regular_queue


class MemoryBroker:
    """It lives in one event loop. Senders alone may be in any thread, even while that rests."""

    def __init__(self, loop: asyncio.AbstractEventLoop, clock: Clock) -> None:
        self.queues: dict[str, MemoryQueue] = {}
        self.locks: dict[str, MemoryLock] = {}
        self.routing = Routing()
        self.loop = loop
        self.clock = clock

    def session(
        self, name: str, *, patient: bool = False, gathers: bool = False
    ) -> "MemorySession":
        if asyncio.get_running_loop() is not self.loop:
            raise ConfigError("the harness runs this app's worker: do not also call app.run()")
        return MemorySession(self)

    def sender(self, name: str, timeout: float | None = None) -> "MemorySender":
        return MemorySender(self)

    def declare(self, item: Exchange | Queue | Binding) -> None:
        match item:
            case Exchange(name):
                _check_equivalent(item, self.routing.exchanges.setdefault(name, item))
            case Queue(name) if name in self.queues:
                _check_equivalent(item, self.queues[name].spec)
            case Queue(name):
                self.queues[name] = MemoryQueue(item, self._dead_letter)
            case Binding(exchange, queue):
                if exchange not in self.routing.exchanges or queue not in self.queues:
                    raise Rejected(f"NOT_FOUND - no exchange {exchange!r} or queue {queue!r}", 404)
                self.routing.bind(item)

    def publish(self, stored: StoredMessage) -> bool:
        """Whether any queue took it."""
        queues = self._queues_for(stored)
        for queue in queues:
            self.loop.call_soon_threadsafe(queue.add, stored)
        return bool(queues)

    def _queues_for(self, stored: StoredMessage) -> list[MemoryQueue]:
        names = self.routing.queues(stored.exchange, stored.key, stored.headers)
        # Here no flood holds anything up, and one queue for a level keeps a test's order exact.
        return [self.queues[regular_queue(name)] for name in names]

    def _dead_letter(self, source: Queue, stored: StoredMessage, reason: str) -> None:
        if exchange := source.arguments.get("x-dead-letter-exchange"):
            key = source.arguments.get("x-dead-letter-routing-key", stored.key)
            now = datetime.fromtimestamp(int(self.clock.wall()), UTC)
            dead = stored.dead(source.name, reason, now, str(exchange), str(key))
            for queue in self._queues_for(dead):
                queue.add(dead)


class MemorySession:
    reconnects = 0

    def __init__(self, broker: MemoryBroker) -> None:
        self._broker = broker
        self._subscriptions: list[MemorySubscription] = []
        self._locks: dict[str, MemoryLock] = {}

    @property
    def heard_at(self) -> float:
        return self._broker.clock.monotonic()

    async def connect(self) -> None:
        """It is always there."""

    async def declare(self, item: Exchange | Queue | Binding) -> None:
        self._broker.declare(item)

    async def has_exchange(self, name: str) -> bool:
        return name in self._broker.routing.exchanges

    async def count(self, queue: str) -> tuple[int, int]:
        if (found := self._broker.queues.get(queue)) is None:
            raise Rejected(f"NOT_FOUND - no queue {queue!r}", 404)
        return len(found.ready), sum(each.is_consuming for each in found.subscriptions)

    async def has_queue(self, name: str) -> bool:
        return name in self._broker.queues

    async def takes_consumer_timeout(self) -> bool:
        return True  # it never takes a delivery back

    async def subscribe(
        self,
        queue: str,
        receiver: Receiver,
        *,
        longest_hold: float | None = None,
        at_least: int = 1,
    ) -> MemorySubscription:
        self._subscriptions = [each for each in self._subscriptions if not each.ended.done()]
        self._subscriptions.append(MemorySubscription(self._broker.queues[queue], receiver))
        return self._subscriptions[-1]

    async def try_lock(self, name: str) -> MemoryLock | None:
        lock = self._broker.locks.get(name)
        if lock is None or lock.lost.done():
            lock = self._broker.locks[name] = self._locks[name] = MemoryLock()
        return lock if self._locks.get(name) is lock else None

    async def close(self) -> None:
        for lock in self._locks.values():
            lock.lose("the connection was closed")
        for subscription in self._subscriptions:
            await subscription.close()


class MemorySender:
    def __init__(self, broker: MemoryBroker) -> None:
        self._broker = broker

    def send(self, exchange: str, key: str, properties: bytes, body: bytes) -> asyncio.Future[None]:
        # It is done before anyone awaits it, so the caller needs no event loop.
        confirm: asyncio.Future[None] = self._broker.loop.create_future()
        if self._broker.publish(StoredMessage(exchange, key, properties, body)):
            confirm.set_result(None)
        else:
            confirm.set_exception(Unroutable(f"exchange {exchange!r} has no queue for {key!r}"))
        return confirm

    async def require(self, queue: str) -> None:
        if queue not in self._broker.queues:
            raise Unroutable(f"there is no queue {queue}")

    async def close(self) -> None:
        """Nothing is ever in flight."""


def _check_equivalent(wanted: Exchange | Queue, current: Exchange | Queue) -> None:
    """The refusal is in RabbitMQ's words, which is where twopool reads the difference."""
    ours, theirs = ({"type": getattr(i, "type", None), **i.arguments} for i in (wanted, current))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            value = f"'{theirs[name]}'" if name in theirs else "none"
            raise Rejected(f"inequivalent arg '{name}' for '{wanted.name}' but current is {value}")
