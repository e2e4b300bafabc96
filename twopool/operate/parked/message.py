"""A parked message as an operator sees it, and the filters that choose among them."""

import base64
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from twopool.envelope import Envelope
from twopool.headers import Headers, Reason
from twopool.policy import moves
from twopool.policy.admission import with_absolute_times
from twopool.wire import tables
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties
from twopool.wire.tables import Malformed

DEAD_LETTERED = "dead-lettered"  # the broker moved it, so no worker noted a reason
REASONS = (*map(str, Reason), DEAD_LETTERED)
LONGEST_TEXT_BODY = 1 << 20  # escapes could make a longer one six times its size


@dataclass(slots=True)
class ParkedMessage:
    tag: int
    envelope: Envelope
    headers: Headers

    @classmethod
    def open(
        cls, delivery: Delivery, primary_queue: str, demote_after: float | None, now_ms: int
    ) -> Self:
        envelope = Envelope.open(delivery, primary_queue)
        headers = with_absolute_times(envelope, now_ms, demote_after)
        if headers.reason is None:
            headers = _as_the_broker_tells_it(headers, delivery)
        return cls(delivery.tag, envelope, headers)

    @property
    def message_id(self) -> str | None:
        raw = self.envelope.properties.fields.get("message_id")
        return None if raw is None else tables.text(raw)

    def has_expired(self, now_ms: int) -> bool:
        return self.headers.reason == Reason.EXPIRED or moves.has_expired(self.headers, now_ms)

    def about(self) -> dict[str, Any]:
        """All but the body, as JSON."""
        headers = self.headers
        facts = {
            "id": self.message_id,
            "reason": headers.reason,
            "error": headers.error,
            "attempts": headers.attempts,
            "first_failed": moment(headers.first_failed),
            "last_failed": moment(headers.last_failed),
            "parked": moment(headers.parked),
            "expires": moment(headers.expires),
            "exchange": headers.exchange,
            "routing_key": headers.routing_key,
            "properties": self.envelope.sent_fields(),
            "headers": self.envelope.sent_headers(),
            "size": len(self.envelope.body),
        }
        return {name: readable(value) for name, value in facts.items()}

    def body_as_json(self) -> dict[str, str]:
        body = self.envelope.body
        if len(body) <= LONGEST_TEXT_BODY:
            with suppress(UnicodeDecodeError):
                return {"body": body.decode()}
        return {"body_base64": base64.b64encode(body).decode()}


@dataclass(frozen=True)
class Selection:
    """A message must pass every filter that is set. Times are Unix ms."""

    reason: str | None = None
    error: str | None = None
    ids: frozenset[str] = frozenset()
    before: float | None = None
    after: float | None = None
    limit: int | None = None
    newest: float = math.inf  # unlike `before`, it lets a message of unknown age pass

    def takes(self, message: ParkedMessage) -> bool:
        headers, parked = message.headers, message.headers.parked
        return (
            self.reason in (None, headers.reason)
            and (self.error is None or self.error.casefold() in (headers.error or "").casefold())
            and (not self.ids or message.message_id in self.ids)
            and (self.before is None or (parked is not None and parked <= self.before))
            and (self.after is None or (parked is not None and parked >= self.after))
            and (parked or 0) <= self.newest
        )


def moment(unix_ms: int | None) -> str | None:
    if unix_ms is None:
        return None
    return datetime.fromtimestamp(unix_ms / 1000, UTC).isoformat(timespec="milliseconds")


def readable(value: object) -> Any:
    """What strict JSON can hold, for any AMQP value. Bytes that are not UTF-8 become escapes."""
    match value:
        case str():
            return readable(tables.raw_text(value))
        case bytes():
            return value.decode(errors="backslashreplace")
        case None | int():
            return value
        case float() if math.isfinite(value):
            return value
        case list():
            return list(map(readable, value))
        case Mapping():
            return {readable(name): readable(item) for name, item in value.items()}
    return str(value)


def _as_the_broker_tells_it(headers: Headers, delivery: Delivery) -> Headers:
    headers = headers._replace(reason=DEAD_LETTERED)
    with suppress(Malformed):
        match Properties.parse(delivery.properties).read_headers().get("x-death"):
            case [{"queue": str(queue), "reason": str(why), "time": datetime() as at}, *_]:
                error = moves.shorten(headers.error or f"the broker moved it from {queue}: {why}")
                return headers._replace(error=error, parked=int(at.timestamp()) * 1000)
    return headers
