"""Messages and runs in the form in which they reach a handler, in whichever process that is."""

import marshal
from collections.abc import Iterator, Sequence

from msgspec import Struct, msgpack

from twopool.envelope import Envelope
from twopool.headers import Headers
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties

PART_BYTES = 2 << 20  # of bodies, roughly


class Packed(Struct, array_like=True, gc=False):
    """One message. Most have no `extras`."""

    delivery: Delivery
    extras: bytes = b""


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


def pack_extras(
    delivery: Delivery, envelope: Envelope | None, copies: int, group: str | None, token: int | None
) -> bytes:
    """The `token` names its validated body. Only `marshal` takes text that is not valid Unicode."""
    opened = None
    if envelope is not None:
        sent, start = envelope.properties, len(delivery.body) - len(envelope.body)
        opened = sent.fields, sent.headers, tuple(envelope.headers), envelope.invalid_headers, start
    return marshal.dumps((opened, copies, group, token), 2)


def unpack_extras(packed: Packed) -> tuple[Envelope | None, int, str | None, int | None]:
    opened, copies, group, token = marshal.loads(packed.extras)
    if opened is not None:
        fields, entries, headers, invalid, start = opened
        body = packed.delivery.body[start:]
        opened = Envelope(Properties(fields, entries), body, Headers._make(headers), invalid)
    return opened, copies, group, token
