"""All that the runtime and the publisher ask of a broker. The test harness stands in here."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from twopool.wire.frames import Delivery

Arguments = Mapping[str, str | int]
Receiver = Callable[[list[Delivery]], None]
Sealed = tuple[str, str, bytes, bytes]  # a message to send: exchange, routing key, properties, body


@dataclass(frozen=True)
class Exchange:
    """An exchange to declare."""

    name: str
    type: str
    arguments: Arguments = field(default_factory=dict)


@dataclass(frozen=True)
class Queue:
    """A queue to declare."""

    name: str
    arguments: Arguments = field(default_factory=dict)


@dataclass(frozen=True)
class Binding:
    """A queue's binding to an exchange."""

    exchange: str
    queue: str
    key: str = ""
    arguments: Arguments = field(default_factory=dict)


class Admin(Protocol):
    """Declaring. Everything is durable. A refusal raises `Rejected`, and harms no other call."""

    async def declare(self, item: Exchange | Queue | Binding) -> None: ...

    async def has_exchange(self, name: str) -> bool:
        """From RabbitMQ 4.2.6, asking takes a permission on the name, or raises `Rejected` 403."""

    async def has_queue(self, name: str) -> bool: ...

    async def takes_consumer_timeout(self) -> bool:
        """Whether the broker grants a subscription's `longest_hold`."""


class Subscription(Protocol):
    """One queue, read on a channel of its own.

    The receiver gets its deliveries in order, and never has more than 64 MiB of them unsettled.
    What the broker sends beyond that waits on disk until there is room.
    """

    @property
    def ended(self) -> asyncio.Future[str]:
        """Set to the cause once the broker has taken back all that was not acknowledged."""

    @property
    def held(self) -> int:
        """How many deliveries are not settled yet, those on disk included."""

    @property
    def spooled(self) -> int:
        """How many wait on disk. They reach the receiver even while the prefetch is 0."""

    @property
    def waited(self) -> float:
        """How many seconds the deliveries that the receiver got last had spent on disk."""

    @property
    def weight(self) -> int:
        """The bytes of those same deliveries, with their properties."""

    async def set_prefetch(self, count: int) -> None:
        """Start consuming, or change the prefetch; 0 pauses. Held deliveries stay held."""

    async def backlog(self) -> int:
        """How many messages are ready in its queue. Raises `Unavailable` rather than guess 0.

        While paused it consumes for a moment to prove a 0, which may bring one delivery.
        """

    def ack(self, *tags: int) -> None:
        """Does nothing once the subscription has ended."""

    def nack(self, tag: int, *, requeue: bool) -> None:
        """Unless it is requeued, the broker moves it one queue towards the parked one."""

    def forget(self, tags: Iterable[int]) -> None:
        """These stay unacknowledged, but their bytes were dropped, and leave room for others."""

    def has_stranded(self, tag: int) -> bool:
        """Whether it has ended, and the broker may not deliver this one again soon."""

    async def close(self) -> None: ...


class Lock(Protocol):
    """A name that one connection holds at a time. It is also a queue, which can be bound."""

    receiver: Receiver

    @property
    def lost(self) -> asyncio.Future[str]:
        """Set to the cause once it is released, or its connection or its queue is gone."""

    async def release(self) -> None:
        """Another connection can take it once this returns. It raises nothing."""


class Sender(Protocol):
    """Publishing with confirms. It reconnects and resends by itself."""

    def send(self, exchange: str, key: str, properties: bytes, body: bytes) -> asyncio.Future[None]:
        """Done once confirmed and not returned; fails with a `BrokerError`. Cancel to give up."""

    async def require(self, queue: str) -> None:
        """Raise `Unroutable` if it is missing. The ladder itself takes any route's messages."""

    async def close(self) -> None: ...


class Session(Admin, Protocol):
    """One connection at a time. After a loss, the next call opens a new one."""

    @property
    def reconnects(self) -> int: ...

    @property
    def heard_at(self) -> float:
        """When bytes last came from the broker, by `time.monotonic`.

        Heartbeats come every few seconds. After a longer silence, a lock may have lapsed.
        """

    async def connect(self) -> None:
        """Try each address once, and raise `Unavailable` if none answers."""

    async def subscribe(
        self,
        queue: str,
        receiver: Receiver,
        *,
        longest_hold: float | None = None,
        at_least: int = 1,
    ) -> Subscription:
        """Deliveries begin with the first `set_prefetch`.

        A delivery may stay unacknowledged for `longest_hold` seconds, if the broker can be asked
        for that. If it ends the subscription sooner, the cause says what to set. The receiver may
        hold `at_least` so many deliveries, whatever their size.
        """

    async def count(self, queue: str) -> tuple[int, int]:
        """Ready messages and consumers. Raises `Rejected` 404 if there is no such queue."""

    async def try_lock(self, name: str) -> Lock | None:
        """None if another connection holds it. Asking again gives the same lock, until it is lost.

        It takes the configure and read permissions on the name, or raises `Rejected` 403.
        """

    async def close(self) -> None: ...


class Broker(Protocol):
    """Where sessions and senders come from: RabbitMQ, or the harness's stand-in."""

    def session(self, name: str, *, patient: bool = False, gathers: bool = False) -> Session:
        """A patient one waits for a lost broker to return. Any other raises `Unavailable`.

        One that `gathers` may hold deliveries back for a moment, to pass on more at once.
        """

    def sender(self, name: str, timeout: float | None = None) -> Sender: ...
