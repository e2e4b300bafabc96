"""Every way a delivery can end, and the copies that some of them need first."""

from enum import StrEnum
from typing import NamedTuple

from twopool.notes import Notes, Place, Reason

LONGEST_ERROR = 1000  # characters


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FOLDED = "folded"  # another copy stands for it, or a run has covered it
    RETRIED = "retried"
    PARKED = "parked"
    SCHEDULED = "scheduled"  # sent on to the secondary pool, now or when it is due
    DEMOTED = "demoted"
    SUSPECTED = "suspected"
    RERUN = "rerun"  # it succeeded, but may have overwritten a later run's work
    RELEASED = "released"  # handed back to its queue


class Move(NamedTuple):
    """A copy to publish. The delivery is acknowledged once the broker has confirmed it."""

    outcome: Outcome
    place: Place
    notes: Notes
    delay_ms: int = 0


def park(notes: Notes, reason: Reason, now_ms: int, error: str | None = None) -> Move:
    error = notes.error if error is None else shorten(error)
    notes = notes._replace(reason=reason, error=error, parked=now_ms, attempts=notes.attempts or 0)
    return Move(Outcome.PARKED, Place.PARKED, notes._replace(due=None, stamp=None, again=None))


def schedule(notes: Notes, now_ms: int, outcome: Outcome = Outcome.SCHEDULED) -> Move:
    """To the secondary pool when it is due, or to be parked as soon as it expires."""
    until = notes.due or now_ms
    if notes.expires is not None:
        until = min(until, notes.expires + 1)
    return Move(outcome, Place.SECONDARY, notes, max(until - now_ms, 0))


def demote(notes: Notes) -> Move:
    return Move(Outcome.DEMOTED, Place.SECONDARY, notes)


def rerun(notes: Notes, pool: Place) -> Move:
    return Move(Outcome.RERUN, pool, notes._replace(again=1, stamp=None, crashes=None))


def release(notes: Notes, place: Place, returns: int) -> Move | None:
    """A copy, where one more return by the broker would look like a crash. Otherwise none."""
    return put_back(notes, place) if place is Place.SUSPECT or returns else None


def put_back(notes: Notes, place: Place) -> Move:
    return Move(Outcome.RELEASED, place, notes._replace(stamp=None))


def has_expired(notes: Notes, now_ms: int) -> bool:
    return notes.expires is not None and notes.expires < now_ms


def shorten(error: str) -> str:
    text = error[: LONGEST_ERROR + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= LONGEST_ERROR else text[: LONGEST_ERROR - 3] + "..."
