"""Order per key, and how it meets other features, on the harness's virtual clock."""

import asyncio
from collections import defaultdict
from itertools import pairwise

import pytest

from twopool import App, Config, ConfigError, Park
from twopool.testing import Harness

ORDER = {"order": {"key": "json:key"}, "retry": {"first": "10m", "jitter": 0, "attempts": 3}}


async def obey(message):
    await asyncio.sleep(message.data.get("takes", 0))
    if message.data.get("park"):
        raise Park
    if message.attempt <= message.data.get("fail", 0):
        raise ConnectionError


def events(handler=obey, *, batch=False, **route):
    app = App(Config(namespace="shop", routes={"events": ORDER | route}))
    (app.batch if batch else app.handler)("events")(handler)
    return app


def send(harness, key, numbers, options=None, **fields):
    bodies = [{"key": key, "n": n, **fields} for n in numbers]
    harness.publish_many("events", bodies, **options or {})


def successes(harness):
    done = defaultdict(list)
    for run in harness.runs:
        for message in run.messages if run.succeeded else ():
            done[message.data["key"]].append(message.data["n"])
    return done


def test_a_key_waits_through_its_retries_in_the_broker_and_others_go_on():
    with Harness(events()) as harness:
        send(harness, "a", [0], fail=2)
        send(harness, "a", range(1, 3000))
        send(harness, "b", range(5))
        harness.advance(5)
        assert successes(harness) == {"b": list(range(5))}
        stored = [harness.messages(f"shop.events:overflow-{n}.primary") for n in range(8)]
        assert sum(map(len, stored)) == 2999
        harness.drain()
        assert successes(harness)["a"] == list(range(3000))
        assert [run.pool for run in harness.runs if run.message.data["key"] == "a"][:4] == [
            *("primary", "secondary", "secondary", "primary")
        ]


def test_a_key_runs_one_at_a_time_and_a_slow_one_holds_up_no_other():
    with Harness(events()) as harness:
        send(harness, "slow", range(2500), takes=0.1)
        send(harness, "other", [0])
        send(harness, None, range(3), takes=1)
        harness.advance(1.5)
        assert (successes(harness)["other"], successes(harness)[None]) == ([0], [0, 1, 2])
        harness.advance(5)
        slow = [run for run in harness.runs if run.message.data["key"] == "slow"]
        assert all(b.at >= a.ended for a, b in pairwise(slow))
        assert [run.message.data["n"] for run in slow] == list(range(len(slow)))


def test_a_new_owner_knows_which_keys_wait_even_with_no_follower_yet():
    with Harness(events()) as harness:
        send(harness, "a", [0], fail=1)
        harness.start()
        send(harness, "a", [1, 2])
        harness.advance("9m")
        harness.start()
        harness.drain()
        assert successes(harness) == {"a": [0, 1, 2]}


def test_a_key_is_reached_behind_the_followers_of_many_blocked_ones():
    with Harness(events()) as harness:
        for key in range(40):
            send(harness, key, [0], fail=2)
            send(harness, key, range(1, 21))
        harness.advance(5)
        send(harness, "last", [0], fail=1)
        send(harness, "last", [1, 2])
        harness.advance("11m")
        assert successes(harness) == {"last": [0, 1, 2]}
        harness.drain()
        assert all(successes(harness)[key] == list(range(21)) for key in range(40))


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"park": True}, {}, "rejected"),
        ({"fail": 9}, {}, "exhausted"),
        ({"fail": 9}, {"expires": 60}, "expired"),
    ],
)
def test_parking_releases_the_key(fields, options, reason):
    with Harness(events()) as harness:
        send(harness, "a", [0], options, takes=2, **fields)
        send(harness, "a", [1], {"expires": 1})
        send(harness, "a", [2, 3])
        harness.drain()
        assert successes(harness) == {"a": [2, 3]}
        assert sorted(each.reason for each in harness.parked("events")) == sorted(
            [reason, "expired"]
        )
        assert harness.elapsed < (1900 if reason == "exhausted" else 70)


def test_a_scheduled_message_joins_its_key_when_it_is_due():
    with Harness(events()) as harness:
        send(harness, "a", [2], {"delay": 60})
        send(harness, "a", [0], fail=1)
        send(harness, "a", [1])
        harness.advance("2m")
        send(harness, "a", [3])
        harness.drain()
        assert successes(harness) == {"a": [0, 1, 2, 3]}
        assert [run.pool for run in harness.runs[2:]] == ["primary", "secondary", "primary"]


def test_a_batch_has_one_message_of_each_key():
    with Harness(events(lambda _: None, batch=True)) as harness:
        harness.publish_many("events", [{"key": n % 3, "n": n // 3} for n in range(9)])
        harness.drain()
        assert [[each.data["n"] for each in run.messages] for run in harness.runs] == [
            [n] * 3 for n in range(3)
        ]


def test_a_lost_channel_takes_a_key_back_and_not_ahead():
    with Harness(events()) as harness:
        harness.redeliver("events", times=3)
        send(harness, "a", range(3))
        harness.drain()
        assert successes(harness) == {"a": [0, 0, 0, 0, 1, 2]}


def test_keys_are_ordered_within_a_group_and_a_flood_of_keys_holds_up_no_other_group():
    with Harness(events(group={"key": "json:customer"})) as harness:
        flood = [{"customer": "big", "key": n // 2, "n": n % 2, "takes": 0.1} for n in range(3000)]
        harness.publish_many("events", flood)
        harness.publish("events", {"customer": "small", "key": 1499, "n": "own"})
        harness.advance(1)
        assert successes(harness)[1499] == ["own"]
        harness.drain()
        assert all(successes(harness)[key] == [0, 1] for key in range(1499))


@pytest.mark.parametrize(
    "route",
    [
        {"breaker": {"failures": 3, "cooldown": "5s"}},
        {"group": {"key": "json:customer", "breaker": {"failures": 3, "cooldown": "5s"}}},
    ],
    ids=["the route's", "a group's"],
)
def test_behind_a_breaker_nothing_is_parked_and_order_holds(route):
    down = [True]

    async def deliver(message):
        await asyncio.sleep(0.01)
        if down:
            raise ConnectionError

    with Harness(events(deliver, retry={"attempts": 3}, **route)) as harness:
        harness.publish_many(
            "events", [{"customer": 1, "key": n % 50, "n": n // 50} for n in range(500)]
        )
        harness.advance("2m")
        down.clear()
        harness.drain()
        assert successes(harness) == {key: list(range(10)) for key in range(50)}


def test_a_message_that_ends_every_term_is_parked_in_its_turn_and_no_other_is():
    async def crash(message):
        await asyncio.sleep(0.01)
        if message.data.get("crashes"):
            for queue in harness.broker.queues.values():
                queue.cut_off_consumers()
            raise ConnectionError

    with Harness(events(crash)) as harness:
        harness.stop()
        send(harness, "a", [0], crashes=True)
        for key in "abc":
            send(harness, key, range(1, 40))
        harness.start()
        harness.drain()

        (parked,) = harness.parked("events")
        assert (parked.message.data["n"], parked.reason) == (0, "crashed")
        of_a = [run.message.data["n"] for run in harness.runs if run.message.data["key"] == "a"]
        assert of_a == [0] * 8 + list(range(1, 40))
        assert [list(dict.fromkeys(successes(harness)[key])) for key in "bc"] == [
            list(range(1, 40))
        ] * 2


def test_pauses_and_restarts_make_no_suspect_however_many_there_are():
    with Harness(events()) as harness:
        send(harness, "a", range(30), takes=1)
        for _ in range(10):
            harness.stop()
            harness.start()
            harness.advance(0.5)
            harness.pause("events")
            harness.advance(2)
            harness.resume("events")
        harness.drain()

        assert successes(harness) == {"a": list(range(30))}
        assert {run.pool for run in harness.runs} == {"primary"}


@pytest.mark.parametrize("queue", ["delay", ":overflow-"])
def test_a_key_goes_on_when_what_it_waits_for_was_purged(queue):
    with Harness(events()) as harness:
        send(harness, "a", [0], fail=1)
        send(harness, "a", [1])
        harness.advance(10)
        for name, each in harness.broker.queues.items():
            if queue in name:
                each.purge()
        send(harness, "a", [2])
        harness.advance("20m")
        assert successes(harness) == {"a": [1, 2] if queue == "delay" else [0, 2]}


@pytest.mark.parametrize(
    ("route", "key"),
    [
        ({"primary": {"demote_after": "1m"}}, "primary.demote_after"),
        ({"breaker": {"overflow": "demote"}}, "breaker.overflow"),
        ({"kind": "reference"}, "kind"),
        ({"dedup": {}}, "dedup"),
    ],
)
def test_settings_that_would_break_the_order_are_refused_with_the_reason(route, key):
    with pytest.raises(ConfigError, match=f"events.{key}: it cannot go with `order`, since"):
        events(**route)
