"""Reading a parked message."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from twopool.envelope import Envelope
from twopool.headers import Headers, Reason, read_number
from twopool.operate.messages.message import Facts, StoredMessage, read_text
from twopool.policy import moves
from twopool.policy.admission import with_absolute_times
from twopool.reading.glance import Glance, header_names
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties
from twopool.wire.tables import Malformed, text

DEAD_LETTERED = "dead-lettered"  # the broker moved it, so no worker noted a reason
REASONS = (*map(str, Reason), DEAD_LETTERED)

_GLANCE = Glance(*header_names("reason", "error", "group", "parked", "expires", "replayed"))


class Origin(NamedTuple):
    """What it takes to undo the broker's own moves of a route's messages."""

    route: str
    primary_queue: str
    demote_after: float | None
    now_ms: int


class ParkedMessage(StoredMessage):
    __slots__ = ("_origin",)

    def __init__(self, origin: Origin, delivery: Delivery) -> None:
        self._origin, self.delivery, self._opened = origin, delivery, None
        self._layout, raw = _GLANCE.at(delivery)
        message_id, reason, error, group, parked, expires, replayed = raw
        self.facts = facts = Facts(
            origin.route,
            read_text(reason),
            read_text(error),
            read_text(group),
            text(message_id) or None,
            read_number(parked),
            None,
            read_number(expires) if expires else None,
            read_number(replayed) if replayed else None,
        )
        if facts.reason is None:
            _, told = self._opened = self._open()
            self.facts = replace(facts, reason=told.reason, error=told.error, since=told.parked)

    def _open(self) -> tuple[Envelope, Headers]:
        _, primary_queue, demote_after, now_ms = self._origin
        envelope = Envelope.open(self.delivery, primary_queue)
        headers = with_absolute_times(envelope, now_ms, demote_after)
        if headers.reason is None:
            headers = _as_the_broker_tells_it(headers, self.delivery)
        return envelope, headers


def _as_the_broker_tells_it(headers: Headers, delivery: Delivery) -> Headers:
    headers = headers.replace(reason=DEAD_LETTERED)
    with suppress(Malformed):
        match Properties.parse(delivery.properties).read_headers().get("x-death"):
            case [{"queue": str(queue), "reason": str(why), "time": datetime() as at}, *_]:
                error = moves.shorten(headers.error or f"the broker moved it from {queue}: {why}")
                return headers.replace(error=error, parked=int(at.timestamp()) * 1000)
    return headers
