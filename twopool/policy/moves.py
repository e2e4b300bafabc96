"""Every way a delivery can end, and the copies that some of them need first."""

from enum import StrEnum
from typing import NamedTuple

from twopool.headers import Headers, QueueRole, Reason
from twopool.policy.ladder import TICK_MS

LONGEST_ERROR = 1000  # characters
MOST_DOUBLINGS = 12  # of a second: a little over an hour


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FOLDED = "folded"  # another copy stands for it, or a run has covered it
    CANCELLED = "cancelled"  # by `cancel`, before it ran
    RETRIED = "retried"
    POSTPONED = "postponed"  # by `Retry(count=False)`, which is no failure
    PARKED = "parked"
    SCHEDULED = "scheduled"  # sent on to the secondary pool, now or when it is due
    DEMOTED = "demoted"
    OVERFLOWED = "overflowed"  # moved aside, to wait for its group's or its key's turn
    SUSPECTED = "suspected"
    RERUN = "rerun"  # it succeeded, but may have overwritten a later run's work
    RELEASED = "released"  # handed back to its queue


class Move(NamedTuple):
    """A copy to publish. The delivery is acknowledged once the broker has confirmed it."""

    outcome: Outcome
    role: QueueRole
    headers: Headers
    delay_ms: int = 0
    overflow: int | None = None  # the number of the overflow queue, in place of the role's own


def park(headers: Headers, reason: Reason, now_ms: int, error: str | None = None) -> Move:
    error = headers.error if error is None else shorten(error)
    headers = headers.replace(
        reason=reason, error=error, parked=now_ms, attempts=headers.attempts or 0
    )
    return Move(Outcome.PARKED, QueueRole.PARKED, headers.replace(due=None, stamp=None, again=None))


def schedule(headers: Headers, now_ms: int, outcome: Outcome = Outcome.SCHEDULED) -> Move:
    delay_ms = time_to_wait(headers.due, headers.expires, now_ms)
    return Move(outcome, QueueRole.SECONDARY, headers, delay_ms)


def time_to_wait(due: int | None, expires: int | None, now_ms: int) -> int:
    """Until it is due, or until it can be parked because it has expired."""
    delay_ms = (due or now_ms) - now_ms
    # Rounding adds a millisecond to a whole delay. That is not worth another tick, and its hop.
    if delay_ms > TICK_MS and delay_ms % TICK_MS == 1:
        delay_ms -= 1
    if expires is not None:
        delay_ms = min(delay_ms, expires + 1 - now_ms)
    return max(delay_ms, 0)


def demote(headers: Headers) -> Move:
    return Move(Outcome.DEMOTED, QueueRole.SECONDARY, headers)


def rerun(headers: Headers, pool: QueueRole) -> Move:
    return Move(Outcome.RERUN, pool, headers.replace(again=1, stamp=None, crashes=None))


def rerun_later(headers: Headers, now_ms: int) -> Move:
    """The store forgot a rerun too. Each wait is twice the last, in case it forgets everything."""
    doublings = min((headers.again or 1) - 1, MOST_DOUBLINGS)
    due = now_ms + (1000 << doublings)
    headers = headers.replace(again=doublings + 2, due=due, stamp=None, crashes=None)
    return schedule(headers, now_ms, Outcome.RERUN)


def release(headers: Headers, role: QueueRole, returns: int) -> Move | None:
    """A copy, where one more return by the broker would look like a crash. Otherwise none."""
    return put_back(headers, role) if role is QueueRole.SUSPECT or returns else None


def put_back(headers: Headers, role: QueueRole) -> Move:
    return Move(Outcome.RELEASED, role, headers.replace(stamp=None))


def has_expired(headers: Headers, now_ms: int) -> bool:
    return headers.expires is not None and headers.expires < now_ms


def shorten(error: str) -> str:
    text = error[: LONGEST_ERROR + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= LONGEST_ERROR else text[: LONGEST_ERROR - 3] + "..."
