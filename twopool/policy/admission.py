"""Whether a delivery may run where and when it arrived."""

from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole, Reason, header_name
from twopool.policy import moves
from twopool.policy.moves import Move, Outcome
from twopool.policy.retry import CRASHES_TO_PARK

RETURNS_TO_SUSPECT = 2

_TIMES = ("due", "delay", "expires")
_PRIMARY, _SUSPECT = QueueRole.PRIMARY, QueueRole.SUSPECT  # Python 3.11 is slow to look these up


def admit(envelope: Envelope, role: QueueRole, now_ms: int) -> Headers | Move:
    """The headers to run it with, or the move to make instead. Its times must be absolute."""
    headers = envelope.headers
    for name in envelope.invalid_headers:
        if name in _TIMES:  # running it anyway might be too early, or too late
            error = f"{header_name(name)} is not a number of milliseconds"
            return moves.park(headers, Reason.INVALID, now_ms, error)
    if moves.has_expired(headers, now_ms):
        return moves.park(headers, Reason.EXPIRED, now_ms)
    if headers.due is not None and headers.due > now_ms:
        return moves.schedule(headers, now_ms)
    if role is _PRIMARY and (headers.due is not None or headers.pool == QueueRole.SECONDARY):
        return moves.schedule(headers.replace(stamp=None), now_ms)

    if role is _SUSPECT:
        return _judge(headers, envelope.returns, now_ms)
    if envelope.returns >= RETURNS_TO_SUSPECT or headers.crashes:
        return Move(Outcome.SUSPECTED, QueueRole.SUSPECT, headers.replace(stamp=None))
    if headers.stamp is not None and (role is _PRIMARY or envelope.returns):
        # A run that was cut short may have written old data at any time up to now.
        return headers.replace(stamp=None)
    return headers


def _judge(headers: Headers, returns: int, now_ms: int) -> Headers | Move:
    headers = headers.replace(crashes=(headers.crashes or 0) + returns or None, stamp=None)
    if (headers.crashes or 0) < CRASHES_TO_PARK:
        return headers
    error = f"its worker vanished {headers.crashes} times while it was the one suspect in hand"
    return moves.park(headers, Reason.CRASHED, now_ms, error)


def with_absolute_times(envelope: Envelope, now_ms: int, demote_after: float | None) -> Headers:
    """The headers for any copy: a delay or an expiration must not start again at each hop."""
    headers = envelope.headers
    if headers.delay is not None:
        headers = headers.replace(due=max(headers.due or 0, now_ms + 1 + headers.delay), delay=None)

    if envelope.ttl_ms is not None:
        # Only a producer can say how long it was queued. A `timestamp` may be an event's time.
        # The broker has delivered it, so a time that would have expired it is a slow clock's.
        queued = now_ms - (headers.sent or now_ms)
        deadline = now_ms + envelope.ttl_ms - (queued if 0 < queued < envelope.ttl_ms else 0)
    elif envelope.demotion is not None:
        at_ms, own_ttl_ms = envelope.demotion
        left = 0 if demote_after is None else own_ttl_ms - round(demote_after * 1000)
        deadline = min(at_ms, now_ms) + left if left > 0 else min(at_ms, now_ms - 1)
    else:
        return headers
    return headers.replace(expires=min(deadline, headers.expires or deadline))
