"""The frames that carry messages: lifted out of the broker's byte stream, and written to it."""

import struct
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, field

from twopool.wire.tables import Malformed, raw_text, short_string, text

FRAME_MAX = 131_072  # RabbitMQ's default
HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00\xce"

_METHOD, _HEADER, _BODY, _BEAT = 1, 2, 3, 8
_END = b"\xce"
_OVERHEAD = 8
_HEADER_OVERHEAD = _OVERHEAD + 12

# A method is its class id and its method id, read as one number.
_PUBLISH, _RETURN, _DELIVER = 0x3C0028, 0x3C0032, 0x3C003C
_ACK, _NACK = 0x3C0050, 0x3C0078
_CLOSES = (0x0A0032, 0x140028)  # the connection's, a channel's
_BLOCKED, _UNBLOCKED = 0x0A003C, 0x0A003D

_FRAME = struct.Struct(">BHI")
_METHOD_ID = struct.Struct(">I")
_TAG = struct.Struct(">QB")
_BODY_SIZE = struct.Struct(">Q")
_CONTENT_HEADER = struct.Struct(">BHIHHQ")
# The end of one frame, and the next one's kind, channel and size: to write, and to compare.
_JOINT, _NEXT_FRAME = struct.Struct(">BBHI"), struct.Struct(">4sI")
_SETTLE = struct.Struct(">BHIIQBB")


class Delivery(Struct, array_like=True, eq=False, gc=False):
    """A message as the broker sent it. Nothing is decoded until it is read."""

    tag: int
    redelivered: bool
    address: bytes
    properties: bytes
    body: bytes

    @property
    def exchange(self) -> str:
        return read_address(self.address)[0]

    @property
    def routing_key(self) -> str:
        return read_address(self.address)[1]

    def __repr__(self) -> str:
        return f"<Delivery {self.tag}, {len(self.body)} bytes>"  # a body may hold secrets


class Confirm(Struct, frozen=True):
    number: int
    multiple: bool
    taken: bool


class Returned(NamedTuple):
    address: bytes


class Closed(NamedTuple):
    code: int
    text: str


class Blocked(NamedTuple):
    reason: str | None  # None when the block is lifted


Signal = Confirm | Returned | Closed | Blocked


class Lifted(Struct):
    """What one read from the socket held, by channel."""

    deliveries: dict[int, list[Delivery]] = field(default_factory=dict)
    signals: list[tuple[int, Signal]] = field(default_factory=list)
    others: list[bytes] = field(default_factory=list)  # whole frames, for the AMQP client


class _Content:
    """The message whose frames a channel is in the middle of."""

    __slots__ = ("delivery", "missing", "parts")

    def __init__(self) -> None:
        self.delivery: Delivery | None = None  # None for a return, whose content is not needed
        self.missing = 0
        self.parts: list[bytes] = []


class Splitter:
    """Reads the broker's side of one connection, however the bytes are cut."""

    def __init__(self) -> None:
        self._rest = b""
        self._contents: dict[int, _Content] = {}

    def feed(self, data: bytes) -> Lifted:
        lifted = Lifted()
        data = self._rest + data
        try:
            self._rest = data[self._lift(data, lifted) :]
        except (struct.error, IndexError) as error:
            raise Malformed("a frame is cut short") from error
        return lifted

    def _lift(self, data: bytes, lifted: Lifted) -> int:  # noqa: C901
        at, size, current = 0, len(data), -1
        while at + 7 <= size:
            kind, channel, length = _FRAME.unpack_from(data, at)
            start = at + 7
            end = start + length
            if end >= size or data[end] != 0xCE:
                if end < size or kind not in (_METHOD, _HEADER, _BODY, _BEAT):
                    raise Malformed("the peer does not speak AMQP 0-9-1")
                break
            if kind == _METHOD and (method := _METHOD_ID.unpack_from(data, start)[0]) != _DELIVER:
                _lift_method(method, channel, data[at : end + 1], lifted)
                at = end + 1
                continue
            if channel != current:
                current = channel
                content = self._contents.setdefault(channel, _Content())
                deliveries = lifted.deliveries.setdefault(channel, [])

            if kind == _BODY:
                content.parts.append(data[start:end])
                content.missing -= length
            elif kind == _HEADER:
                (content.missing,) = _BODY_SIZE.unpack_from(data, start + 4)
                if content.delivery is not None:
                    content.delivery.properties = data[start + 12 : end]
            elif kind == _METHOD:
                if (after := _lift_whole(data, at, deliveries)) > at:
                    at = after
                    continue
                start += 5 + data[start + 4]
                tag, again = _TAG.unpack_from(data, start)
                content.delivery = Delivery(tag, again == 1, data[start + 9 : end], b"", b"")
                at = end + 1
                continue
            else:
                lifted.others.append(data[at : end + 1])
                at = end + 1
                continue

            if not content.missing:
                if content.delivery is not None:
                    content.delivery.body = b"".join(content.parts)
                    deliveries.append(content.delivery)
                    content.delivery = None
                content.parts.clear()
            at = end + 1
        return at


def _lift_whole(data: bytes, at: int, deliveries: list[Delivery]) -> int:
    """Take deliveries that lie in a row, three frames each, and return where they end.

    Nearly all do. They have one consumer and addresses of one length, so one form reads them all.
    """
    lead = data[at : at + 12 + data[at + 11]]  # up to the delivery tag
    form, to_header, to_body = _delivery_form(lead)
    read, read_body, add = form.unpack_from, _NEXT_FRAME.unpack_from, deliveries.append
    fixed = form.size
    with suppress(struct.error, IndexError):  # the data ends
        while True:
            first, tag, again, to, second, header_size, size = read(data, at)
            start = at + fixed
            end = start + header_size - 12
            last = end + 8 + size
            if first != lead or second != to_header or not size:
                break
            if read_body(data, end) != (to_body, size) or data[last] != 0xCE:
                break
            add(Delivery(tag, again, to, data[start:end], data[end + 8 : last]))
            at = last + 1
    return at


@lru_cache(maxsize=4096)
def _delivery_form(lead: bytes) -> tuple[struct.Struct, bytes, bytes]:
    """It reaches to the properties. With it come the bytes that join a frame to the next."""
    address_size = 7 + _FRAME.unpack_from(lead)[2] - len(lead) - _TAG.size
    form = struct.Struct(f">{len(lead)}sQ?{address_size}s4sI4xQ")
    return form, _END + bytes([_HEADER]) + lead[1:3], _END + bytes([_BODY]) + lead[1:3]


def _lift_method(method: int, channel: int, frame: bytes, lifted: Lifted) -> None:
    if (signal := _signal(method, frame[11:-1])) is not None:
        lifted.signals.append((channel, signal))
    if method not in (_ACK, _NACK, _RETURN):
        lifted.others.append(frame)


def _signal(method: int, arguments: bytes) -> Signal | None:
    if method in (_ACK, _NACK):
        number, flags = _TAG.unpack_from(arguments)
        return Confirm(number, flags & 1 == 1, method == _ACK)
    if method == _RETURN:
        return Returned(arguments[3 + arguments[2] :])
    if method in _CLOSES:
        reason = arguments[3 : 3 + arguments[2]]
        return Closed(int.from_bytes(arguments[:2]), reason.decode(errors="replace"))
    if method in (_BLOCKED, _UNBLOCKED):
        return Blocked(arguments[1:].decode(errors="replace") if method == _BLOCKED else None)
    return None


@lru_cache(maxsize=4096)
def address(exchange: str, key: str) -> bytes:
    return short_string(raw_text(exchange)) + short_string(raw_text(key))


@lru_cache(maxsize=4096)
def read_address(raw: bytes) -> tuple[str, str]:
    return text(raw[1 : 1 + raw[0]]), text(raw[2 + raw[0] :])


def room_for_properties(frame_max: int = FRAME_MAX) -> int:
    """They must fit one frame, or the broker closes the connection."""
    return frame_max - _HEADER_OVERHEAD


@lru_cache(maxsize=4096)
def _publish_method(channel: int, to: bytes) -> bytes:
    payload = _METHOD_ID.pack(_PUBLISH) + b"\0\0" + to + b"\x01"  # mandatory
    return _FRAME.pack(_METHOD, channel, len(payload)) + payload + _END


def publish(channel: int, to: bytes, properties: bytes, body: bytes, frame_max: int) -> bytes:
    size, step = len(body), frame_max - _OVERHEAD
    header = _CONTENT_HEADER.pack(_HEADER, channel, 12 + len(properties), 60, 0, size)
    if size > step:
        body = _in_frames(channel, body, step)
    # Each frame's end is written with the start of the next.
    joint = _JOINT.pack(0xCE, _BODY, channel, size if size < step else step) if size else b""
    return b"".join((_publish_method(channel, to), header, properties, joint, body, _END))


def _in_frames(channel: int, body: bytes, step: int) -> bytes:
    """With a joint wherever one frame is full."""
    view = memoryview(body)
    parts: list[bytes | memoryview] = [view[:step]]
    for start in range(step, len(body), step):
        part = view[start : start + step]
        parts += (_JOINT.pack(0xCE, _BODY, channel, len(part)), part)
    return b"".join(parts)


def ack(channel: int, tag: int, *, multiple: bool = False) -> bytes:
    return _SETTLE.pack(_METHOD, channel, 13, _ACK, tag, multiple, 0xCE)


def nack(channel: int, tag: int, *, requeue: bool, multiple: bool = False) -> bytes:
    return _SETTLE.pack(_METHOD, channel, 13, _NACK, tag, requeue << 1 | multiple, 0xCE)
