import pytest
from hypothesis import given
from hypothesis import strategies as st

from twopool import Park, Retry
from twopool.config import Schedule
from twopool.errors import InvalidBody
from twopool.headers import Headers, QueueRole, Reason
from twopool.policy import ladder, moves
from twopool.policy.retry import Failure, after_failure

NOW = 1_000_000


def fail(error, headers=Headers(), *, company=1, forgiven=False, chance=0, **schedule):  # noqa: B008
    return after_failure(
        headers,
        Failure.of(error)._replace(company=company, forgiven=forgiven),
        Schedule(**schedule),
        NOW,
        chance,
    )


@given(st.integers(1, ladder.LONGEST_TICKS * ladder.TICK_MS))
def test_the_levels_add_up_to_the_delay_and_under_one_tick_more(delay):
    assert delay <= sum(map(ladder.ttl_ms, ladder.levels(delay))) < delay + ladder.TICK_MS


def test_a_delay_past_the_ladder_takes_every_level():
    assert ladder.levels(10**12) == list(reversed(range(ladder.LEVELS)))
    assert ladder.ttl_ms(ladder.LEVELS - 1) < 2**32


@given(st.integers(0, 18), st.floats(0, 1))
def test_a_retry_is_never_early_and_stays_within_its_jitter(spent, chance):
    shortest = min(2**spent, 600) * 1000
    move = fail(OSError(), Headers(attempts=spent), chance=chance)
    assert shortest <= move.delay_ms <= shortest * 1.2
    assert move.headers.due == NOW + move.delay_ms
    assert (move.role, move.headers.attempts) == (QueueRole.SECONDARY, spent + 1)


def test_a_first_retry_waits_in_one_level():
    assert {fail(OSError(), Headers(), chance=n / 100).delay_ms for n in range(101)} == {1000}


@pytest.mark.parametrize(
    ("delay", "levels"), [(1, [0]), (126, [0]), (1000, [3]), (1001, [3]), (1002, [3, 0])]
)
def test_a_millisecond_of_rounding_costs_no_tick(delay, levels):
    assert ladder.levels(moves.schedule(Headers(due=NOW + delay), NOW).delay_ms) == levels


def test_jitter_spreads_retries_over_delays_with_few_hops():
    delays = {fail(OSError(), Headers(attempts=15), chance=n / 100).delay_ms for n in range(100)}
    assert len(delays) > 8
    assert max(len(ladder.levels(delay)) for delay in delays) <= 4


@pytest.mark.parametrize(
    ("error", "spent", "reason", "text"),
    [
        (OSError("down"), 19, Reason.EXHAUSTED, "OSError: down"),
        (Retry(), 19, Reason.EXHAUSTED, "Retry: the handler asked for a retry"),
        (Park("no such user"), 0, Reason.REJECTED, "Park: no such user"),
        (InvalidBody("to: missing"), 0, Reason.INVALID, "InvalidBody: to: missing"),
    ],
)
def test_a_parked_message_says_why_and_when(error, spent, reason, text):
    move = fail(error, Headers(attempts=spent, first_failed=5))
    assert move.role is QueueRole.PARKED
    assert move.headers == Headers(
        attempts=spent + 1, reason=reason, error=text, first_failed=5, last_failed=NOW, parked=NOW
    )


def test_a_handler_chooses_the_delay_and_whether_the_run_counts():
    move = fail(Retry(after=30, count=False), Headers(attempts=19))
    assert (move.delay_ms, move.headers.attempts) == (30_000, 19)
    assert fail(Retry(after=0, count=False)).delay_ms == ladder.TICK_MS


def test_an_outage_spends_no_attempt_but_does_not_excuse_park():
    assert fail(OSError(), Headers(attempts=19), forgiven=True).headers.attempts == 19
    assert fail(Park(), forgiven=True).role is QueueRole.PARKED


def test_a_retry_wakes_when_it_expires_if_that_is_sooner():
    assert fail(Retry(after=3600), Headers(expires=NOW + 500)).delay_ms == 501


@given(st.integers(2, 10_000), st.integers(2, 30))
def test_batches_shrink_so_that_the_last_attempt_runs_alone(size, attempts):
    headers = Headers()
    while size > 1:
        move = fail(OSError(), headers, company=size, attempts=attempts)
        assert move.role is QueueRole.SECONDARY
        assert move.headers.batch < size
        headers, size = move.headers, move.headers.batch
    assert headers.attempts < attempts


@pytest.mark.parametrize("error", [OSError(), Park("one of them")])
def test_no_message_is_parked_for_its_company(error):
    move = fail(error, company=2, attempts=1)
    assert (move.role, move.headers.batch) == (QueueRole.SECONDARY, 1)


def test_any_error_becomes_short_valid_text():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    assert "Unprintable" in fail(Unprintable()).headers.error
    assert len(fail(OSError("\ud800é" * 150_000)).headers.error.encode()) <= 2000
