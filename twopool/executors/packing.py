"""A message as plain data, which `marshal` can carry to a handler process."""

from typing import Any, Final

from twopool.envelope import Envelope
from twopool.headers import Headers
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties

# The fields of a delivery, and then what most messages lack: their opened envelope, the number of
# copies, the group, and the token under which their validated body is kept.
Packed = tuple[int, bool, bytes, bytes, bytes, Any]
BODY: Final = 4  # its index


def pack(
    delivery: Delivery, envelope: Envelope | None, copies: int, group: str | None, token: int | None
) -> Packed:
    body, opened = delivery.body, None
    if envelope is not None:
        body, sent = envelope.body, envelope.properties
        opened = (sent.fields, sent.headers, tuple(envelope.headers), envelope.invalid_headers)
    rest = (opened, copies, group, token)
    return delivery.tag, delivery.redelivered, delivery.address, delivery.properties, body, rest


def unpack_envelope(body: bytes, opened: Any) -> Envelope | None:
    if opened is None:
        return None
    fields, entries, headers, invalid = opened
    return Envelope(Properties(fields, entries), body, Headers._make(headers), invalid)
