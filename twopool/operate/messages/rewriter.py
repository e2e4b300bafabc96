"""Copying many messages of one layout as an earlier one was copied, without opening each."""

from collections.abc import Callable

from twopool.operate.messages.message import StoredMessage
from twopool.wire.layout import Layout, Name, Picker, pick

MOST_LAYOUTS = 4096


class Rewriter:
    """It watches `rewrite`, and repeats it if that did no more than keep, drop and set values.

    `rewrite` gives a copy's properties and body, and must treat all messages alike. `constants`
    name the values that it sets.
    """

    def __init__(
        self, rewrite: Callable[[StoredMessage], tuple[bytes, bytes]], *constants: Name
    ) -> None:
        self._rewrite = rewrite
        self._constants = constants
        self._learnt: dict[Layout | None, tuple[bytes, Picker] | None] = {None: None}

    def copy(self, message: StoredMessage) -> tuple[bytes, bytes]:
        layout, delivery = message.plain_layout, message.delivery
        if learnt := self._learnt.get(layout):
            return learnt[0] % learnt[1](delivery.properties), delivery.body
        properties, body = self._rewrite(message)
        is_typical = body == delivery.body and not message.opened[0].invalid_headers
        if layout and layout not in self._learnt and is_typical:
            if len(self._learnt) > MOST_LAYOUTS:
                self._learnt.clear()
            self._learnt[layout] = self._learn(layout, delivery.properties, properties)
        return properties, body

    def _learn(self, layout: Layout, before: bytes, after: bytes) -> tuple[bytes, Picker] | None:
        between, sources, at = [], [], 0
        for name, place in Layout(after).slots:
            if name in self._constants:
                continue
            source = layout.places.get(name)
            if source is None or before[source] != after[place]:
                return None
            between.append(after[at : place.start])
            sources.append(source)
            at = place.stop
        form = b"%b".join(part.replace(b"%", b"%%") for part in [*between, after[at:]])
        return form, pick(sources)
