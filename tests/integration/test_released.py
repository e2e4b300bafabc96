"""What commit 2dab5b4 stored still opens whole. `tests/released/make.py` made the samples."""

import json
import shutil

import pytest
import redis
from pamqp.commands import Exchange, Queue

from tests.support import soon
from tests.support.commands import ROOT
from twopool import App
from twopool.config import load_config

SAMPLES = ROOT / "tests" / "released"
HEADERS = {"tenant": "acme", "n": 7}


def sample(name):
    return (SAMPLES / name).read_text()


@pytest.fixture(autouse=True)
def _config():
    shutil.copy(SAMPLES / "twopool.toml", ".")


@pytest.fixture
def queues(client):
    for item in map(json.loads, sample("topology.jsonl").splitlines()):
        arguments = item["arguments"]
        if item["kind"] == "queues":
            client.declare_queue(item["name"], arguments)
        elif item["kind"] == "exchanges":
            options = {"durable": True, "internal": item["internal"], "arguments": arguments}
            client.call(Exchange.Declare(0, item["name"], item["type"], **options))
        else:
            bind = Queue.Bind if item["destination_type"] == "queue" else Exchange.Bind
            ends = item["destination"], item["source"]
            client.call(bind(0, *ends, item["routing_key"], arguments=arguments))


def restore_messages(client):
    for stored in json.loads(sample("messages.json")):
        properties = bytes.fromhex(stored["properties"])
        client.publish(
            stored["exchange"], stored["routing_key"], stored["body"].encode(), properties
        )


def recording_app():
    app, seen = App(), []

    async def record(message):
        seen.append(message)

    for route in app.config.routes:
        app.handler(route)(record)
    return app, seen


def facts(message):
    return message.pool, message.attempt, message.exchange, message.routing_key, message.data


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_its_configuration_means_what_it_did():
    emails, prices, payments = load_config().routes.values()
    assert (emails.rate.count, emails.secondary.rate.period, emails.retry.attempts) == (200, 10, 3)
    assert (emails.breaker.failures, prices.breaker, prices.buffer.idle) == (20, None, 0.05)
    assert (prices.primary.demote_after, payments.dedup.key) == (5400, ("message_id",))


async def test_its_queues_messages_export_and_redis_records_are_carried_on(
    queues, client, cli, management_url, redis_url, monkeypatch
):
    monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_url)
    with redis.from_url(redis_url) as store:
        for key, record in json.loads(sample("redis.json")).items():
            name = bytes.fromhex(key).replace(b"VHOST", client.vhost.encode())
            store.set(name, bytes.fromhex(record))
    restore_messages(client)

    succeeds(cli("declare"))  # with no migration
    succeeds(cli("declare", "--check"))
    exported = json.loads(succeeds(cli("parked", "export", "emails")))["about"]
    assert exported.items() >= json.loads(sample("export.jsonl"))["about"].items()
    succeeds(cli("parked", "replay", "emails"))
    succeeds(cli("publish", "emails", input=sample("export.jsonl")))

    app, seen = recording_app()
    async with app.running():
        for id in ("paid", "unpaid"):  # the first is recorded as done
            await app.publish("payments", {"cents": 5}, message_id=id)
        await soon(lambda: len(seen) >= 7)

    assert sorted((message.message_id, *facts(message)) for message in seen) == [
        ("fresh", "primary", 1, "shop", "emails", {"to": "fresh"}),
        ("parked", "secondary", 1, "amq.topic", "order.paid", {"to": "parked"}),
        ("parked", "secondary", 1, "amq.topic", "order.paid", {"to": "parked"}),
        ("reference", "secondary", 2, "amq.fanout", "", {"sku": 1}),
        ("retry", "secondary", 2, "amq.topic", "order.paid", {"to": "retry"}),
        ("scheduled", "secondary", 1, "shop", "emails", {"to": "scheduled"}),
        ("unpaid", "primary", 1, "shop", "payments", {"cents": 5}),
    ]
    with_headers = [message.message_id for message in seen if message.headers == HEADERS]
    assert sorted(with_headers) == ["fresh", "parked", "parked", "retry"]


def test_its_trace_gives_the_same_counts(cli):
    report = json.loads(succeeds(cli("analyze", "--from", SAMPLES / "trace.jsonl", "--json")))
    assert (report["messages"], report["distinct_keys"], report["duplicate_share"]) == (20, 4, 0.8)
