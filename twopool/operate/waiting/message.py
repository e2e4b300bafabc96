"""Reading a message in the ladder."""

from twopool.headers import read_number
from twopool.operate.messages.message import Facts, StoredMessage, read_text
from twopool.reading.glance import Glance, header_names
from twopool.reading.levels import leaves
from twopool.wire.frames import Delivery
from twopool.wire.tables import text

RETRY, SCHEDULED = REASONS = ("retry", "scheduled")

_FIELDS = ("error", "group", "last_failed", "sent", "due", "expires", "replayed")
_GLANCE = Glance(*header_names(*_FIELDS), b"x-death")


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
        return leaves(level, self._layout, self.facts.due, self.facts.expires, self._deaths)
