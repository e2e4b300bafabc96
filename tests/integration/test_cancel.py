"""`cancel`, on a real broker and a real Redis."""

import asyncio
import tracemalloc

import pytest
import redis
from pamqp.commands import Queue

from tests.support import soon
from tests.support.embedded import Runs, running, shop
from tests.support.operator import operator
from twopool import ConfigError, Publisher, Unavailable, Unroutable
from twopool.operate.messages.selection import Selection
from twopool.operate.parked.queue import Parked
from twopool.operate.status import read_status
from twopool.worker import health

LIST = "shop.fleet:cancels"


@pytest.fixture
def store(redis_server, monkeypatch):
    """It keeps a file, which it reads again when it is restarted."""
    monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_server.url)
    with redis.Redis.from_url(redis_server.url) as connected:
        connected.config_set("save", "3600 1")
        yield connected


def cancelled(worker, route="emails"):
    return health.read(worker).series[f"messages {route} secondary cancelled"][0]


async def test_it_stops_a_scheduled_message_and_a_retry_but_not_the_next_use_of_an_id(
    client, store
):
    app, ran, gate = shop(emails={"retry": {"first": "125ms"}}), [], asyncio.Event()

    @app.handler("emails")
    async def send(message):
        ran.append(message.data)
        if message.data == "fails":
            await gate.wait()
            raise RuntimeError("down")

    async with running(app) as worker:
        failing = await app.publish("emails", "fails")
        await soon(lambda: ran)
        await app.cancel("emails", failing)
        gate.set()
        await app.publish("emails", "old", delay=2, message_id="reminder-7")
        await asyncio.to_thread(Publisher("shop").cancel_sync, "emails", "reminder-7")
        await app.publish("emails", "new", delay=0.1, message_id="reminder-7")
        await soon(lambda: cancelled(worker) == 2 and len(ran) == 2)
    assert ran == ["fails", "new"]
    assert client.count("shop.emails.secondary") == client.count("shop.emails.parked") == 0


async def test_it_outlives_the_worker_and_an_outage_of_redis(client, store, redis_server):
    app = shop(emails={}, audit={})
    emails, audits = Runs(app, "emails"), Runs(app, "audit")
    async with running(app):
        await app.cancel("emails", "the first")
    for route, data in [("emails", "unwanted"), ("emails", "wanted"), ("audit", "other")]:
        await app.publish(route, data, delay=0.1, message_id=data)
    await app.cancel("emails", "unwanted")
    store.save()
    redis_server.kill()
    with pytest.raises(Unavailable, match="did not confirm"):
        await app.cancel("emails", "wanted")

    async with running(app) as worker, operator(app) as live:
        await audits.reach(1)
        await soon(lambda: client.consumers("shop.fleet:workers"))
        assert "cannot reach Redis" in " ".join((await read_status(live)).warnings)
        assert not emails
        await asyncio.to_thread(redis_server.start)
        await soon(lambda: emails and cancelled(worker))
    assert [(run.data, run.attempt) for run in emails] == [("wanted", 1)]


@pytest.mark.parametrize("fault", ["has no TWOPOOL_DEDUP_URL", "has another"])
async def test_a_worker_without_that_redis_runs_no_cancelled_message_and_says_why(
    client, store, redis_server, monkeypatch, caplog, fault
):
    caller = Publisher("shop")
    if fault == "has another":
        monkeypatch.setenv("TWOPOOL_DEDUP_URL", f"{redis_server.url}?db=1")
    else:
        monkeypatch.delenv("TWOPOOL_DEDUP_URL")
    app = shop(emails={}, audit={})
    emails, audits = Runs(app, "emails"), Runs(app, "audit")
    async with running(app) as worker, caller:
        await caller.cancel("emails", "unwanted")
        client.publish("shop", "emails.secondary", "unwanted", message_id="unwanted")
        await soon(lambda: fault in " ".join(worker.unready()))
        await app.publish("audit", "other", pool="secondary")
        await app.publish("emails", "fresh")
        await soon(lambda: emails and audits and client.count("shop.emails.secondary") == 1)
        assert ([run.data for run in emails], fault in caplog.text) == (["fresh"], True)

        await soon(lambda: client.call(Queue.Purge(queue=LIST)).message_count)
        await emails.reach(2)  # the operator has given the cancels up


async def test_workers_list_their_cancels_again_after_a_purge(client, store):
    app = shop(emails={})
    Runs(app, "emails")
    async with running(app) as worker:
        await app.cancel("emails", "1")
        await soon(lambda: client.call(Queue.Purge(queue=LIST)).message_count)
        await soon(lambda: client.count(LIST) == 1)
        assert not worker.unready()


async def test_other_routes_ask_nothing_and_a_worker_keeps_no_id(client, store):
    app = shop(emails={}, audit={})
    emails, audits = Runs(app, "emails"), Runs(app, "audit")
    async with running(app) as worker:
        await app.cancel("emails", "0")
        (prefix,) = (key[:-1] for key in store.keys("*:emails:0"))
        tracemalloc.start()
        fill = "for n = 1, 100000 do redis.call('SET', ARGV[1] .. n, '9999999999999') end"
        await asyncio.to_thread(store.eval, fill, 0, prefix)
        for message_id in ("99999", "100001"):
            await app.publish("emails", message_id, pool="secondary", message_id=message_id)
        await soon(lambda: emails and cancelled(worker))
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert ([run.data for run in emails], grown < 1_000_000) == (["100001"], True)

        store.config_resetstat()
        await app.publish_many("audit", range(1000), pool="secondary")
        await audits.reach(1000)
        assert store.info("stats")["keyspace_misses"] < 100  # the marks, once a second


async def test_it_raises_where_it_could_not_last(client, store, monkeypatch):
    app = shop(emails={})
    Runs(app, "emails")
    async with running(app):
        with pytest.raises(Unroutable):
            await app.cancel("email", "1")
        store.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
        with pytest.raises(ConfigError, match="noeviction"):
            await app.cancel("emails", "1")
        store.config_set("save", "")
        with pytest.raises(ConfigError, match="appendonly"):
            await app.cancel("emails", "1")
    assert store.keys("twopool-cancel:*") == []
    monkeypatch.delenv("TWOPOOL_DEDUP_URL")
    with pytest.raises(ConfigError, match="TWOPOOL_DEDUP_URL"):
        Publisher("shop").cancel_sync("emails", "1")


async def test_cancelling_the_retry_of_an_ordered_key_lets_the_key_go_on(client, store):
    app, ran = shop(orders={"order": {"key": "json:order"}, "retry": {"first": "250ms"}}), []

    @app.handler("orders")
    async def apply(message):
        ran.append(message.data["step"])
        if message.data["step"] == "fails":
            await app.cancel("orders", message.message_id)
            raise ConnectionError

    async with running(app) as worker:
        await app.publish_many("orders", [{"order": 7, "step": s} for s in ("fails", "follows")])
        await soon(lambda: len(ran) == 2, timeout=20)
        assert (ran, cancelled(worker, "orders")) == (["fails", "follows"], 1)


async def test_an_old_cancel_does_not_reach_the_replay_of_a_later_use_of_the_id(client, store):
    app = shop(emails={"retry": {"attempts": 1}})
    runs, ids = Runs(app, "emails", RuntimeError("down")), ["r1", "r2", "r3"]
    async with running(app) as worker, operator(app) as live:
        for id in ids:
            await app.cancel("emails", id)
            await app.publish("emails", id, message_id=id)
        await soon(lambda: client.count("shop.emails.parked") == 3)
        assert (await Parked(live, Selection("emails")).replay()).replayed == 3
        await soon(lambda: len(runs) + cancelled(worker) == 6)
    assert sorted(run.data for run in runs if run.pool == "secondary") == ids
