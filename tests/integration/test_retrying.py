import asyncio
import gzip
import itertools
import time

import pytest
from pamqp.commands import Exchange

from tests.support import encode, fields, header_entries, odd_properties, soon
from tests.support.embedded import QUICK, Runs, parked, running, shop
from twopool import Park, Retry


async def test_a_message_that_fails_twice_runs_once_in_primary_and_twice_in_secondary(client):
    app, runs = shop(emails={"retry": {"first": "300ms"}}), []

    @app.handler("emails")
    async def send(message):
        runs.append((message.attempt, message.pool, message.message_id, time.time()))
        if message.attempt < 3:
            raise OSError

    async with running(app):
        sent = await app.publish("emails", {})
        await soon(lambda: len(runs) == 3)

    pools = ["primary", "secondary", "secondary"]
    assert [run[:3] for run in runs] == [(n + 1, pool, sent) for n, pool in enumerate(pools)]
    first, second = (b[3] - a[3] for a, b in itertools.pairwise(runs))
    assert first >= 0.3
    assert second >= 0.6
    assert not any(client.count(f"shop.emails.{role}") for role in (*pools, "parked"))


async def test_equal_delays_use_every_attempt_and_park_one_copy_that_says_why(client, node):
    app = shop(emails={"retry": QUICK | {"attempts": 6}})
    runs = Runs(app, "emails", OSError("provider down"))
    async with running(app):
        began = time.time() * 1000 - 1
        await app.publish("emails", {})
        (copy,) = await parked(client, "emails")

    assert [run.attempt for run in runs] == [1, 2, 3, 4, 5, 6]
    said = [copy.header(f"twopool-{name}") for name in ("reason", "error", "attempts")]
    assert said == ["exhausted", "OSError: provider down", 6]
    times = [copy.header(f"twopool-{name}") for name in ("first-failed", "last-failed", "parked")]
    assert began <= times[0] < times[1] <= times[2] <= time.time() * 1000
    assert not [line for line in node.log().splitlines() if "cycle" in line and "shop." in line]


async def test_a_handler_can_delay_without_spending_an_attempt_and_can_park(client):
    app, runs = shop(emails={"retry": {"attempts": 2, "first": "10m"}}), []
    errors = [Retry(after=0.2, count=False), Retry(after=0.2), Park("no such user")]

    @app.handler("emails")
    async def send(message):
        runs.append(message.attempt)
        raise errors.pop(0)

    async with running(app):
        await app.publish("emails", {})
        (copy,) = await parked(client, "emails")
    assert runs == [1, 1, 2]
    assert copy.header("twopool-reason") == "rejected"
    assert "no such user" in copy.header("twopool-error")


async def test_a_fresh_message_runs_while_retries_fill_the_secondary_pool(url):
    app = shop(emails={"retry": QUICK, "primary": {"concurrency": 8}})
    retrying, fresh, recovered = [], [], asyncio.Event()

    @app.handler("emails")
    async def send(message):
        if message.data == "urgent":
            fresh.append(message.pool)
        elif message.attempt == 1:
            raise OSError
        else:
            retrying.append(message)
            await recovered.wait()

    async with running(app):
        await app.publish_many("emails", range(500))
        await soon(lambda: len(retrying) == 2)
        await app.publish("emails", "urgent")
        await soon(lambda: fresh)
        assert (fresh, len(retrying)) == (["primary"], 2)
        recovered.set()
        await soon(lambda: len(retrying) == 500)


async def test_messages_with_no_properties_each_use_their_attempts(client):
    app = shop(emails={"retry": QUICK})
    runs = Runs(app, "emails", OSError())
    async with running(app):
        client.publish_many("shop", "emails", [b"same"] * 3, raw=b"\0\0")
        copies = await parked(client, "emails", 3)
    assert sorted(run.attempt for run in runs) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert [fields(copy.properties).keys() for copy in copies] == [{"headers", "delivery_mode"}] * 3


async def test_retries_keep_their_address_and_reach_no_other_subscriber(client):
    client.call(Exchange.Declare(exchange="events", exchange_type="topic", durable=True))
    client.declare_queue("theirs", bind=("events", "order.*"))
    route = {"bind": [{"exchange": "events", "key": "order.*"}], "retry": QUICK}
    app = shop(emails=route, stock=route)
    failing, other = Runs(app, "emails", OSError()), Runs(app, "stock")
    sent = {"correlation_id": "c", "user_id": "guest", "priority": 3, "delivery_mode": 2}
    headers = {"CC": ["order.copied"], "tenant": "t"}
    async with running(app):
        for key in ("order.created", "order.paid"):
            client.publish("events", key, key, headers=headers, **sent)
        await parked(client, "emails", 2)
        await other.reach(2)

    assert len(failing) == 6
    for run in failing:
        assert (run.exchange, run.routing_key) == ("events", run.data)
        assert (run.properties, run.headers) == (sent, headers)
    assert (len(other), client.count("theirs")) == (2, 2)


@pytest.mark.parametrize("size", [0, 300_000])
async def test_a_body_keeps_its_bytes_and_its_encoding(client, size):
    app = shop(emails={"retry": QUICK})
    runs, body = Runs(app, "emails", OSError()), gzip.compress(b"x" * size, 0)[:size]
    async with running(app):
        client.publish("shop", "emails", body, content_encoding="gzip")
        (copy,) = await parked(client, "emails")
    assert {(run.body, run.properties["content_encoding"]) for run in runs} == {(body, "gzip")}
    assert (copy.body, fields(copy.properties)["content_encoding"]) == (body, b"\x04gzip")


async def test_odd_properties_are_handled_retried_and_parked_with_their_bytes(client):
    app, odd = shop(emails={"retry": QUICK}), odd_properties() | {"good": encode(message_id="m")}
    runs = Runs(app, "emails", OSError())
    async with running(app) as worker:
        for name, raw in odd.items():
            client.publish("shop", "emails", name, raw=raw)
        copies = await parked(client, "emails", len(odd))
        assert not any(session.reconnects for session in worker.sessions.values())

    for name in odd:
        seen = [(run.headers, run.message_id) for run in runs if run.data == name]
        assert seen == [seen[0]] * 3
    for copy in copies:
        sent = odd[copy.json]
        assert header_entries(sent).items() <= header_entries(copy.properties).items()
        assert (fields(sent) | {"headers": 0}).items() <= (
            fields(copy.properties) | {"headers": 0}
        ).items()
