"""Where each value lies in a message's properties.

Most of a queue's messages have the same names, types and lengths. So one is parsed, and the others
are compared with it under a mask and cut at the same places, several times faster.
"""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

from twopool.wire.properties import Properties, _present

Name = str | bytes  # of a property, or of a header
Picker = Callable[[bytes], tuple[bytes, ...]]

LONGEST_REMEMBERED = 2048  # bytes
MOST_LENGTHS, MOST_OF_A_LENGTH = 256, 16

_NOTHING = slice(0, 0)
_SIZED = b"SxAF"


class Layout:
    """A header's value includes its type octet, as in an `Entry`."""

    def __init__(self, raw: bytes) -> None:
        properties, mask = Properties.parse(raw), bytearray(b"\xff" * len(raw))
        self.slots: list[tuple[Name, slice]] = []
        self.derived: dict[object, Any] = {}  # what its users have worked out for it
        at = 2

        def place(name: Name, lead: int, value: bytes, fixed: int) -> None:
            nonlocal at
            start, at = at + lead, at + lead + len(value)
            self.slots.append((name, slice(start, at)))
            mask[start + fixed : at] = bytes(len(value) - fixed)

        for field, width in _present(raw[:2]):
            if field != "headers":
                place(field, 0 if width else 1, properties.fields[field], 0)
                continue
            at += 4
            for header, value in properties.headers:
                place(header, 1 + len(header), value, 5 if value[0] in _SIZED else 1)
        self.places = dict(self.slots)
        self.mask = int.from_bytes(mask)
        self.skeleton = int.from_bytes(raw) & self.mask

    def picker(self, names: Iterable[Name]) -> Picker:
        """It gives these values, with an empty one for each that is absent."""
        return pick([self.places.get(name, _NOTHING) for name in names])


def pick(slices: list[slice]) -> Picker:
    if len(slices) > 1:
        return itemgetter(*slices)
    return lambda raw: tuple([raw[each] for each in slices])


_known: dict[int, list[Layout]] = {}


def layout_of(raw: bytes) -> Layout:
    """It raises `Malformed` as parsing does."""
    bits = int.from_bytes(raw)
    for layout in _known.get(len(raw), ()):
        if bits & layout.mask == layout.skeleton:
            return layout
    layout = Layout(raw)
    if len(raw) <= LONGEST_REMEMBERED:
        if len(_known) >= MOST_LENGTHS and len(raw) not in _known:
            _known.clear()
        _known[len(raw)] = [layout, *_known.get(len(raw), ())][:MOST_OF_A_LENGTH]
    return layout
