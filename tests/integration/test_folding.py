"""Duplicates: which copies run, which wait, and which are dropped."""

import asyncio
import json
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from redis import Redis

from tests.support import soon
from tests.support.backlogs import declare, fill, finished, outcomes, sized
from tests.support.commands import ROOT
from tests.support.embedded import QUICK, Runs, parked, running, shop
from tests.support.probes import Probe
from twopool import App, Config, Park
from twopool.fleet.memory import KEPT
from twopool.pipeline.schedule import fold

BY_SKU = {"key": "json:sku"}
LONG = {"window": "10m"}


@pytest.fixture(params=["memory", "redis"])
def any_store(request, monkeypatch):
    if request.param == "redis":
        monkeypatch.setenv("TWOPOOL_DEDUP_URL", request.getfixturevalue("redis_url"))


@pytest.fixture
def shared_store(redis_url, monkeypatch):
    monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_url)


def references(**settings):
    return shop(prices={"kind": "reference", **settings})


def evict_records(redis_url):
    with Redis.from_url(redis_url) as admin:
        assert admin.delete(*admin.keys("*:reference:*"))


async def test_a_stream_over_ten_keys_runs_once_a_flush_and_after_each_last_copy(client):
    app, seconds = references(buffer={"max_wait": "1s"}), sized(2, 10)
    runs = Runs(app, "prices")
    async with running(app) as worker:
        began = time.time()
        for tick in range(seconds * 20):
            await asyncio.sleep(began + tick / 20 - time.time())
            last_sent = time.time()
            await fill(client, "prices", list(range(10)) * 5)
        await finished(seconds * 1000, worker)
    print(f"{len(runs)} runs")
    assert len(runs) <= 10 * (runs[-1].at - began + 1)
    assert {run.data for run in runs if run.at > last_sent} == set(range(10))
    assert sum(run.copies for run in runs) == seconds * 1000


@pytest.mark.parametrize("stamps", ["their own", "an earlier process's"])
@pytest.mark.parametrize("fleet", [1, 2])
async def test_a_backlog_of_failed_references_takes_few_runs(client, request, fleet, stamps):
    if fleet > 1:
        request.getfixturevalue("shared_store")
    prices, probe = ({"kind": "reference", "retry": retry} for retry in ({"first": "10m"}, QUICK))
    apps, count = [shop(prices=prices, probe=probe) for _ in range(fleet)], sized(6000, 100_000)
    runs, retries = [Runs(app, "prices") for app in apps], []

    async def fail_once(message):
        assert message.attempt > 1
        retries.append(message.envelope.headers.stamp)

    for app in apps:
        app.handler("probe")(fail_once)
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(running(app)) for app in apps]
        await app.publish("probe", 1)
        await finished(1, *workers)
        clock = retries[0].partition(":")[0] if stamps == "their own" else "gone"
        failed = {"twopool-attempts": 1, "twopool-stamp": f"{clock}:1"}
        await fill(client, "prices", (n % 100 for n in range(count)), "secondary", headers=failed)
        await finished(1 + count, *workers)
    print(f"{sum(map(len, runs))} runs")
    assert sum(map(len, runs)) <= 1000
    assert {run.data for each in runs for run in each} == set(range(100))


@pytest.mark.parametrize("kind", ["counter", "payload"])
async def test_identical_messages_that_may_not_fold_all_run_with_one_warning(client, kind, caplog):
    app, count = shop(hits={"kind": kind, "buffer": {"idle": "10ms"}}), sized(3000, 100_000)
    runs = Runs(app, "hits")
    async with running(app) as worker:
        await fill(client, "hits", [1] * count, message_id="m", headers={"twopool-key": "k"})
        await finished(count, worker)
    assert len(runs) == count
    assert caplog.text.count("does not fold") == 1


async def test_each_way_to_name_a_key_folds_to_the_latest_copy(client, caplog):
    buffered = {"buffer": {"size": 2, "max_wait": "10m"}}
    app = shop(
        signal={"kind": "signal", **buffered},
        payload={"dedup": BY_SKU, **buffered},
        producer={"kind": "reference", **buffered},
        function={"kind": "reference", **buffered},
    )
    runs, function = [Runs(app, name) for name in ("signal", "payload", "producer")], []
    app.handler("function", key=lambda message: message.data["sku"])(function.append)
    async with running(app) as worker:
        for route in app.config.routes:
            key = "k" if route == "producer" else None
            await app.publish_many(route, [{"sku": 1, "n": n} for n in range(3)], key=key)
            await app.publish(route, {"sku": 2, "n": 9}, key="other")
        await finished(16, worker)
    for each in (*runs, function):
        assert sorted((run.data["n"], run.copies) for run in each) == [(2, 3), (9, 1)]
    assert "does not fold" not in caplog.text


async def test_messages_whose_key_cannot_be_read_all_run(client, caplog):
    app = references(dedup=BY_SKU | LONG, buffer={"idle": "50ms"})
    runs, bodies = Runs(app, "prices"), [b"\xff", b"{}", b'{"sku": null}', b'{"sku": ""}'] * 3
    async with running(app) as worker:
        await fill(client, "prices", bodies)
        await finished(len(bodies), worker)
    assert [run.body for run in runs] == bodies
    assert caplog.text.count("cannot read the key") == 1


async def test_routes_that_share_a_store_do_not_share_keys(client):
    app = shop(a={"dedup": LONG}, b={"dedup": LONG})
    runs = [Runs(app, "a"), Runs(app, "b")]
    async with running(app) as worker:
        for done, route in enumerate("abab", 1):
            await app.publish(route, 1)
            await finished(done, worker)
    assert list(map(len, runs)) == [1, 1]


async def test_a_window_spaces_a_keys_runs_and_ends_with_a_trailing_one(client, any_store):
    app = references(dedup=BY_SKU | {"window": "400ms"})
    runs = Runs(app, "prices")
    async with running(app) as worker:
        began, sent = time.time(), 0
        while len(runs) < 3:
            await app.publish("prices", {"sku": 1, "n": (sent := sent + 1)})
            await asyncio.sleep(0.01)
        await app.publish("prices", {"sku": 1, "n": (sent := sent + 1)})
        await finished(sent, worker)
    assert all(run.at - began >= 0.4 * index for index, run in enumerate(runs))
    assert runs[-1].data["n"] == sent


async def test_copies_that_wait_for_a_window_hold_up_no_other_key_and_survive_a_stop(client):
    app = references(dedup=LONG, primary={"concurrency": 1})
    runs = Runs(app, "prices")
    async with running(app) as worker:
        await fill(client, "prices", range(300))
        await runs.reach(300)
        await fill(client, "prices", [*range(300), *range(300), "new"])
        await runs.reach(301)
        assert outcomes(worker)["folded"] == 300
    assert [run.data for run in runs[300:]] == ["new"]
    await soon(lambda: client.count("shop.prices.primary") == 300)


async def test_a_waiting_key_does_not_keep_the_buffer_from_going_idle(client):
    app = references(dedup=LONG, buffer={"max_wait": "10m", "idle": "300ms"})
    runs = Runs(app, "prices")
    async with running(app):
        await app.publish("prices", "hot")
        await runs.reach(1)
        await app.publish_many("prices", ["hot", "first"])
        await runs.reach(2)
        await app.publish("prices", "second")
        async with asyncio.timeout(30):
            while len(runs) < 3:
                await app.publish("prices", "hot")
    assert [run.data for run in runs] == ["hot", "first", "second"]


@pytest.mark.parametrize(("cap", "value"), [("MOST_ASIDE", 10), ("MOST_ASIDE_BYTES", 10_000)])
async def test_past_the_cap_copies_run_early(client, monkeypatch, cap, value):
    monkeypatch.setattr(fold, cap, value)
    app, bodies = references(dedup=LONG), [b"%999d" % n for n in range(30)]
    runs = Runs(app, "prices")
    async with running(app) as worker:
        await fill(client, "prices", bodies)
        await runs.reach(30)
        await fill(client, "prices", bodies)
        await finished(50, worker)
    await soon(lambda: client.count("shop.prices.primary") == 10)
    assert len(runs) == 50


async def test_a_copy_is_handed_back_before_the_ack_timeout_and_still_runs(
    client, shared_store, redis_url
):
    route = {"kind": "reference", "timeout": "200ms", "dedup": LONG}
    app = App(Config(namespace="shop", ack_timeout="1s", routes={"prices": route}))
    runs = Runs(app, "prices")
    async with running(app) as worker:
        await app.publish("prices", 1)
        await finished(1, worker)
        await app.publish("prices", 1)
        await soon(lambda: outcomes(worker)["released"] >= 3)
        assert len(runs) == 1
        evict_records(redis_url)  # which ends the window
        seen = await finished(2, worker)
    assert not seen["suspected"]
    assert [(run.attempt, run.pool) for run in runs] == [(1, "primary")] * 2


async def test_a_fresh_success_retires_a_retry_but_not_a_copy_not_yet_due(client, any_store):
    app, runs = references(retry={"first": "1500ms"}), []

    @app.handler("prices")
    async def fail_once(message):
        runs.append((message.pool, time.time()))
        assert len(runs) > 1

    async with running(app) as worker:
        await app.publish("prices", 1)
        await soon(lambda: runs)
        await app.publish("prices", 1)
        await finished(2, worker)
        assert [pool for pool, _ in runs] == ["primary", "primary"]
        due = time.time() + 1
        await app.publish("prices", 1, delay=1)
        await app.publish("prices", 1)
        await finished(4, worker)
    assert [at >= due for pool, at in runs if pool == "secondary"] == [True]


async def test_a_fresh_copy_does_not_wait_for_the_secondary_pools_window(client):
    app = references(dedup=LONG)
    runs = Runs(app, "prices")
    async with running(app):
        for count, pool in enumerate(["secondary", "primary"], 1):
            await app.publish("prices", 1, pool=pool)
            await runs.reach(count)
    assert [run.pool for run in runs] == ["secondary", "primary"]


@pytest.mark.parametrize("fleet", [1, 2])
async def test_a_run_that_was_overtaken_is_followed_by_one_more(client, request, fleet):
    if fleet > 1:
        request.getfixturevalue("shared_store")
    source, reads, writes, let_go = ["old"], [], [], asyncio.Event()

    async def copy(message):
        reads.append(value := source[0])
        if value == "old":
            await let_go.wait()
        writes.append(value)

    async with AsyncExitStack() as stack:
        for pool in [None] if fleet == 1 else ["primary", "secondary"]:
            (app := references()).handler("prices")(copy)
            await stack.enter_async_context(running(app, pool=pool))
        await app.publish("prices", 1, pool="secondary")
        await soon(lambda: reads)
        source[0] = "new"
        await app.publish("prices", 1)
        await soon(lambda: writes)
        let_go.set()
        await soon(lambda: len(writes) == 3)
    assert writes == ["new", "old", "new"]


async def test_a_thread_that_outlives_its_timeout_and_its_retry_is_followed_by_a_run(client):
    app, reads, writes = references(timeout="500ms", retry=QUICK), ["old"], []
    let_go = threading.Event()

    @app.handler("prices")
    def copy(message):
        value = reads.pop() if reads else "new"
        if value == "old":
            let_go.wait(60)
        writes.append(value)

    async with running(app) as worker:
        await app.publish("prices", 1)
        await finished(1, worker)
        let_go.set()
        await finished(2, worker)
    assert writes == ["new", "old", "new"]


async def test_the_survivor_takes_the_fewest_attempts(client):
    app = references(dedup=BY_SKU, buffer={"size": 2, "max_wait": "10m"})
    runs = Runs(app, "prices")
    async with running(app) as worker:
        for sku, spent in [(1, 5), (1, 2), (1, 9), (2, 0)]:
            body, headers = {"sku": sku, "spent": spent}, {"twopool-attempts": spent}
            await fill(client, "prices", [body], "secondary", headers=headers)
        await finished(4, worker)
    assert (runs[0].data["spent"], runs[0].attempt, runs[0].copies) == (9, 3, 3)


async def test_a_copy_that_expires_takes_no_other_with_it(client):
    app = references(dedup=BY_SKU, buffer={"size": 3, "max_wait": "10s"})
    runs = Runs(app, "prices")
    async with running(app) as worker:
        await app.publish("prices", {"sku": 1, "lasts": True})
        await app.publish("prices", {"sku": 1}, expires=0.4)
        await asyncio.sleep(0.45)
        await app.publish("prices", {"sku": 2})
        await finished(3, worker)
    assert [run.data for run in runs] == [{"sku": 1, "lasts": True}, {"sku": 2}]
    assert [raw.header("twopool-reason") for raw in await parked(client, "prices")] == ["expired"]


async def test_many_expiring_copies_of_one_key_are_covered_together(client, any_store):
    app, batches = references(buffer={"size": 500, "max_wait": "300ms"}), []
    app.batch("prices")(batches.append)
    async with running(app) as worker:
        await fill(client, "prices", [1] * 499, expiration="600000")
        await finished(499, worker)
    assert {len(batch) for batch in batches} == {1}
    assert len(batches) < 10


async def test_payloads_in_a_fleet_run_once_and_wait_for_a_copy_that_may_fail(client, shared_store):
    tries, successes = Counter(), Counter()

    async def fail_first(message):
        tries[message.data] += 1
        first = tries[message.data] == 1
        await asyncio.sleep(0.02)
        if first:
            raise Park("once")
        successes[message.data] += not message.redelivered  # those wait for no other copy

    apps = [shop(emails={"dedup": LONG, "retry": QUICK}) for _ in range(2)]
    for app in apps:
        app.handler("emails")(fail_first)
    async with running(apps[0]) as one, running(apps[1]) as other:
        await fill(client, "emails", range(50))
        await soon(lambda: len(tries) == 50)
        await fill(client, "emails", [n for n in range(50) for _ in range(4)])
        await finished(250, one, other)
    assert successes.keys() == set(range(50))
    assert max(successes.values()) == 1


async def test_tickets_fetched_ahead_are_handed_back_when_the_handler_slows_down(
    client, shared_store, redis_url
):
    app = shop(emails={"dedup": LONG, "primary": {"concurrency": 1}})
    started, stuck, let_go = [], asyncio.Event(), asyncio.Event()

    @app.handler("emails")
    async def hang_once_ahead(message):
        started.append(message.data)
        if not stuck.is_set() and len(started) % 20 == 0 and claimed() > len(started) + 5:
            stuck.set()
            await let_go.wait()

    def records():
        return [struct.unpack(">6d", raw) for raw in redis.mget(redis.keys("*:payload:*"))]

    def claimed():
        return len(redis.keys("*:payload:*"))

    await declare(app)
    await fill(client, "emails", range(1000))
    with Redis.from_url(redis_url) as redis:
        async with running(app) as worker:
            await soon(stuck.is_set)
            await soon(lambda: sum(busy_until > 0 for _, _, busy_until, *_ in records()) == 1)
            let_go.set()
            await finished(1000, worker)
    assert sorted(started) == list(range(1000))


async def test_no_update_is_lost_when_redis_dies_and_returns(
    client, shared_store, redis_server, caplog
):
    caplog.set_level("INFO", "twopool.dedup")
    app, source, copied = references(dedup={"window": "100ms"}), Counter(), Counter()

    @app.handler("prices")
    async def copy(message):
        value = source[message.data]
        await asyncio.sleep(0.005)
        copied[message.data] = value

    async def change_everything():
        source.update(range(20))
        await app.publish_many("prices", range(20))

    async with running(app) as worker:
        for event, news in [(redis_server.kill, "is down"), (redis_server.start, "is back")]:
            await change_everything()
            caplog.clear()
            event()
            while f"the dedup store {news}" not in caplog.text:
                await change_everything()
            await soon(lambda: copied == source)
        await finished(source.total(), worker)


async def test_a_rerun_that_is_overtaken_and_then_forgotten_runs_again(
    client, shared_store, redis_url
):
    app, source, written = references(), ["old"], []

    @app.handler("prices")
    async def copy(message):
        value, is_first, is_rerun = source[-1], not written, len(written) == 1
        if is_rerun and value == "old":
            source.append("new")
            await fill(client, "prices", [1], "secondary")
            await finished(1, worker)
        if is_first or (is_rerun and value == "old"):
            evict_records(redis_url)
        written.append(value)

    async with running(app) as worker:
        await fill(client, "prices", [1])
        await finished(2, worker)
    assert written == ["old", "new", "old", "new"]


async def test_a_message_that_finds_redis_dead_waits_for_no_lease(
    client, shared_store, redis_server
):
    app = shop(prices={"dedup": BY_SKU, "timeout": "10m"})
    runs = Runs(app, "prices")
    async with running(app):
        await app.publish("prices", {"sku": 1})
        await soon(lambda: len(runs) == 1)
        redis_server.kill()
        await app.publish("prices", {"sku": 2})
        await soon(lambda: len(runs) == 2)
    assert [run.data for run in runs] == [{"sku": 1}, {"sku": 2}]


@pytest.mark.timeout(sized(180, 1800))
def test_memory_is_bounded_however_many_keys_there_are(url):
    count = sized(2 * KEPT + 1, 10_000_000)
    command = [sys.executable, "-m", "tests.support.endless", str(count)]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    print(report)
    assert report["ran"] == count
    assert report["peak_bytes"] < 200e6


async def test_one_large_message_does_not_let_waiting_copies_fill_the_prefetch(client, free_port):
    app = references(dedup=LONG)
    runs, probe = Runs(app, "prices"), Probe(free_port)
    async with running(app, http=f"127.0.0.1:{free_port}"):
        await fill(client, "prices", range(200))
        await runs.reach(200)
        await fill(client, "prices", [*range(100), "behind the copies"])
        await soon(lambda: any(run.data == "behind the copies" for run in runs))
        await fill(client, "prices", [b"x" * 8_000_000])
        await soon(lambda: probe.sum("prefetch", pool="primary") < 100)
        await fill(client, "prices", [*range(100, 200), "new"])
        await soon(lambda: any(run.body == b'"new"' for run in runs))
