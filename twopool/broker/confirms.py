"""One publishing channel: what it has written, and what the broker said of each message."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from msgspec import Struct
from yarl import URL

from twopool.broker.transport import MessageTransport
from twopool.wire import frames
from twopool.wire.frames import Blocked, Closed, Confirm, Delivery, Returned, Signal

# A blocked broker stops reading, and the socket's buffer has no limit of its own.
MOST_UNCONFIRMED = 2000
MOST_UNCONFIRMED_BYTES = 8 << 20


class Outcome(Protocol):
    """The side of a future that a sender fills in."""

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


class Outgoing(Struct, eq=False):
    """A message, and how far it has come."""

    address: bytes
    properties: bytes
    body: bytes
    future: Outcome
    deadline: float
    size: int = 0  # of its frames
    writes: int = 0  # those that the broker may have taken
    nacked: bool = False
    alone: bool = False  # it was in flight when the broker closed a channel


@dataclass(frozen=True, slots=True)
class Channel:
    """An open channel in confirm mode."""

    url: URL
    transport: MessageTransport
    number: int
    frame_max: int
    close: Callable[[], object]


@dataclass(frozen=True, slots=True)
class Callbacks:
    """Who hears of everything but a plain confirm."""

    oversized: Callable[[Outgoing, int], None]
    returned: Callable[[Outgoing], None]
    nacked: Callable[["Confirms", Outgoing], None]
    closed: Callable[["Confirms", Closed, list[Outgoing]], None]
    room: Callable[[], None]


class Confirms:
    """Numbers the messages on a channel, and matches the broker's answers to them."""

    def __init__(self, channel: Channel, on: Callbacks) -> None:
        self.channel = channel
        self.blocked: str | None = None
        self.has_nacked = False
        self._on = on
        self._room = frames.room_for_properties(channel.frame_max)
        self._unconfirmed: dict[int, Outgoing] = {}
        self._bytes = 0
        self._numbered = 0
        self._exclusive = self._retired = False
        self._returned: dict[bytes, int] = {}  # address: the last number written when it came back
        channel.transport.listeners[channel.number] = self

    @property
    def is_awaited(self) -> bool:
        """Whether a caller still waits for a message that was written here."""
        return not all(message.future.done() for message in self._unconfirmed.values())

    @property
    def in_flight(self) -> int:
        return len(self._unconfirmed)

    def frame(self, waiting: deque[Outgoing]) -> bytes:
        """Take and number as many as there is room for. The caller writes these bytes."""
        channel, unconfirmed, parts = self.channel, self._unconfirmed, []
        while waiting and self.blocked is None:
            message = waiting[0]
            if unconfirmed and (
                message.alone
                or self._exclusive
                or len(unconfirmed) >= MOST_UNCONFIRMED
                or self._bytes >= MOST_UNCONFIRMED_BYTES
            ):
                break
            waiting.popleft()
            if len(properties := message.properties) > self._room:
                self._on.oversized(message, self._room)
            elif not message.future.done():
                self._numbered += 1
                unconfirmed[self._numbered] = message
                frame = frames.publish(
                    channel.number, message.address, properties, message.body, channel.frame_max
                )
                parts.append(frame)
                message.size = len(frame)
                message.writes += 1
                self._bytes += message.size
                self._exclusive = message.alone
        return b"".join(parts)

    def frame_alone(self, address: bytes, properties: bytes, body: bytes) -> tuple[bytes, bytes]:
        """On an idle channel: a small message's frames, and the one that would confirm it.

        It notes nothing. The caller either calls `count_confirmed`, or passes it to `frame` next.
        """
        is_small = len(properties) + len(body) <= self._room
        if self._unconfirmed or self.blocked is not None or not is_small:
            return b"", b""
        number, frame_max = self.channel.number, self.channel.frame_max
        confirm = frames.ack(number, self._numbered + 1)
        return frames.publish(number, address, properties, body, frame_max), confirm

    def count_confirmed(self) -> None:
        self._numbered += 1

    def retire(self) -> None:
        """Close it, once the broker has answered for all that it carried."""
        self._retired = True
        if not self._unconfirmed and self.channel.number in self.channel.transport.listeners:
            self.channel.close()

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        """This channel consumes nothing."""

    def on_signal(self, signal: Signal) -> None:
        match signal:
            case Confirm():
                numbers = self._up_to(signal.number) if signal.multiple else [signal.number]
                self._confirm(numbers, signal.taken)
                if not self._unconfirmed:
                    self._returned.clear()
                    if self._retired:
                        self.retire()
            case Returned(address):
                # A return has no number, so it fails all that is in flight to that address.
                self._returned[address] = self._numbered
            case Blocked(reason):
                self.blocked = reason
            case Closed():
                self._on.closed(self, signal, list(self._unconfirmed.values()))
                self._unconfirmed.clear()
        self._on.room()

    def _up_to(self, last: int) -> list[int]:
        return list(takewhile(last.__ge__, self._unconfirmed))

    def _confirm(self, numbers: list[int], taken: bool) -> None:
        for number in numbers:
            if (message := self._unconfirmed.pop(number, None)) is None:
                continue
            self._bytes -= message.size
            if message.future.done():
                continue
            if not taken:
                self._on.nacked(self, message)
            elif self._returned and number <= self._returned.get(message.address, 0):
                self._on.returned(message)
            else:
                message.future.set_result(None)
