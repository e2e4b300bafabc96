"""Groups and limits, on the harness's virtual clock."""

import asyncio
from collections import Counter

import pytest

from tests.support.runs import most_at_once, most_in_a_period
from twopool import App, Config, ConfigError
from twopool.testing import Harness

BY_CUSTOMER = {"key": "json:customer"}


def webhooks(handler=None, *, batch=False, **route):
    app = App(Config(namespace="shop", routes={"hooks": route}))

    async def take_its_time(message):
        await asyncio.sleep(message.data.get("takes", 0.01))

    (app.batch if batch else app.handler)("hooks")(handler or take_its_time)
    return app


def send(harness, customer, count=1, **fields):
    options = {name: fields.pop(name) for name in ("pool",) if name in fields}
    bodies = [{"customer": customer, "n": n, **fields} for n in range(count)]
    harness.publish_many("hooks", bodies, **options)


def runs_of(harness, *customers):
    return [run for run in harness.runs if run.messages[0].group in customers]


@pytest.mark.parametrize("pool", ["primary", "secondary"])
def test_a_quiet_group_does_not_wait_behind_a_flood_or_a_slow_group(pool):
    with Harness(webhooks(group=BY_CUSTOMER, secondary={"concurrency": 16})) as harness:
        send(harness, "flood", 2000, pool=pool)
        send(harness, "slow", 40, takes=3, pool=pool)
        harness.advance(0.5)
        for n in range(20):
            send(harness, f"quiet{n}", pool=pool)
            assert runs_of(harness, f"quiet{n}")
            harness.advance(0.05)
        harness.drain()
        noisy = [run for run in runs_of(harness, "flood", "slow") if run.at > 3.5]
        assert most_at_once(noisy) == 12
        assert Counter(run.message.group for run in harness.runs)["flood"] == 2000
        assert {(run.pool, run.message.attempt) for run in harness.runs} == {(pool, 1)}


def test_noisy_groups_share_the_time_and_a_small_flood_does_not_wait_for_big_ones():
    with Harness(webhooks(group=BY_CUSTOMER)) as harness:
        for n in range(7):
            send(harness, f"big{n}", 400, takes=0.02 * (1 + n % 2))
        send(harness, "small", 100, takes=0.02)
        harness.advance(4)
        used = Counter()
        for run in harness.runs:
            used[run.message.group] += (run.ended or 4) - run.at
        assert len(runs_of(harness, "small")) == 100
        del used["small"]
        assert max(used.values()) < 1.3 * min(used.values())


@pytest.mark.parametrize(("customers", "takes"), [(20, 0.1), (100, 3)])
def test_a_quiet_group_does_not_wait_behind_a_backlog_that_many_groups_share(customers, takes):
    with Harness(webhooks(group=BY_CUSTOMER)) as harness:
        backlog = [{"customer": n % customers, "takes": takes} for n in range(1500)]
        harness.publish_many("hooks", backlog)
        harness.advance(4)
        send(harness, "quiet")
        harness.advance(0.2)
        assert runs_of(harness, "quiet")


def test_a_crowd_of_noisy_groups_leaves_only_the_slots_that_quiet_ones_use():
    with Harness(webhooks(group=BY_CUSTOMER)) as harness:
        harness.publish_many("hooks", [{"customer": n % 12, "takes": 0.2} for n in range(720)])
        harness.advance(3)
        assert most_at_once([run for run in harness.runs if run.at > 1 and run.ended]) == 15
        for tick in range(30):
            for n in range(3):
                send(harness, f"quiet{tick}-{n}", takes=0.05)
            assert tick < 10 or all(runs_of(harness, f"quiet{tick}-{n}") for n in range(3))
            harness.advance(0.1)


def test_with_no_key_the_producer_names_the_group_and_a_message_with_none_is_not_limited():
    with Harness(webhooks(group={"concurrency": 2})) as harness:
        harness.publish_many("hooks", [{"takes": 1}] * 6, group="a")
        harness.publish_many("hooks", [{"takes": 1}] * 6)
        harness.drain()
        assert (most_at_once(runs_of(harness, "a")), most_at_once(runs_of(harness, None))) == (2, 6)


def test_caps_count_both_pools_and_the_primary_goes_first():
    route = {"group": BY_CUSTOMER | {"concurrency": 3}, "limit": {"concurrency": 7}}
    with Harness(webhooks(**route)) as harness:
        for customer in "abcd":
            send(harness, customer, 20, takes=1, pool="secondary")
        for customer in "abcd":
            send(harness, customer, 20, takes=1)
        harness.drain()
        assert most_at_once(harness.runs) == 7
        assert max(most_at_once(runs_of(harness, customer)) for customer in "abcd") == 3
        pools = [run.pool for run in harness.runs]
        assert pools[4:74] == ["primary"] * 70
        assert len(pools) == 160


def test_a_groups_rate_is_its_own():
    with Harness(webhooks(group=BY_CUSTOMER | {"rate": "10/s"})) as harness:
        for customer in "ab":
            send(harness, customer, 50)
        harness.drain()
        for customer in "ab":
            times = [run.at for run in runs_of(harness, customer)]
            assert most_in_a_period(times, 1) == most_in_a_period(times, 1.029) == 10
            assert (len(times), times[-1] < 5.5) == (50, True)


def test_dead_groups_get_only_probes_park_nothing_and_hold_up_no_one():
    dead = {f"dead{n}" for n in range(12)}  # more than there are overflow queues

    async def deliver(message):
        await asyncio.sleep(0.01)
        if message.group in dead:
            raise ConnectionError

    breaker = {"failures": 3, "cooldown": "5s"}
    app = webhooks(deliver, group=BY_CUSTOMER | {"breaker": breaker}, retry={"attempts": 3})
    with Harness(app) as harness:
        for customer in sorted(dead):
            send(harness, customer, 100)
        harness.advance(5)
        opened = len(harness.runs)
        send(harness, "alive", 300)
        harness.advance(20)
        assert len(runs_of(harness, "alive")) == 300
        assert len(harness.runs) - 300 - opened <= 12 * 5

        dead.remove("dead3")
        harness.advance(12)
        assert sum(run.succeeded for run in runs_of(harness, "dead3")) == 100
        dead.clear()
        harness.drain()
        assert sum(run.succeeded for run in harness.runs) == 1500
        assert harness.parked("hooks") == []


def test_a_batch_is_of_one_group():
    with Harness(webhooks(lambda _: None, batch=True, group=BY_CUSTOMER)) as harness:
        harness.publish_many("hooks", [{"customer": n % 2} for n in range(10)])
        harness.drain()
        assert [[each.group for each in run.messages] for run in harness.runs] == [
            ["0"] * 5,
            ["1"] * 5,
        ]


def test_duplicates_fold_within_a_group_and_never_across():
    route = {"kind": "reference", "dedup": {"key": "json:id"}, "buffer": {"idle": "10ms"}}
    with Harness(webhooks(group=BY_CUSTOMER, **route)) as harness:
        harness.publish_many("hooks", [{"customer": n % 2, "id": 1} for n in range(10)])
        harness.drain()
        assert [(run.message.group, run.message.copies) for run in harness.runs] == [
            ("0", 5),
            ("1", 5),
        ]


def test_a_retry_and_a_parked_message_carry_their_group():
    with Harness(webhooks(group=BY_CUSTOMER, retry={"attempts": 2})) as harness:
        harness.fail("hooks", times=2)
        send(harness, "c9")
        assert harness.waiting("hooks")[0].group == "c9"
        harness.drain()
        assert harness.parked("hooks")[0].message.group == "c9"


def test_a_limit_must_limit_something():
    with pytest.raises(ConfigError, match="limit: give a concurrency or a rate"):
        webhooks(limit={})
