"""Fresh messages under each kind of backlog: demotion, rates, the event loop and prefetch."""

import asyncio
import time
from collections import Counter

from pamqp.commands import Exchange

from tests.support import soon
from tests.support.backlogs import declare, fill, finished, outcomes
from tests.support.embedded import Runs, parked, running, shop
from twopool.policy import prefetch


def consumer_of(worker):
    return worker.pools[0].consumers[0]


async def test_the_broker_demotes_with_no_worker_and_keeps_address_and_deadline(client):
    client.call(Exchange.Declare(exchange="events", exchange_type="topic"))
    bind = [{"exchange": "events", "key": "order.*"}]
    app = shop(orders={"bind": bind, "primary": {"demote_after": "1s"}})
    runs = Runs(app, "orders")
    await declare(app)
    client.publish("events", "order.paid", "expires first", expiration="100")
    client.publish("events", "order.paid", "old")
    client.publish("events", "order.paid", "expires later", expiration="600000")
    await soon(lambda: client.count("shop.orders.secondary") == 3)
    async with running(app) as worker:
        await finished(3, worker)
    assert [run.data for run in runs] == ["old", "expires later"]
    seen = {(run.pool, run.attempt, run.exchange, run.routing_key) for run in runs}
    assert seen == {("secondary", 1, "events", "order.paid")}
    (expired,) = await parked(client, "orders")
    assert (expired.json, expired.header("twopool-reason")) == ("expires first", "expired")


async def test_a_busy_workers_waiting_messages_are_demoted_and_the_newest_runs_next(client):
    client.call(Exchange.Declare(exchange="events", exchange_type="topic"))
    bind = [{"exchange": "events", "key": "order.*"}]
    app = shop(orders={"bind": bind, "primary": {"concurrency": 1, "demote_after": "1s"}})
    runs, let_go = [], asyncio.Event()

    @app.handler("orders")
    async def handle(message):
        runs.append((message.data, message.pool, message.attempt, message.routing_key))
        if message.data == "slow":
            await let_go.wait()

    async with running(app) as worker:
        client.publish_many("events", "order.paid", ["slow", *range(20)], expiration="600000")
        await finished(20, worker)
        let_go.set()
        client.publish("events", "order.sent", "new")
        await finished(22, worker)
    assert sorted(runs[1:-1]) == [(n, "secondary", 1, "order.paid") for n in range(20)]
    assert runs[-1] == ("new", "primary", 1, "order.sent")


async def test_a_rate_binds_both_pools_and_serves_the_primary_first(client):
    app = shop(emails={"rate": "40/s"})
    runs = Runs(app, "emails")
    await declare(app)
    await fill(client, "emails", range(30), "secondary")
    await fill(client, "emails", range(30))
    began = time.time()
    async with running(app) as worker:
        await finished(60, worker)
    assert all(run.at - began >= (index - 1) / 40 for index, run in enumerate(runs))
    fresh = [index for index, run in enumerate(runs) if run.pool == "primary"]
    assert fresh[-1] - fresh[0] < 35  # shared evenly, it would be 58


async def test_the_secondary_rate_slows_only_the_backlog(client):
    app = shop(emails={"secondary": {"rate": "1/h"}})
    runs = Runs(app, "emails")
    async with running(app):
        await fill(client, "emails", range(20), "secondary")
        await runs.reach(1)
        await fill(client, "emails", range(100))
        await runs.reach(101)
    assert Counter(run.pool for run in runs) == {"secondary": 1, "primary": 100}


async def test_a_fresh_message_overtakes_a_backlog_that_never_awaits(client):
    app, pools, sent_at = shop(emails={}), [], []

    @app.handler("emails")
    async def handle(message):
        pools.append(message.pool)
        if len(pools) == 1500:  # by now the worker holds hundreds of them
            client.publish("shop", "emails", "fresh")
            sent_at.append(len(pools))
        elif sent_at and "primary" not in pools:
            time.sleep(0.02)

    await declare(app)
    await fill(client, "emails", range(3000), "secondary")
    async with running(app) as worker:
        await finished(3001, worker)
    assert pools.index("primary") - sent_at[0] < 25


async def test_prefetch_follows_the_handler_without_redelivering(client):
    app, runs, slow = shop(emails={"primary": {"concurrency": 4}}), [], False

    @app.handler("emails")
    async def handle(message):
        runs.append(message)
        if slow:
            await asyncio.sleep(0.05)

    await declare(app)
    await fill(client, "emails", range(5000))
    async with running(app) as worker:
        consumer = consumer_of(worker)
        await soon(lambda: consumer.prefetch > 100)
        await finished(5000, worker)
        slow = True
        await fill(client, "emails", range(5000, 5400))
        await soon(lambda: consumer.prefetch < 30)
        slow = False
        await finished(5400, worker)
    assert sorted(run.data for run in runs) == list(range(5400))
    assert not any(run.redelivered for run in runs)


async def test_a_backlog_that_keeps_failing_does_not_deepen_the_secondary_prefetch(client):
    app, asked = shop(emails={"retry": {"first": "5m"}}), set()

    @app.handler("emails")
    async def handle(message):
        asked.add(worker.pools[1].consumers[0].prefetch)
        raise ConnectionError

    async with running(app) as worker:
        await fill(client, "emails", range(2000), "secondary")
        await soon(lambda: outcomes(worker)["retried"] == 2000)
    assert max(asked) <= 2 * worker.pools[1].spec.slots + 1


async def test_prefetch_is_capped_in_bytes(client, monkeypatch):
    monkeypatch.setattr(prefetch, "MOST_BYTES", 200_000)
    app, held = shop(emails={"primary": {"concurrency": 4}}), []

    @app.handler("emails")
    async def handle(message):
        held.append(consumer_of(worker).held)

    async with running(app) as worker:
        await fill(client, "emails", [b"x" * 10_000] * 1000)
        await finished(1000, worker)
    assert max(held) <= 20


async def test_a_second_worker_takes_its_share_of_slow_jobs(client):
    apps, runs = [shop(emails={"primary": {"concurrency": 8}}) for _ in range(2)], []
    joined = asyncio.Event()
    for index, app in enumerate(apps):

        @app.handler("emails")
        async def handle(message, index=index):
            runs.append(index)
            if len(runs) > 16:
                await joined.wait()
            await asyncio.sleep(0.25)

    async with running(apps[0]) as first:
        await fill(client, "emails", range(136))
        await soon(lambda: len(runs) > 16)
        assert consumer_of(first).held <= 3 * 8
        async with running(apps[1]) as second:
            joined.set()
            await finished(136, first, second)
    assert outcomes(second)["succeeded"] >= 0.4 * 120
