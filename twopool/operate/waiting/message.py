"""Reading a message in the ladder."""

import re
from functools import lru_cache

from twopool.headers import LARGEST_NUMBER, level_header
from twopool.operate.messages.message import Facts, StoredMessage, glance, header_reader
from twopool.policy import ladder
from twopool.wire.frames import Delivery

RETRY, SCHEDULED = REASONS = ("retry", "scheduled")

_ERROR, _error = header_reader("error")
_GROUP, _group = header_reader("group")
_DUE, _due = header_reader("due")
_EXPIRES, _expires = header_reader("expires")
_SENT, _sent = header_reader("sent")
_FAILED, _failed = header_reader("last_failed")
_REPLAYED, _replayed = header_reader("replayed")

_LEVELS = {level_header(level).encode(): level for level in range(ladder.LEVELS)}
_death_times = re.compile(rb"\x04timeT(.{8})", re.DOTALL).findall


class WaitingMessage(StoredMessage):
    __slots__ = ("_raw",)

    def __init__(self, delivery: Delivery) -> None:
        message_id, self._raw = glance(delivery)
        get = self._raw.get
        failed, error = _failed(get(_FAILED)), _error(get(_ERROR))
        facts = Facts(
            delivery.routing_key,
            SCHEDULED if failed is None and error is None else RETRY,
            error,
            _group(get(_GROUP)),
            message_id,
            failed or _sent(get(_SENT)),
            _due(get(_DUE)),
            _replayed(get(_REPLAYED)),
        )
        super().__init__(delivery, facts)

    def leaves(self, level: int) -> int | None:
        """About when this level's TTL runs out for it, in Unix ms. No delivery tells that."""
        until = self.facts.due
        if (expires := _expires(self._raw.get(_EXPIRES))) is not None:
            until = min(until or expires, expires)
        if until is None:
            return None
        on_time = until - _wait_below(level, frozenset(_LEVELS.keys() & self._raw.keys()))
        # One that came down late, as after an outage, leaves late too.
        if hops := _death_times(self._raw.get(b"x-death", b"")):
            entered = min(int.from_bytes(max(hops)) * 1000, LARGEST_NUMBER)
            return max(on_time, entered + ladder.ttl_ms(level))
        return on_time


@lru_cache(maxsize=4096)
def _wait_below(level: int, marks: frozenset[bytes]) -> int:
    return sum(ladder.ttl_ms(_LEVELS[mark]) for mark in marks if _LEVELS[mark] < level)
