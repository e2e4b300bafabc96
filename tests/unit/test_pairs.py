"""Every pair of features meets one troubled workload: it keeps both promises, or is refused."""

import asyncio
from collections import defaultdict
from datetime import UTC, datetime
from itertools import combinations

import pytest

from tests.support.runs import most_at_once, most_in_a_period
from twopool import App, Config, ConfigError
from twopool.testing import Harness

GROUP = {"key": "json:kwargs.customer"}
FAILURES = {"failures": 3, "cooldown": "1s"}
FEATURES = {
    "group": {"group": GROUP | {"concurrency": 2}},
    "group rate": {"group": GROUP | {"rate": "10/s"}},
    "group breaker": {"group": GROUP | {"breaker": FAILURES}},
    "group pause": {"group": GROUP},
    "limit": {"limit": {"concurrency": 3}},
    "limit rate": {"limit": {"rate": "20/s"}},
    "order": {"order": {"key": "json:kwargs.key"}},
    "buffer": {"buffer": {"max_wait": "100ms"}},
    "folding": {"kind": "reference", "dedup": {"key": "json:kwargs.id"}},
    "breaker": {"breaker": FAILURES},
    "demotion": {"primary": {"demote_after": "200ms"}},
    "tasks": {"format": "celery"},
    "batch": {},
    "pause": {},
    "schedule": {},
    "cancel": {},
    "restart": {},
}
REFUSED = {
    ("order", "folding"): "it cannot go with `order`, since folding",
    ("order", "demotion"): "it cannot go with `order`, since a demoted",
    ("tasks", "batch"): "one call at a time",
}
COUNT, TICK, KEPT, CANCELLED = 48, -1, -2, -3
OUTAGE, PAUSED = (0.25, 1.5), (0.5, 3)


def call(id):
    """One customer sends most. The body suits a task and a plain handler alike."""
    customer = "small" if id % 4 == 0 else "big"
    return {"task": "work", "kwargs": {"id": id, "customer": customer, "key": id % 12}}


def fields(run):
    return [message.data["kwargs"] for message in run.messages]


def app_with(features, work):
    route = {"retry": {"first": "300ms", "longest": "1s", "jitter": 0}}
    for name, setting in (each for feature in features for each in FEATURES[feature].items()):
        route[name] = route[name] | setting if name in route else setting
    hourly = {"hourly": {"route": "work", "every": "1h", "body": call(TICK)}}
    schedules = hourly if "schedule" in features else {}
    app = App(Config(namespace="shop", routes={"work": route}, schedules=schedules))

    async def handle(message):
        await work(message.data["kwargs"]["id"])

    async def handle_batch(messages):
        await work(*(message.data["kwargs"]["id"] for message in messages))

    async def task(id, customer, key):
        await work(id)

    if "batch" in features:
        app.batch("work")(handle_batch)
    elif "tasks" in features:
        app.task("work", name="work")(task)
    else:
        app.handler("work")(handle)
    app.application()
    return app


def play(features):
    """Two waves of messages, around an outage. Every seventh also fails once by itself."""
    flaky = set(range(0, COUNT, 7))

    async def work(*ids):
        await asyncio.sleep(0.06)
        is_flaky = flaky.intersection(ids)
        flaky.difference_update(ids)
        if is_flaky or OUTAGE[0] < harness.elapsed < OUTAGE[1]:
            raise ConnectionError

    start = datetime(2030, 1, 1, 11, 59, 59, tzinfo=UTC)
    with Harness(app_with(features, work), now=start) as harness:
        harness.publish_many("work", map(call, range(COUNT * 3 // 4)))
        harness.publish("work", call(KEPT), delay=1)
        if "cancel" in features:
            harness.cancel("work", harness.publish("work", call(CANCELLED), delay=1))
        harness.advance(PAUSED[0] - harness.elapsed)
        if "pause" in features:
            harness.pause("work", span=PAUSED[1] - PAUSED[0])
        if "group pause" in features:
            harness.pause("work", group="big", span=PAUSED[1] - PAUSED[0])
        harness.publish_many("work", map(call, range(COUNT * 3 // 4, COUNT)))
        if "restart" in features:
            harness.start()
        harness.advance(PAUSED[1])
        harness.drain()
        assert harness.parked("work") == []
        return harness.runs


def most_in_a_second(runs):
    return most_in_a_period([run.at for run in runs], 1)


def check(features):
    runs = play(features)
    done = [each for run in runs if run.succeeded for each in fields(run)]
    ticks = [TICK] if "schedule" in features else []
    assert sorted(each["id"] for each in done) == [KEPT, *ticks, *range(COUNT)]
    assert not all(run.succeeded for run in runs)

    big = [run for run in runs if any(each["customer"] == "big" for each in fields(run))]
    lasting = [run for run in runs if "restart" not in features or run.at > PAUSED[0]]
    if "group" in features:
        assert most_at_once(big) <= 2
    if "limit" in features:
        assert most_at_once(runs) <= 3
    if "group rate" in features:  # a new owner begins with a full allowance
        assert most_in_a_second([run for run in big if run in lasting]) <= 10
    if "limit rate" in features:
        assert most_in_a_second(lasting) <= 20
    stopped = runs if "pause" in features else big if "group pause" in features else []
    assert [run.at for run in stopped if PAUSED[0] < run.at < PAUSED[1]] == []
    if "order" in features:
        tried = defaultdict(list)
        for each in (each for run in runs for each in fields(run) if each["id"] >= 0):
            tried[each["key"]].append(each["id"])
        assert tried == {key: sorted(ids) for key, ids in tried.items()}


@pytest.mark.parametrize("pair", list(combinations(FEATURES, 2)), ids=" + ".join)
def test_a_pair_works_or_is_refused_with_the_reason(pair):
    if pair in REFUSED:
        with pytest.raises(ConfigError, match=REFUSED[pair]):
            app_with(pair, None)
    else:
        check(pair)


def succeeded(harness):
    return [each["id"] for run in harness.runs if run.succeeded for each in fields(run)]


async def rest(*ids):
    await asyncio.sleep(0.01)


@pytest.mark.parametrize("cancels", ["a", "b", "c", "ab", "abc"])
def test_folded_duplicates_run_unless_all_are_cancelled(cancels):
    with Harness(app_with(["folding", "buffer"], rest)) as harness:
        for id in "abc":
            harness.publish("work", call(1), delay=5, message_id=id)
        for id in cancels:
            harness.cancel("work", id)
        harness.drain()
        assert succeeded(harness) == ([] if cancels == "abc" else [1])


@pytest.mark.parametrize("delay", [None, 5])
def test_the_retry_of_folded_duplicates_outlives_the_cancel_of_one(delay):
    with Harness(app_with(["folding", "buffer"], rest)) as harness:
        harness.fail("work")
        for id in "ab":
            harness.publish("work", call(1), delay=delay, message_id=id)
        harness.cancel("work", "b")
        harness.drain()
        assert succeeded(harness) == [1]


def test_a_cancel_reaches_a_keys_retry_and_its_scheduled_follower():
    with Harness(app_with(["order"], rest)) as harness:
        harness.fail("work", times=8)
        failing = harness.publish("work", call(0))
        follower = harness.publish("work", call(12), delay=0.2)
        harness.advance(4)
        harness.publish("work", call(24))
        harness.cancel("work", follower)
        harness.cancel("work", failing)
        harness.advance(30)
        assert succeeded(harness) == [24]


@pytest.mark.parametrize("other", ["folding", "batch", "limit", "group breaker"])
def test_a_group_that_is_paused_in_the_secondary_pool_still_runs_fresh_messages(other):
    with Harness(app_with(["group pause", other], rest)) as harness:
        harness.pause("work", group="big", pool="secondary")
        harness.fail("work")
        harness.publish("work", call(1))
        harness.publish("work", call(2), delay=1)
        harness.advance(3)
        harness.publish_many("work", [call(3), call(4)])
        harness.advance(3)
        assert sorted(succeeded(harness)) == [3, 4]
        harness.resume("work", group="big")
        harness.drain()
        assert sorted(succeeded(harness)) == [1, 2, 3, 4]
