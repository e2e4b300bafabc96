"""Opening many messages of one layout as the first was opened, without parsing each.

It watches the slow way once, and repeats it only if that did no more than sort and drop values.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import call, itemgetter
from typing import Any, NamedTuple

from twopool.envelope import Envelope
from twopool.headers import FIELDS, Headers, header_name, value_reader
from twopool.wire.frames import Delivery
from twopool.wire.layout import Layout, Name, Picker
from twopool.wire.properties import Properties

_MOVED: set[Name] = {"user_id", "expiration", b"CC"}
_MOVED |= {header_name(field).encode() for field in ("packed", "delay")}
# Neighbours share most of their values.
_READERS = {
    header_name(field).encode(): lru_cache(maxsize=1024)(value_reader(field)) for field in FIELDS
}


class Opening(NamedTuple):
    """Which values of a layout are the message's own, and which are twopool's."""

    fields: list[str]
    own: list[bytes]
    readers: Sequence[Callable[[bytes], Any]]  # for each of twopool's headers that is there
    arrange: Callable[[list[Any]], tuple[Any, ...]]  # their values, then None, as `Headers`
    pickers: tuple[Picker, Picker, Picker]

    def open(self, delivery: Delivery) -> Envelope | None:
        """None if one of twopool's headers is invalid."""
        raw, (fields, own, noted) = delivery.properties, self.pickers
        values = list(map(call, self.readers, noted(raw)))
        if None in values:
            return None
        values.append(None)
        properties = Properties(
            dict(zip(self.fields, fields(raw), strict=False)),
            list(zip(self.own, own(raw), strict=False)),
        )
        headers = Headers(*self.arrange(values)).unabridged(delivery.address)
        return Envelope(properties, delivery.body, headers)


def learn_opening(
    layout: Layout, delivery: Delivery, envelope: Envelope, headers: Headers
) -> Opening | None:
    """None for a layout whose messages change as they are opened."""
    fields, own = list(envelope.properties.fields), [n for n, _ in envelope.properties.headers]
    noted = [name for name in _READERS if name in layout.places]
    arrange = itemgetter(*(noted.index(name) if name in noted else -1 for name in _READERS))
    pickers = layout.picker(fields), layout.picker(own), layout.picker(noted)
    opening = Opening(fields, own, [_READERS[name] for name in noted], arrange, pickers)
    is_same = opening.open(delivery) == Envelope(envelope.properties, envelope.body, headers)
    # Whether these change a message depends on their values too.
    may_change = not _MOVED.isdisjoint(layout.places) or len(layout.places) < len(layout.slots)
    return opening if is_same and not may_change else None
