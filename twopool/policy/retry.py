"""What follows a failed run: another one, later, or the parked queue."""

from typing import NamedTuple

from twopool.config import Schedule
from twopool.errors import InvalidBody, Park, Retry, leaves
from twopool.headers import Headers, Reason
from twopool.policy import ladder, moves
from twopool.policy.moves import Move, Outcome


class Failure(NamedTuple):
    error: BaseException
    company: int = 1  # how many messages shared this error, as one batch
    forgiven: bool = False  # the breaker blames the downstream
    stamp: str | None = None  # for its retry, on a route that folds


def blames_downstream(error: BaseException) -> bool:
    return not isinstance(error, Park | InvalidBody) and _is_counted(error)


def after_failure(
    headers: Headers, failure: Failure, schedule: Schedule, now_ms: int, chance: float
) -> Move:
    """`chance` is a random number from 0 to 1."""
    error, company, forgiven, stamp = failure
    attempt = (headers.attempts or 0) + 1
    counted = _is_counted(error)
    spends = counted and not (forgiven and blames_downstream(error))
    delay_ms = _delay_ms(error, schedule, attempt, chance)
    if not spends:
        delay_ms = max(delay_ms, ladder.TICK_MS)  # nothing else bounds such a loop
    headers = headers._replace(
        attempts=attempt if spends else headers.attempts,
        error=moves.shorten(describe(error)),
        first_failed=headers.first_failed or now_ms,
        last_failed=now_ms,
        due=now_ms + delay_ms,
        stamp=stamp,
        crashes=None,
        again=None,
    )
    if company == 1 and isinstance(error, (Park, InvalidBody)):
        reason = Reason.REJECTED if isinstance(error, Park) else Reason.INVALID
        return moves.park(headers, reason, now_ms)
    if company == 1 and spends and attempt >= schedule.attempts:
        return moves.park(headers, Reason.EXHAUSTED, now_ms)
    if company > 1 and counted:
        headers = headers._replace(batch=_smaller_batch(company, schedule.attempts - attempt))
    return moves.schedule(headers, now_ms, Outcome.RETRIED)


def describe(error: BaseException) -> str:
    if isinstance(error, Retry) and error.__cause__ is not None:
        error = error.__cause__
    return "; ".join(dict.fromkeys(map(_describe_one, leaves(error))))


def _describe_one(error: BaseException) -> str:
    kind = type(error)
    is_known = kind.__module__ in ("builtins", "__main__", Retry.__module__)
    name = kind.__qualname__ if is_known else f"{kind.__module__}.{kind.__qualname__}"
    try:
        return f"{name}: {error}".removesuffix(": ")
    except Exception:  # an error's own `__str__` may raise
        return name


def _is_counted(error: BaseException) -> bool:
    return not isinstance(error, Retry) or error.count


def _smaller_batch(size: int, attempts_left: int) -> int:
    """Shrink fast enough that the last attempt is alone: only then is the culprit known."""
    if attempts_left <= 1:
        return 1
    return max(1, min(size // 2, round(float(size) ** (1 - 1 / attempts_left))))


def _delay_ms(error: BaseException, schedule: Schedule, attempt: int, chance: float) -> int:
    if isinstance(error, Retry) and error.after is not None:
        return ladder.ticks(error.after * 1000) * ladder.TICK_MS
    shortest = schedule.delay(attempt) * 1000
    return ladder.with_few_hops(shortest, shortest * (1 + schedule.jitter * chance))
