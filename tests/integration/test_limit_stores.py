"""One contract of limits for both stores, and what only a shared one must do."""

import asyncio
import tracemalloc

import pytest
from redis import Redis

from tests.support.runs import most_in_a_period
from twopool.clock import Clock
from twopool.config import Route
from twopool.fleet import redis_limits
from twopool.fleet.memory import MemoryStore
from twopool.fleet.redis import RedisStore
from twopool.policy.limits import Grant, Health, Limits, Released


def limits(is_primary=True, **route):
    return Limits.of(Route(**route), "scope", is_primary=is_primary)


async def granted(store, groups, terms):
    return [each for each in await store.acquire(groups, terms) if isinstance(each, Grant)]


async def grant_soon(store, group, terms, pause=0.01):
    async with asyncio.timeout(30):
        while not (grants := await granted(store, [group], terms)):
            await asyncio.sleep(pause)
    return grants[0]


@pytest.fixture
async def connect(redis_url):
    stores = []

    async def connect():
        stores.append(store := RedisStore(redis_url, Clock()))
        await store.connect()
        return store

    yield connect
    for store in stores:
        await store.close()


@pytest.fixture(params=["memory", "redis"])
async def store(request, connect):
    return MemoryStore(Clock()) if request.param == "memory" else await connect()


async def test_both_caps_hold_and_a_release_makes_room(store):
    terms = limits(limit={"concurrency": 5}, group={"concurrency": 2})
    answers = await store.acquire(["a", "a", "a", None, "b", "b", "c"], terms)
    assert [isinstance(each, Grant) or each.is_for_route for each in answers] == [
        *(True, True, False),
        *(True, True, True, True),
    ]
    assert not isinstance(answers[-1], Grant)
    await store.release([(answers[0], Health.WORKS)], terms)
    assert [grant.group for grant in await granted(store, ["b", "a", "c"], terms)] == ["a"]


async def test_a_rate_says_how_long_to_wait_and_an_unused_grant_is_given_back(store):
    terms = limits(group={"rate": "1/h"})
    grant, refusal, other = await store.acquire(["a", "a", "b"], terms)
    assert (refusal.wait, refusal.is_for_route) == (pytest.approx(3600 + 1), False)  # the margin
    await store.release([(grant, Health.UNUSED), (other, Health.WORKS)], terms)
    assert [each.group for each in await granted(store, ["a", "b"], terms)] == ["a"]


@pytest.mark.parametrize("cap", ["limit", "group"])
async def test_a_pause_follows_each_periods_worth_of_grants(store, cap):
    terms = limits(**{cap: {"rate": "1/h"}})
    for health in (Health.UNUSED, Health.WORKS):
        grant, refusal = await store.acquire(["a", "a"], terms)
        assert refusal.wait == pytest.approx(3601, abs=0.01)
        await store.release([(grant, health)], terms)


async def test_no_period_and_its_margin_hold_more_grants_than_the_rate(store):
    terms = limits(limit={"rate": "3/90ms"})
    times = [(await grant_soon(store, None, terms, pause=0)).at for _ in range(10)]
    assert most_in_a_period(times, 0.0926) <= 3


async def test_what_the_primary_pool_waits_for_is_kept_for_it(store):
    primary, secondary = (limits(each, limit={"rate": "2/h"}) for each in (True, False))
    (grant,) = await granted(store, [None, None], primary)
    await store.release([(grant, Health.UNUSED)], primary)
    assert not await granted(store, [None], secondary)
    assert await granted(store, [None], primary)


async def test_a_breaker_opens_forgives_probes_and_closes(store):
    terms = limits(group={"breaker": {"failures": 2, "cooldown": "300ms"}})
    grants = await granted(store, ["a"] * 5, terms)
    healths = [Health.FAILS, Health.UNKNOWN, Health.FAILS, Health.FAILS]
    assert await store.release(list(zip(grants, healths, strict=False)), terms) == [
        *[Released(False, False)] * 2,
        Released(is_forgiven=False, is_open=True),
        Released(is_forgiven=True, is_open=True),
    ]
    assert await granted(store, ["b"], terms)
    probe = await grant_soon(store, "a", terms)
    assert probe.is_probe
    assert probe.at - grants[0].at >= 0.3
    late = (grants[4], Health.FAILS)
    assert await store.release([(probe, Health.WORKS), late], terms) == [Released(True, False)] * 2
    assert len(await granted(store, ["a"] * 3, terms)) == 3


async def test_memory_forgets_groups_that_are_at_rest():
    store, terms = MemoryStore(Clock()), limits(group={"concurrency": 1})
    assert await granted(store, ["busy"], terms)
    tracemalloc.start()
    try:
        for first in range(0, 10_000, 100):
            grants = await granted(store, list(map(str, range(first, first + 100))), terms)
            await store.release([(grant, Health.WORKS) for grant in grants], terms)
        _, most_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert most_bytes < 1_500_000  # all of them would take over 3 MB
    assert not await granted(store, ["busy"], terms)


async def test_a_worker_that_was_refused_has_the_next_turn(connect, monkeypatch):
    monkeypatch.setattr(redis_limits, "HEAD_START", 60)
    busy, starved, terms = await connect(), await connect(), limits(limit={"concurrency": 1})
    (grant,) = await granted(busy, [None, None], terms)
    assert not await granted(starved, [None], terms)
    await busy.release([(grant, Health.WORKS)], terms)
    assert not await granted(busy, [None], terms)
    assert await granted(starved, [None], terms)


async def test_a_lease_outlives_a_flush_but_not_its_worker(connect, redis_url, monkeypatch):
    monkeypatch.setattr(redis_limits, "LEASE", 2)
    monkeypatch.setattr(redis_limits, "RECOVERY_MS", 3000)
    holder, other, terms = await connect(), await connect(), limits(limit={"concurrency": 1})
    assert await granted(holder, [None], terms)
    with Redis.from_url(redis_url) as admin:
        admin.flushall()
        assert not await granted(other, [None], terms)
        async with asyncio.timeout(30):
            while not admin.zcard("scope:limit:runs"):
                await asyncio.sleep(0.05)
    await holder.close()
    await grant_soon(other, None, terms)
