"""What follows a failed run: another one, later, or the parked queue."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

from twopool.config import Schedule
from twopool.errors import InvalidBody, Park, Retry, leaves
from twopool.headers import Headers, Reason
from twopool.policy import ladder, moves
from twopool.policy.moves import Move, Outcome

CRASHES_TO_PARK = 3


class Failure(NamedTuple):
    """How a run failed for one message. It is plain data, since it comes from another process."""

    text: str
    reason: str | None = None  # to park it with, at once
    counted: bool = True
    after: float | None = None  # seconds, in place of the schedule's delay
    crashed: bool = False  # it ended its process
    company: int = 1  # how many messages shared this error, as one batch
    forgiven: bool = False  # a breaker blames the downstream
    stamp: str | None = None  # for its retry, on a route that folds

    @classmethod
    def of(cls, error: BaseException, company: int = 1) -> Self:
        reason, counted, after = None, True, None
        if isinstance(error, Retry):
            counted, after = bool(error.count), None if error.after is None else float(error.after)
        elif isinstance(error, Park):
            reason = Reason.REJECTED.value
        elif isinstance(error, InvalidBody):
            reason = Reason.INVALID.value
        return cls(moves.shorten(describe(error)), reason, counted, after, False, company)

    @classmethod
    def timeout(cls, seconds: float) -> Self:
        return cls.of(TimeoutError(f"the handler took longer than {seconds:g} s"))

    @property
    def blames_downstream(self) -> bool:
        return self.counted and self.reason is None and not self.crashed


def downstream_works(size: int, failures: Mapping[Any, Failure] | None) -> bool | None:
    """What a run of this many messages says of the downstream, if anything."""
    if not failures or len(failures) < size:
        return True
    return False if any(each.blames_downstream for each in failures.values()) else None


def after_failure(
    headers: Headers, failure: Failure, schedule: Schedule, now_ms: int, chance: float
) -> Move:
    """`chance` is a random number from 0 to 1."""
    delay_ms = _delay_ms(failure, schedule, (headers.attempts or 0) + 1, chance)
    return _next_move(headers, failure, schedule.attempts, now_ms, delay_ms)


@lru_cache(maxsize=32)  # in an outage, messages that travel together fail alike
def _next_move(headers: Headers, failure: Failure, most: int, now_ms: int, delay_ms: int) -> Move:
    attempt, is_alone = (headers.attempts or 0) + 1, failure.company == 1
    spends = failure.counted and not (failure.forgiven and failure.blames_downstream)
    if not spends:
        delay_ms = max(delay_ms, ladder.TICK_MS)  # nothing else bounds such a loop
    headers = headers.replace(
        attempts=attempt if spends else headers.attempts,
        error=failure.text,
        first_failed=headers.first_failed or now_ms,
        last_failed=now_ms,
        due=now_ms + delay_ms,
        stamp=failure.stamp,
        crashes=(headers.crashes or 0) + 1 if failure.crashed else None,
        again=None,
    )
    is_last = is_alone and spends and attempt >= most
    if is_alone and failure.reason is not None:
        return moves.park(headers, Reason(failure.reason), now_ms)
    if failure.crashed and (is_last or (headers.crashes or 0) >= CRASHES_TO_PARK):
        return moves.park(headers, Reason.CRASHED, now_ms)
    if is_last:
        return moves.park(headers, Reason.EXHAUSTED, now_ms)
    if not is_alone and failure.counted:
        size = _smaller_batch(failure.company, most - attempt)
        headers = headers.replace(batch=size)
    return moves.schedule(
        headers, now_ms, Outcome.RETRIED if failure.counted else Outcome.POSTPONED
    )


def describe(error: BaseException) -> str:
    if isinstance(error, Retry) and error.__cause__ is not None:
        error = error.__cause__
    if not isinstance(error, BaseExceptionGroup):
        return _describe_one(error)
    return "; ".join(dict.fromkeys(map(_describe_one, leaves(error))))


def _describe_one(error: BaseException) -> str:
    kind = type(error)
    is_known = kind.__module__ in ("builtins", "__main__", Retry.__module__)
    name = kind.__qualname__ if is_known else f"{kind.__module__}.{kind.__qualname__}"
    try:
        return f"{name}: {error}".removesuffix(": ")
    except Exception:  # an error's own `__str__` may raise
        return name


def _smaller_batch(size: int, attempts_left: int) -> int:
    """Shrink fast enough that the last attempt is alone: only then is the culprit known."""
    if attempts_left <= 1:
        return 1
    return max(1, min(size // 2, round(float(size) ** (1 - 1 / attempts_left))))


def _delay_ms(failure: Failure, schedule: Schedule, attempt: int, chance: float) -> int:
    if failure.after is not None:
        return ladder.ticks(failure.after * 1000) * ladder.TICK_MS
    shortest = schedule.delay(attempt) * 1000
    return ladder.with_few_hops(shortest, shortest * (1 + schedule.jitter * chance))
