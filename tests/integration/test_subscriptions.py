"""What only a real broker does to subscriptions, locks and connections."""

import asyncio
import time

import pytest

from tests.support import soon
from tests.support.nodes import busy_queue
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE
from twopool.broker.session import RabbitSession
from twopool.config import parse_urls
from twopool.devbroker.node import throwaway_node

QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 100}


@pytest.fixture(scope="module")
def node():
    with throwaway_node(advanced="[{rabbit, [{channel_tick_interval, 200}]}].") as started:
        yield started


@pytest.fixture
def hasty_broker(node):
    """It takes deliveries back after a second, which any other test could lose a race with."""
    node.ctl("eval", "application:set_env(rabbit, consumer_timeout, 1000).")
    yield
    node.ctl("eval", "application:set_env(rabbit, consumer_timeout, 1800000).")


@pytest.fixture
async def session(url, client):
    client.declare_queue("q", QUORUM)
    async with RabbitSession(parse_urls(url), "test") as connected:
        yield connected


async def test_a_long_hold_is_granted_or_ends_with_what_to_set(hasty_broker, session, client):
    client.publish_many("", "q", ["asked for", "not asked for"])
    got = []
    asking = await session.subscribe("q", got.extend, longest_hold=3600)
    await asking.set_prefetch(1)
    await soon(lambda: got)
    plain = await session.subscribe("q", got.extend)
    await plain.set_prefetch(1)

    await soon(plain.ended.done)

    if await session.takes_consumer_timeout():
        assert not asking.ended.done()
    else:
        await soon(asking.ended.done)
        assert "after 1s" in asking.ended.result()
        assert "Set consumer_timeout = 3600000 in rabbitmq.conf" in asking.ended.result()


async def test_a_busy_queue_is_not_taken_for_empty(session, client, node):
    client.publish_many("", "q", range(3))
    subscription = await session.subscribe("q", lambda _: None)
    with busy_queue(node, client.vhost, "q"):
        counting = asyncio.create_task(subscription.backlog())
        await asyncio.sleep(0.6)
    assert await counting == 3


async def test_a_lock_is_lost_with_its_queue_and_can_be_taken_again(session, client, node):
    lock = await session.try_lock("owner")
    name = f'rabbit_misc:r(<<"{client.vhost}">>, queue, <<"owner">>)'
    delete = 'rabbit_amqqueue:delete(Q, false, false, <<"test">>)'
    node.ctl("eval", f"{{ok, Q}} = rabbit_amqqueue:lookup({name}), {delete}.")
    await soon(lock.lost.done)
    assert lock.lost.result() == "its queue was deleted"
    assert not (await session.try_lock("owner")).lost.done()


async def test_bytes_that_piled_up_during_a_pause_do_not_count_as_news(url):
    async with RabbitSession(parse_urls(f"{url}?heartbeat=1"), "test") as session:
        lock, paused_at = await session.try_lock("owner"), time.monotonic()
        time.sleep(1.6)
        for _ in range(5):
            await asyncio.sleep(0)
            assert session.heard_at <= paused_at
        await soon(lambda: session.heard_at > paused_at or lock.lost.done())


async def test_a_cut_connection_to_a_living_node_strands_nothing(url, client, monkeypatch):
    monkeypatch.setattr("twopool.broker.subscription.LOOK_TAKES", PATIENCE)
    client.declare_queue("q", QUORUM)
    client.publish_many("", "q", range(3))
    with Proxy(url) as proxy:
        async with RabbitSession(parse_urls(proxy.url), "test") as session:
            subscription = await session.subscribe("q", lambda _: None)
            await subscription.set_prefetch(3)
            await subscription.set_prefetch(0)
            assert subscription.held == 3
            proxy.cut()
            await soon(subscription.ended.done)
    assert not any(map(subscription.has_stranded, (1, 2, 3)))
    await soon(lambda: client.count("q") == 3)


@pytest.mark.parametrize("held", [0, 1])
async def test_a_queue_that_was_replaced_during_a_pause_is_read_again(session, client, held):
    got = []
    subscription = await session.subscribe("q", got.extend, longest_hold=60)
    await subscription.set_prefetch(5)
    client.publish("", "q", b"old")
    await soon(lambda: got)
    if not held:
        subscription.ack(got[0].tag)
    await subscription.set_prefetch(0)
    client.delete_queue("q")
    client.declare_queue("q", QUORUM)
    client.publish("", "q", b"new")

    await subscription.set_prefetch(5)

    await soon(lambda: got[-1].body == b"new")
