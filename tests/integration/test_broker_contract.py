"""What the runtime expects of a broker, asked of both RabbitMQ and the one in memory."""

import asyncio
import time

import pytest
from yarl import URL

from tests.support import Client, encode, soon
from tests.support.waiting import PATIENCE
from twopool.broker.port import Binding, Exchange, Queue
from twopool.broker.rabbit import Rabbit
from twopool.clock import Clock
from twopool.errors import Rejected, Unroutable
from twopool.testing.memory import MemoryBroker
from twopool.topology.conflict import declare_or_compare
from twopool.topology.plan import DURABLE, TTL
from twopool.wire.properties import Properties

TO_DEAD = {
    "x-dead-letter-exchange": "in",
    "x-dead-letter-routing-key": "dead",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


class Reader:
    def __init__(self):
        self.got = []
        self.subscription = None

    async def take(self, count):
        """The first `count` deliveries, once they are there."""
        await soon(lambda: len(self.got) >= count)
        return self.got[:count]

    async def bodies(self, count):
        return [delivery.body.decode() for delivery in await self.take(count)]


class Rig:
    def __init__(self, broker):
        self.session = broker.session("contract")
        self.other = broker.session("another")
        self.sender = broker.sender("contract", timeout=60)

    async def queue(self, name, arguments=None):
        """A queue that the exchange `in` reaches by its name."""
        await self.session.declare(Exchange("in", "direct"))
        await self.session.declare(Queue(name, {**DURABLE, **(arguments or {})}))
        await self.session.declare(Binding("in", name, name))

    async def send(self, key, *bodies, exchange="in", **properties):
        for body in bodies:
            await self.sender.send(exchange, key, encode(**properties), body.encode())

    async def read(self, queue, prefetch=100):
        reader = Reader()
        reader.subscription = await self.session.subscribe(queue, reader.got.extend)
        await reader.subscription.set_prefetch(prefetch)
        return reader


@pytest.fixture(params=["memory", "rabbit"])
def address(request):
    return request.getfixturevalue("url") if request.param == "rabbit" else None


@pytest.fixture
async def rig(address):
    loop = asyncio.get_running_loop()
    rig = Rig(Rabbit([URL(address)]) if address else MemoryBroker(loop, Clock()))
    yield rig
    await rig.sender.close()
    await rig.session.close()
    await rig.other.close()


def headers(delivery):
    return Properties.parse(delivery.properties).read_headers()


async def test_each_type_of_exchange_routes_by_its_own_rule(rig):
    await rig.queue("q")
    keys = ["", "a", "a.b", "a.b.c", "b", "b.a", "a..c"]
    cases = {
        ("direct", "a.b"): ["a.b"],
        ("fanout", "other"): keys,
        ("topic", "a.*"): ["a.b"],
        ("topic", "*"): ["a", "b"],
        ("topic", "a.#"): ["a", "a.b", "a.b.c", "a..c"],
        ("topic", "#.a"): ["a", "b.a"],
        ("topic", "a.*.c"): ["a.b.c", "a..c"],
        ("topic", "#"): keys,
    }
    for number, ((kind, pattern), expected) in enumerate(cases.items()):
        await rig.session.declare(Exchange(f"x{number}", kind))
        await rig.session.declare(Binding(f"x{number}", "q", pattern))
        sends = [rig.send(key, "", exchange=f"x{number}") for key in keys]
        faults = await asyncio.gather(*sends, return_exceptions=True)
        assert [key for key, fault in zip(keys, faults, strict=True) if not fault] == expected


async def test_a_queue_gets_one_copy_as_it_was_sent_however_many_bindings_match(rig):
    await rig.queue("q")
    await rig.session.declare(Exchange("events", "topic"))
    for pattern in ("#", "a.*"):
        await rig.session.declare(Binding("events", "q", pattern))
    await rig.send("a.b", "first", "last", exchange="events", message_id="m", headers={"n": 1})
    first, last = await (await rig.read("q")).take(2)
    assert (first.body, last.body) == (b"first", b"last")
    assert (first.exchange, first.routing_key, first.redelivered) == ("events", "a.b", False)
    assert Properties.parse(first.properties).fields["message_id"] == b"m"
    assert headers(first)["n"] == 1


async def test_what_no_binding_matches_goes_to_the_alternate_exchange(rig):
    await rig.queue("marked")
    await rig.queue("rest")
    await rig.session.declare(Exchange("level", "headers", {"alternate-exchange": "in"}))
    await rig.session.declare(Binding("level", "marked", arguments={"x-match": "all", "wait": 1}))
    await rig.send("rest", "one", exchange="level", headers={"wait": 1})
    await rig.send("rest", "two", exchange="level", headers={"wait": 2})
    await rig.send("rest", "none", exchange="level")
    assert await (await rig.read("marked")).bodies(1) == ["one"]
    rest = await (await rig.read("rest")).take(2)
    assert [(each.body, each.exchange) for each in rest] == [(b"two", "level"), (b"none", "level")]
    with pytest.raises(Unroutable):
        await rig.send("nowhere", "lost", exchange="level")


async def test_what_is_missing_is_reported(rig):
    await rig.queue("q")
    assert [await rig.session.has_queue(name) for name in ("q", "no")] == [True, False]
    assert [await rig.session.has_exchange(name) for name in ("in", "no")] == [True, False]
    await rig.sender.require("q")
    for call in (rig.send("no", "x"), rig.send("q", "x", exchange="no"), rig.sender.require("no")):
        with pytest.raises(Unroutable):
            await call
    with pytest.raises(Rejected) as refusal:
        await rig.session.declare(Binding("no", "q"))
    assert refusal.value.code == 404


async def test_declaring_with_other_arguments_is_refused_and_names_the_difference(rig):
    await rig.queue("q", {TTL: 5})
    await rig.queue("q", {TTL: 5})
    for item, expected in (
        (Queue("q", {**DURABLE, TTL: 6}), (TTL, "5")),
        (Exchange("in", "topic"), ("type", "direct")),
    ):
        (difference,) = (await declare_or_compare(rig.session, item)).differences
        assert (difference.argument, difference.current) == expected


@pytest.mark.parametrize("expiration", [None, "60000"])
async def test_a_ttl_dead_letters_no_sooner_than_due_and_records_the_death(rig, expiration):
    await rig.queue("dead")
    await rig.queue("q", {**TO_DEAD, TTL: 200})
    dead = await rig.read("dead")
    sent = time.time()
    await rig.send("q", "old", expiration=expiration)
    (delivery,) = await dead.take(1)
    assert time.time() - sent >= 0.199
    assert (delivery.exchange, delivery.routing_key, delivery.redelivered) == ("in", "dead", False)
    assert "expiration" not in Properties.parse(delivery.properties).fields
    (death,) = headers(delivery)["x-death"]
    assert int(sent) <= death.pop("time").timestamp() <= time.time()
    assert death.pop("original-expiration", None) == expiration
    assert death == {
        "count": 1,
        "reason": "expired",
        "queue": "q",
        "exchange": "in",
        "routing-keys": ["q"],
    }


async def test_a_message_expires_only_at_the_head_and_never_in_a_consumers_hands(rig):
    await rig.queue("dead")
    await rig.queue("q", TO_DEAD)
    dead, holder = await rig.read("dead"), await rig.read("q", prefetch=1)
    await rig.send("q", "held", expiration="300")
    await holder.take(1)
    await rig.send("q", "slow", expiration="400")
    await rig.send("q", "quick", expiration="1")
    assert await dead.bodies(2) == ["slow", "quick"]


async def test_a_rejected_message_is_dead_lettered_with_its_latest_death_first(rig):
    await rig.queue("dead")
    await rig.queue("q", TO_DEAD)
    await rig.queue("early", {**TO_DEAD, "x-dead-letter-routing-key": "q", TTL: 1})
    await rig.send("early", "x")
    reader = await rig.read("q")
    (delivery,) = await reader.take(1)
    reader.subscription.nack(delivery.tag, requeue=False)
    (dead,) = await (await rig.read("dead")).take(1)
    deaths = [(death["queue"], death["reason"]) for death in headers(dead)["x-death"]]
    assert deaths == [("q", "rejected"), ("early", "expired")]


async def test_prefetch_bounds_what_is_held_and_a_new_one_comes_on_top(rig):
    await rig.queue("q")
    await rig.send("q", *"abcdefgh")
    reader = await rig.read("q", prefetch=2)
    first, second = await reader.take(2)
    reader.subscription.ack(first.tag)
    await reader.take(3)
    await reader.subscription.set_prefetch(3)
    await reader.take(6)
    await reader.subscription.set_prefetch(0)
    reader.subscription.ack(second.tag)
    assert await (await rig.read("q")).bodies(2) == ["g", "h"]
    assert [each.body.decode() for each in reader.got] == list("abcdef")
    assert reader.subscription.held == 4


async def test_a_change_of_prefetch_keeps_the_order_of_messages_that_are_on_their_way(rig):
    await rig.queue("q")
    reader, bodies = await rig.read("q"), [str(number) for number in range(400)]
    sending = asyncio.create_task(rig.send("q", *bodies))
    while not sending.done():
        await reader.subscription.set_prefetch(100)
        await asyncio.sleep(0.002)
    await reader.subscription.set_prefetch(400)
    assert await reader.bodies(400) == bodies


async def test_a_change_of_prefetch_returns_nothing_that_acks_have_asked_for(rig):
    await rig.queue("q")
    await asyncio.gather(*(rig.send("q", "waiting") for _ in range(420)))
    reader = await rig.read("q", prefetch=20)
    for count in range(20, 400, 40):
        for delivery in (await reader.take(count))[-20:]:
            reader.subscription.ack(delivery.tag)
        await asyncio.sleep(0)
        await reader.subscription.set_prefetch(20)
    assert not any(delivery.redelivered for delivery in await reader.take(420))


async def test_a_lost_channel_returns_what_it_held_ahead_of_the_rest_and_counts_it(rig, address):
    await rig.queue("q")
    await rig.send("q", "acked", "held", "fresh")
    reader = await rig.read("q", prefetch=2)
    acked, held = await reader.take(2)
    await reader.subscription.set_prefetch(0)
    reader.subscription.ack(acked.tag)
    for count in (1, 2):
        await reader.subscription.close()
        assert reader.subscription.ended.done()
        reader.subscription.ack(held.tag)  # too late
        if address:  # RabbitMQ confirms the close before it tells the queue
            with Client(address) as client:
                await soon(lambda client=client: client.count("q") == 2)
        reader = await rig.read("q", prefetch=1)
        (held,) = await reader.take(1)
        assert (held.body, held.redelivered) == (b"held", True)
        assert headers(held)["x-delivery-count"] == count


async def test_a_requeued_message_comes_back_marked(rig):
    await rig.queue("q")
    await rig.send("q", "x")
    reader = await rig.read("q")
    (first,) = await reader.take(1)
    reader.subscription.nack(first.tag, requeue=True)
    _, again = await reader.take(2)
    assert (again.body, again.redelivered, again.tag) == (b"x", True, first.tag + 1)


async def test_the_backlog_is_what_is_ready_whether_or_not_it_is_consumed(rig):
    await rig.queue("q")
    reader = await rig.read("q", prefetch=0)
    assert await reader.subscription.backlog() == 0
    await rig.send("q", *"abcde")
    assert await reader.subscription.backlog() == 5
    assert reader.got == []
    await reader.subscription.set_prefetch(2)
    await reader.take(2)
    assert await reader.subscription.backlog() == 3


async def test_one_session_holds_a_lock_until_it_releases_it(rig, caplog):
    lock = await rig.session.try_lock("owner")
    assert await rig.session.try_lock("owner") is lock
    assert await rig.other.try_lock("owner") is None
    assert await rig.other.try_lock("another name") is not None
    assert not lock.lost.done()
    await lock.release()
    assert lock.lost.result() == "it was released"
    successor = await rig.other.try_lock("owner")
    await lock.release()
    assert await rig.session.try_lock("owner") is None
    assert not successor.lost.done()
    assert "cancelled by the broker" not in caplog.text


async def test_a_lock_ends_with_its_connection(rig):
    lock = await rig.session.try_lock("owner")
    await rig.session.close()
    assert lock.lost.done()
    async with asyncio.timeout(PATIENCE):
        while await rig.other.try_lock("owner") is None:
            await asyncio.sleep(0.01)


async def test_a_session_knows_when_it_last_heard_from_the_broker(rig):
    before = time.monotonic()
    await rig.queue("q")
    assert before <= rig.session.heard_at <= time.monotonic()


async def test_what_many_replaced_consumers_held_comes_back_in_order(rig, address):
    await rig.queue("q")
    bodies = [str(number) for number in range(40)]
    await rig.send("q", *bodies)
    reader = await rig.read("q", prefetch=2)
    for count in range(2, 24, 2):
        await reader.take(count)
        await reader.subscription.set_prefetch(2)
    await reader.take(24)
    await reader.subscription.close()
    if address:  # RabbitMQ confirms the close before it tells the queue
        with Client(address) as client:
            await soon(lambda: client.count("q") == 40)
    assert await (await rig.read("q")).bodies(40) == bodies


async def test_a_pause_at_full_speed_returns_nothing_and_keeps_the_order(rig):
    await rig.queue("q")
    bodies = [str(number) for number in range(1000)]
    await asyncio.gather(*(rig.send("q", body) for body in bodies))
    reader = await rig.read("q", prefetch=100)
    for count in range(100, 900, 200):
        for delivery in (await reader.take(count))[-100:]:
            reader.subscription.ack(delivery.tag)
        await asyncio.sleep(0)
        await reader.subscription.set_prefetch(0)
        await reader.subscription.set_prefetch(100)
    await reader.subscription.set_prefetch(1000)
    assert await reader.bodies(1000) == bodies
    assert not any(delivery.redelivered for delivery in reader.got)
