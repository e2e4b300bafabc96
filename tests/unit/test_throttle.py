import math
import random
from collections import Counter

import pytest

from tests.support.runs import most_in_a_period
from twopool.config import BreakerSettings, Route
from twopool.headers import QueueRole
from twopool.policy.throttle import Breaker, Bucket, Throttle

PRIMARY, SECONDARY = QueueRole.PRIMARY, QueueRole.SECONDARY


def starts(route, busy, seconds, step=0.001):
    """Each start, when the pools in `busy` always have work, and ask in that order."""
    throttle, started = Throttle(route), []
    for now in (tick * step for tick in range(int(seconds / step))):
        for pool in busy:
            while throttle.wait(pool, now) <= 0:
                throttle.spend(pool, now)
                started.append((now, pool))
    return started


@pytest.mark.parametrize("count", [1, 5, 20, 200, 5000])
@pytest.mark.parametrize("pool", [PRIMARY, SECONDARY])
def test_no_second_holds_more_than_the_rate_and_little_of_it_is_wasted(count, pool):
    times = [now for now, _ in starts(Route(rate=f"{count}/s"), [pool], 5)]
    assert most_in_a_period(times, 1.029) <= count
    assert len(times) >= 0.94 * 5 * count


@pytest.mark.parametrize(
    ("text", "lateness"),
    [("2/s", 0.029), ("10/min", 0.99), ("100/s", 0.029), ("2000/s", 0.029), ("5/100ms", 0.0029)],
)
@pytest.mark.parametrize("unsteady", [0, 2], ids=["a backlog", "lulls and unused starts"])
def test_a_rate_is_reached_and_not_passed_by_runs_that_start_late(text, lateness, unsteady):
    rate, chance = Route(rate=text).rate, random.Random(1)
    bucket, now, times = Bucket(rate), 0.0, []
    while now < 8 * rate.period:
        if chance.random() < unsteady / rate.count / 4:
            now += chance.random() * 3 * lateness
        now += max(bucket.wait(now), 0)
        bucket.spend(now, 1)
        if chance.random() < unsteady / 10:
            bucket.spend(now, -1)
        else:
            times.append(now)
    assert most_in_a_period(times, rate.period) == rate.count
    assert most_in_a_period(times, rate.period + lateness) == rate.count


@pytest.mark.parametrize("count", [5, 200])
def test_a_busy_primary_pool_gets_the_whole_rate_even_if_it_asks_last(count):
    started = starts(Route(rate=f"{count}/s"), [SECONDARY, PRIMARY], 3)
    assert {pool for now, pool in started if now > 0} == {PRIMARY}


def test_the_secondary_rate_binds_only_the_secondary_pool():
    route = Route(secondary={"rate": "10/s"})
    assert Counter(pool for _, pool in starts(route, [SECONDARY], 2)) == {SECONDARY: 20}
    assert not Throttle(route).limits(PRIMARY)


def test_a_start_that_was_not_needed_is_given_back():
    throttle = Throttle(Route(rate="1/s"))
    throttle.spend(PRIMARY, 0)
    assert throttle.wait(PRIMARY, 0) == 1.03
    throttle.spend(PRIMARY, 0, -1)
    assert throttle.wait(PRIMARY, 0) <= 0


def breaker_after(*results, **settings):
    breaker = Breaker(BreakerSettings(failures=3, cooldown=5, **settings))
    for succeeded in results:
        breaker.ended(PRIMARY, succeeded, began=0, now=0)
    return breaker


def test_only_failures_in_a_row_open_the_breaker():
    assert not breaker_after(False, False, True, False, False, None, None).is_open
    assert breaker_after(False, None, False, False).is_open


def test_it_sheds_only_while_open_and_only_if_asked_to():
    assert breaker_after(False, False, False, overflow="demote").sheds
    assert not breaker_after(False, overflow="demote").sheds
    assert not breaker_after(False, False, False).sheds


def test_an_open_breaker_allows_one_probe_for_each_cooldown():
    breaker = breaker_after(False, False, False)
    assert (breaker.wait(1), breaker.wait(5)) == (4, 0)
    breaker.spend(5, 1)
    assert breaker.ended(SECONDARY, False, began=5, now=6)
    assert breaker.wait(6) == 4


def test_a_run_that_began_in_the_outage_is_forgiven_after_it_too():
    breaker = breaker_after(False, False, False)
    breaker.ended(PRIMARY, True, began=9, now=10)
    assert all(breaker.ended(PRIMARY, False, began=8, now=11) for _ in range(5))
    assert not breaker.is_open
    assert not breaker.ended(PRIMARY, False, began=11, now=12)


def test_after_an_outage_the_secondary_pool_doubles_from_one():
    breaker, waves = breaker_after(False, False, False, True), []
    for now in range(1, 5):
        waves.append(0)
        while breaker.wait(now) < math.inf:
            breaker.spend(now, 1)
            waves[-1] += 1
        for _ in range(waves[-1]):
            breaker.ended(SECONDARY, True, began=now, now=now)
    assert waves == [1, 2, 4, 8]
