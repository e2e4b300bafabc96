"""Which messages a cancel reaches."""

from typing import NamedTuple

from twopool.envelope import Envelope


class Sending(NamedTuple):
    """What a cancel knows a message by."""

    message_id: bytes
    sent_ms: int
    is_folded: bool  # it is a copy that stands for duplicates too, whose ids are not known

    def is_cancelled(self, cancelled_at: int | None) -> bool:
        """An id may be used again: a cancel does not reach what was sent after it."""
        return cancelled_at is not None and self.sent_ms <= cancelled_at and not self.is_folded


def sending_of(envelope: Envelope) -> Sending:
    message_id, headers = envelope.properties.fields.get("message_id", b""), envelope.headers
    return Sending(message_id, headers.sent or 0, bool(headers.folded))
