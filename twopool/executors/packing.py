"""Messages and runs in the form in which they reach a handler, in whichever process that is."""

import marshal
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct, msgpack, structs

from twopool.envelope import RECENT, Envelope
from twopool.headers import Headers
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties
from twopool.wire.tables import Entry

PART_BYTES = 2 << 20  # of bodies, roughly


class Opened(Struct, array_like=True, gc=False):
    """A message's envelope, as admission has left it."""

    fields: dict[str, bytes]
    entries: list[Entry]
    headers: bytes
    invalid_headers: list[str]
    body_start: int


class Extras(Struct, array_like=True, gc=False):
    """What the pool has found out about a message."""

    opened: Opened | None
    copies: int
    group: bytes | None
    token: int | None  # it names the validated body


class Packed(Struct, array_like=True, gc=False):
    """One message. Most have no `extras`."""

    delivery: Delivery
    extras: Extras | None = None


class Work(Packed):
    """One run: its first message, its number, and the other messages of its batch."""

    number: int = 0
    others: Sequence[Packed] = ()


encode = msgpack.Encoder().encode
decode_work = msgpack.Decoder(list[Work]).decode
decode_packed = msgpack.Decoder(Packed).decode


def encode_in_parts(work: list[Work]) -> Iterator[bytes]:
    """Each part is copied several times on its way, so a large one would multiply the memory."""
    sizes = [len(each.delivery.body) * (1 + len(each.others)) for each in work]
    if len(work) == 1 or sum(sizes) <= PART_BYTES:
        yield encode(work)
    else:
        yield from encode_in_parts(work[: len(work) // 2])
        yield from encode_in_parts(work[len(work) // 2 :])


def pack_envelope(envelope: Envelope, delivery: Delivery) -> Opened:
    sent, start = envelope.properties, len(delivery.body) - len(envelope.body)
    noted = _pack_headers(envelope.headers)
    return Opened(sent.fields, sent.headers, noted, envelope.invalid_headers, start)


def unpack_envelope(opened: Opened, delivery: Delivery) -> Envelope:
    """With copies, or a handler in the pool's own process could change its message's retry."""
    sent = Properties(opened.fields.copy(), opened.entries.copy())
    body, headers = delivery.body[opened.body_start :], _unpack_headers(opened.headers)
    return Envelope(sent, body, headers, opened.invalid_headers.copy())


@lru_cache(maxsize=RECENT)
def _pack_headers(headers: Headers) -> bytes:
    """Unlike MessagePack, `marshal` takes text that is not valid Unicode."""
    return marshal.dumps(structs.astuple(headers))


@lru_cache(maxsize=RECENT)
def _unpack_headers(packed: bytes) -> Headers:
    return Headers(*marshal.loads(packed))
