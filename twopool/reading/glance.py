"""Reading a few of a message's values without opening it."""

from twopool.headers import header_name
from twopool.wire.frames import Delivery
from twopool.wire.layout import Layout, Name, layout_of
from twopool.wire.properties import NO_PROPERTIES
from twopool.wire.tables import Malformed

_UNREADABLE = Layout(NO_PROPERTIES)


class Glance:
    """Reads a message's id and a few of its headers, raw."""

    def __init__(self, *headers: bytes) -> None:
        self._names: tuple[Name, ...] = ("message_id", *headers)

    def at(self, delivery: Delivery) -> tuple[Layout, tuple[bytes, ...]]:
        raw = delivery.properties
        try:
            layout = layout_of(raw)
        except Malformed:
            layout = _UNREADABLE
        if (picker := layout.derived.get(self)) is None:
            picker = layout.derived[self] = layout.picker(self._names)
        return layout, picker(raw)


def header_names(*fields: str) -> list[bytes]:
    return [header_name(field).encode() for field in fields]
