"""Reading a message in the ladder."""

import re

from twopool.headers import LARGEST_NUMBER, level_header
from twopool.operate.messages.message import (
    Facts,
    Glance,
    StoredMessage,
    header_names,
    read_number,
    read_text,
)
from twopool.policy import ladder
from twopool.wire.frames import Delivery
from twopool.wire.tables import text

RETRY, SCHEDULED = REASONS = ("retry", "scheduled")

_FIELDS = ("error", "group", "last_failed", "sent", "due", "expires", "replayed")
_GLANCE = Glance(*header_names(*_FIELDS), b"x-death")
_death_times = re.compile(rb"\x04timeT(.{8})", re.DOTALL).findall


class WaitingMessage(StoredMessage):
    __slots__ = ("_deaths",)

    def __init__(self, delivery: Delivery) -> None:
        self.delivery, self._opened = delivery, None
        self._layout, raw = _GLANCE.at(delivery)
        message_id, error, group, failed, sent, due, expires, replayed, self._deaths = raw
        self.facts = Facts(
            delivery.routing_key,
            RETRY if failed or error else SCHEDULED,
            read_text(error),
            read_text(group),
            text(message_id) or None,
            read_number(failed or sent),
            read_number(due),
            read_number(expires) if expires else None,
            read_number(replayed) if replayed else None,
        )

    def leaves(self, level: int) -> int | None:
        """About when this level's TTL runs out for it, in Unix ms. No delivery tells that."""
        due, expires = self.facts.due, self.facts.expires
        if due is None:
            return None
        on_time = (due if expires is None else min(due, expires)) - self._wait_below(level)
        # One that came down late, as after an outage, leaves late too.
        if self._deaths and (hops := _death_times(self._deaths)):
            entered = min(int.from_bytes(max(hops)) * 1000, LARGEST_NUMBER)
            return max(on_time, entered + ladder.ttl_ms(level))
        return on_time

    def _wait_below(self, level: int) -> int:
        layout = self._layout
        if (wait := layout.derived.get(level)) is None:
            marked = (each for each in range(level) if level_header(each).encode() in layout.places)
            wait = layout.derived[level] = sum(map(ladder.ttl_ms, marked))
        return int(wait)
