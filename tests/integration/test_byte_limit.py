"""Large messages that arrive under a prefetch which suited small ones."""

import asyncio

import psutil
import pytest

from tests.support import soon
from twopool.broker import inbox, spool
from twopool.broker.session import RabbitSession
from twopool.config import parse_urls

SIZE, FIT = 10_000, 4


@pytest.fixture
async def session(url, client, monkeypatch):
    monkeypatch.setattr(inbox, "MOST_BYTES", FIT * SIZE + SIZE // 2)
    monkeypatch.setattr(spool, "FILE_BYTES", 10 * SIZE)
    for name in ("q", "other"):
        client.declare_queue(name, {"x-queue-type": "quorum", "x-delivery-limit": 100})
    async with RabbitSession(parse_urls(url), "test") as connected:
        yield connected


def mixed(count):
    """Every third is small, and would fit where the one before it does not."""
    return [str(number).encode().ljust(SIZE if number % 3 else 9) for number in range(count)]


async def read(session, queue="q", prefetch=500, **options):
    got = []
    subscription = await session.subscribe(queue, got.extend, **options)
    await subscription.set_prefetch(prefetch)
    return subscription, got


async def work_through(subscription, got, count):
    """Acknowledge one at a time. Returns the most bytes that were in hand."""
    most = 0
    for done in range(count):
        while len(got) <= done:
            assert not subscription.ended.done()
            await asyncio.sleep(0.001)
        most = max(most, sum(len(each.body) for each in got[done:]))
        subscription.ack(got[done].tag)
    return most


async def test_the_excess_waits_its_turn_and_is_not_returned(session, client):
    bodies, files = mixed(100), psutil.Process().num_fds()
    client.publish_many("", "q", bodies, message_id="kept")
    subscription, got = await read(session)
    await soon(lambda: subscription.held == 100)
    assert len(got) + subscription.spooled == 100
    await subscription.set_prefetch(1)

    assert await work_through(subscription, got, 100) <= inbox.MOST_BYTES

    assert [each.body for each in got] == bodies
    assert len({(each.properties, each.address, each.redelivered) for each in got}) == 1
    assert not got[0].redelivered
    assert subscription.waited > 0
    assert psutil.Process().num_fds() <= files


async def test_other_queues_go_on_while_one_is_over_its_limit(session, client):
    client.publish_many("", "q", mixed(50))
    subscription, _ = await read(session)
    await soon(lambda: subscription.held == 50)
    _, got = await read(session, "other")
    client.publish("", "other", b"urgent")
    await soon(lambda: got)
    assert subscription.spooled > 40


@pytest.mark.parametrize("at_least", [1, 6])
async def test_so_many_come_whatever_their_size(session, client, at_least):
    client.publish_many("", "q", [bytes(5 * SIZE)] * 10)
    subscription, got = await read(session, at_least=at_least)
    await soon(lambda: subscription.held == 10)
    assert len(got) == at_least
    subscription.forget([got[0].tag])
    await soon(lambda: len(got) == at_least + 1)
    subscription.nack(got[1].tag, requeue=False)
    await soon(lambda: len(got) == at_least + 2)
    assert subscription.held == 9


@pytest.mark.parametrize("room", [0, 3 * SIZE])
async def test_with_no_room_on_disk_the_rest_goes_back_in_order(session, client, monkeypatch, room):
    monkeypatch.setattr(spool, "MOST_BYTES", room)
    bodies = mixed(100)
    client.publish_many("", "q", bodies)
    subscription, got = await read(session)
    await soon(lambda: subscription.held == 100)
    await subscription.set_prefetch(1)
    assert not subscription.ended.done()  # what runs would run twice

    await work_through(subscription, got, len(got) + subscription.spooled)

    await soon(subscription.ended.done)
    assert "TMPDIR" in subscription.ended.result()
    await subscription.close()
    await soon(lambda: client.count("q") == 100 - len(got))
    assert [each.body for each in got + client.take("q")] == bodies
