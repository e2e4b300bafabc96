"""`twopool declare --migrate`. TWOPOOL_TEST_BACKLOG=100000 runs the last test at full size."""

import asyncio
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pamqp.commands import Basic, Queue

from tests.integration.operating import twopool
from tests.integration.test_declare import PRIMARY, differences
from tests.support import Client, eventually, fields, odd_properties
from tests.support.sampling import quickly_sampling_node
from twopool.broker.management import NoManagement
from twopool.broker.rabbit import Rabbit
from twopool.config import parse_urls
from twopool.headers import QueueRole
from twopool.operate.migration import migrate
from twopool.reading.scan import Scan

BACKLOG = int(os.environ.get("TWOPOOL_TEST_BACKLOG", 3000))
HOLDING = f"{PRIMARY}.holding"
BEFORE = """
    namespace = "shop"
    [routes.emails]
    bind = [{ exchange = "amq.topic", key = "order.*" }]
"""
AFTER = BEFORE.replace("order.*", "invoice.*") + '    primary.demote_after = "1h"'

# Runs the real command again and again. Each run kills itself at the first step that is new.
MORTAL = """
    import os, re, signal
    from contextlib import contextmanager
    from pathlib import Path

    import twopool.cli.declare
    from twopool.cli.main import main
    from twopool.cli.progress import Steps

    def reach(self, step):
        step, record = re.sub(r"[0-9][0-9,]*", "N", step), Path("deaths")
        deaths = record.read_text().splitlines()
        if step not in deaths:
            record.write_text("\\n".join([*deaths, step]))
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def bar(self, queue, total):
        yield lambda count: count > 100 and reach(self, f"midway through {queue}")

    Steps.step, Steps.bar = reach, bar
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            raise SystemExit(status)
    main(["declare", "--migrate"])
"""


@pytest.fixture(scope="module")
def node():
    with quickly_sampling_node() as started:
        yield started


@pytest.fixture(autouse=True)
def _declared(write, url, management_url):
    write("twopool.toml", BEFORE)
    assert twopool("declare").exit_code == 0


def test_it_refuses_while_a_consumer_is_attached(write, url, client):
    write("twopool.toml", AFTER)
    with Client(url) as consumer:
        consumer.call(Basic.Consume(queue=PRIMARY))
        before = differences()
        result = twopool("declare", "--migrate")
    assert (result.exit_code, "1 consumer(s): stop them first" in result.stderr) == (3, True)
    assert differences() == before


def test_it_refuses_while_another_one_runs(client):
    client.call(Queue.Declare(queue="shop.lock", exclusive=True))
    result = twopool("declare", "--migrate")
    assert result.exit_code == 1
    assert result.stderr == "Error: another migration of shop is running\n"


def test_it_refuses_without_the_management_api(write, monkeypatch, client):
    write("twopool.toml", AFTER)
    monkeypatch.delenv("TWOPOOL_MANAGEMENT_URL")
    result = twopool("declare", "--migrate")
    assert (result.exit_code, "set TWOPOOL_MANAGEMENT_URL" in result.stderr) == (1, True)
    assert not client.exists(HOLDING)


def test_it_refuses_before_any_change_if_it_may_not_move_messages(write, node, url, client):
    rights = {"configure": ".*", "write": "^shop", "read": ".*"}
    node.api("PUT", "users", "mover", body={"password": "secret", "tags": ""})
    node.api("PUT", "permissions", client.vhost, "mover", body=rights)
    write("twopool.toml", AFTER)
    before = differences()
    result = twopool("declare", "--migrate", "--url", url.replace("guest:guest", "mover:secret"))
    assert (result.exit_code, "write permission on amq.default" in result.stderr) == (1, True)
    assert differences() == before


def test_a_failed_one_is_undone_by_the_earlier_file(write, client, monkeypatch):
    async def fail(*_):
        raise NoManagement("the management API went away")

    client.publish("shop", "emails", 1)
    client.delete_queue("shop.emails.secondary")
    write("twopool.toml", AFTER)
    with monkeypatch.context() as patch:
        patch.setattr(migrate, "delete_if_empty", fail)
        assert twopool("declare", "--migrate").exit_code == 1
    assert client.exists("shop.emails.secondary")  # or the primary's dead letters would be stuck
    client.publish("amq.topic", "order.paid", 2)

    write("twopool.toml", BEFORE)
    assert twopool("declare", "--migrate").exit_code == 0
    assert (differences(), client.exists(HOLDING)) == (set(), False)
    assert [message.json for message in client.take(PRIMARY)] == [1, 2]


def test_messages_come_through_as_they_were_sent(write, client):
    client.delete_queue("shop.emails.parked")
    client.declare_queue("shop.emails.parked")  # classic, as someone else might have made it
    client.publish("", "shop.emails.parked", b"old", headers={"twopool-reason": "exhausted"})
    odd = odd_properties()
    for name, raw in odd.items():
        client.publish("amq.topic", "order.paid", name.encode(), raw=raw)
    sent = time.time()
    client.publish("shop", "emails", b"urgent", expiration="600000")

    write("twopool.toml", AFTER)
    result = twopool("declare", "--migrate")
    assert (result.exit_code, differences()) == (0, set())
    assert "Done: 2 created, 2 replaced, 1 removed." in result.stdout

    *strange, urgent = client.take(PRIMARY)
    assert [message.body.decode() for message in strange] == list(odd)
    for message, raw in zip(strange, odd.values(), strict=True):
        assert message.header("twopool-routing-key") == "order.paid"
        for name in ("message_id", "correlation_id", "timestamp"):
            assert fields(message.properties).get(name) == fields(raw).get(name)
    assert sent + 599 <= urgent.header("twopool-expires") / 1000 <= time.time() + 600
    assert [m.header("twopool-reason") for m in client.take("shop.emails.parked")] == ["exhausted"]


def test_a_queue_is_kept_while_a_message_of_it_is_unacknowledged(url, client):
    client.delete_queue(PRIMARY)
    client.declare_queue(PRIMARY)  # a classic queue counts no consumer for a `get`
    client.publish("", PRIMARY, b"held")
    with Client(url) as holder:
        holder.call(Basic.Get(queue=PRIMARY))
        result = twopool("declare", "--migrate")
    assert (result.exit_code, "1 unacknowledged" in result.stderr) == (3, True)
    assert "route emails is half migrated" in result.stderr
    assert "is unfinished" in twopool("declare").stderr

    result = twopool("declare", "--migrate")
    assert result.exit_code == 0, result.stderr
    assert [message.body for message in client.take(PRIMARY)] == [b"held"]


def test_only_the_empty_queues_of_a_removed_route_go(write, client):
    queue = {role: f"shop.emails.{role}" for role in QueueRole}
    parked = queue[QueueRole.PARKED]
    client.publish("", parked, b"ready")
    client.call(Queue.Unbind(queue=parked, exchange="shop", routing_key="emails.parked"))
    client.publish("", queue[QueueRole.SUSPECT], b"has nowhere to go", expiration="1")
    eventually(lambda: client.count(queue[QueueRole.SUSPECT]) == 0)
    write("twopool.toml", 'namespace = "shop"\n[routes.prices]')

    result = twopool("declare", "--migrate")
    assert result.exit_code == 3
    assert "it holds 1 message(s)" in result.stderr
    assert "1 awaiting dead-lettering" in result.stderr
    assert [role for role in QueueRole if client.exists(queue[role])] == ["suspect", "parked"]


def produce(url, stop):
    """Returns how many messages there are. One that is returned or refused raises."""
    count = BACKLOG
    with Client(url) as producer:
        while not stop.wait(0.02):
            producer.publish("shop", "emails", count)
            producer.publish("amq.topic", "order.paid", count + 1)
            count += 2
    return count


async def count_bodies(url):
    bodies = Counter()

    async def count(deliveries):
        bodies.update(int(delivery.body) for delivery in deliveries)

    async with Rabbit(parse_urls(url)).session("test") as session:
        await Scan(session, None, PRIMARY).run(count)
    return bodies


@pytest.mark.timeout(900)
def test_killed_at_each_step_under_traffic_it_loses_nothing(write, url, client, spawn):
    for first in range(0, BACKLOG, 1000):
        client.publish_many("shop", "emails", range(first, first + 1000))
    write("twopool.toml", BEFORE + '    primary.demote_after = "1h"')
    write("mortal.py", MORTAL)
    write("deaths", "")

    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        producing = threads.submit(produce, url, stop)
        try:
            assert spawn("mortal.py", program=sys.executable).wait(600) == 0
        finally:
            stop.set()

    deaths = Path("deaths").read_text().splitlines()
    assert {"marking route emails as migrating", "releasing route emails"} < set(deaths)
    for queue in (PRIMARY, HOLDING):
        for step in ("declaring", "midway through", "deleting"):
            assert f"{step} {queue}" in deaths
        for exchange in ("shop", "amq.topic"):
            assert f"binding {queue} to {exchange}" in deaths
            assert f"unbinding {queue} from {exchange}" in deaths
    assert (differences(), client.exists(HOLDING)) == (set(), False)
    copies = asyncio.run(count_bodies(url))
    assert set(copies) == set(range(producing.result()))
    print(f"{len(deaths)} kills, {len(copies)} messages, {copies.total() - len(copies)} duplicates")
