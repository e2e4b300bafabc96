"""Whether a delivery may run where and when it arrived."""

from twopool.envelope import Envelope
from twopool.notes import Notes, Place, Reason, header_name
from twopool.policy import moves
from twopool.policy.moves import Move, Outcome

RETURNS_TO_SUSPECT = 2
CRASHES_TO_PARK = 3

_TIMES = ("due", "delay", "expires")


def admit(envelope: Envelope, place: Place, now_ms: int) -> Notes | Move:
    """The notes to run it with, or the move to make instead. Its times must be absolute."""
    notes = envelope.notes
    for name in envelope.nonsense:
        if name in _TIMES:  # running it anyway might be too early, or too late
            error = f"{header_name(name)} is not a number of milliseconds"
            return moves.park(notes, Reason.INVALID, now_ms, error)
    if moves.has_expired(notes, now_ms):
        return moves.park(notes, Reason.EXPIRED, now_ms)
    if notes.due is not None and notes.due > now_ms:
        return moves.schedule(notes, now_ms)
    if place is Place.PRIMARY and (notes.due is not None or notes.pool == Place.SECONDARY):
        return moves.schedule(notes._replace(stamp=None), now_ms)

    if place is Place.SUSPECT:
        return _judge(notes, envelope.returns, now_ms)
    if envelope.returns >= RETURNS_TO_SUSPECT or notes.crashes:
        return Move(Outcome.SUSPECTED, Place.SUSPECT, notes._replace(stamp=None))
    if notes.stamp is not None and (place is Place.PRIMARY or envelope.returns):
        # A run that was cut short may have written old data at any time up to now.
        return notes._replace(stamp=None)
    return notes


def _judge(notes: Notes, returns: int, now_ms: int) -> Notes | Move:
    notes = notes._replace(crashes=(notes.crashes or 0) + returns or None, stamp=None)
    if (notes.crashes or 0) < CRASHES_TO_PARK:
        return notes
    error = f"its worker vanished {notes.crashes} times while it was the one suspect in hand"
    return moves.park(notes, Reason.CRASHED, now_ms, error)


def with_absolute_times(envelope: Envelope, now_ms: int, demote_after: float | None) -> Notes:
    """The notes for any copy: a delay or an expiration must not start again at each hop."""
    notes = envelope.notes
    if notes.delay is not None:
        notes = notes._replace(due=max(notes.due or 0, now_ms + 1 + notes.delay), delay=None)

    if envelope.ttl_ms is not None:
        deadline = now_ms + envelope.ttl_ms  # a delivery does not say how long it was queued
    elif envelope.demotion is not None:
        at_ms, own_ttl_ms = envelope.demotion
        left = 0 if demote_after is None else own_ttl_ms - round(demote_after * 1000)
        deadline = min(at_ms, now_ms) + left if left > 0 else min(at_ms, now_ms - 1)
    else:
        return notes
    return notes._replace(expires=min(deadline, notes.expires or deadline))
