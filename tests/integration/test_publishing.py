import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from pamqp.commands import Exchange

from tests.support import eventually, fields
from twopool import ConfigError, OutcomeUnknown, Publisher, Unavailable, Unroutable
from twopool.config import Schedule


@pytest.fixture
def publisher(client):
    client.call(Exchange.Declare(exchange="shop", durable=True))
    client.declare_queue("inbox", {"x-queue-type": "quorum"}, bind=("shop", "emails"))
    return Publisher("shop", timeout=30)


async def test_a_message_is_plain_amqp_and_there_once_publish_returns(publisher, client):
    async with publisher:
        made = await publisher.publish("emails", {"at": datetime(2030, 1, 2, tzinfo=UTC)})
        await publisher.publish(
            "emails", b"\xff", message_id="mine", key="k", headers={"pi": 3.141592653589793}
        )
        first, second = client.take("inbox")
    assert first.json == {"at": "2030-01-02T00:00:00Z"}
    assert fields(first.properties)["message_id"][1:] == made.encode()
    assert fields(first.properties)["content_type"][1:] == b"application/json"
    assert fields(first.properties)["delivery_mode"] == b"\x02"
    assert (second.body, fields(second.properties)["message_id"]) == (b"\xff", b"\x04mine")
    assert (second.header("twopool-key"), second.header("pi")) == ("k", 3.141592653589793)


async def test_many_arrive_in_order_each_with_its_own_id(publisher, client):
    assert await publisher.publish_many("emails", iter(range(2500))) == 2500
    messages = client.take("inbox")
    assert [message.json for message in messages] == list(range(2500))
    assert len({fields(message.properties)["message_id"] for message in messages}) == 2500


async def test_messages_made_from_one_draft_differ_where_they_should(publisher, client):
    ids, began = [], time.time() * 1000 - 1
    for data in (1, 2, b"3", 4):
        ids.append(await publisher.publish("emails", data))
        await asyncio.sleep(0.002)
    messages = client.take("inbox")
    assert [fields(each.properties)["message_id"][1:].decode() for each in messages] == ids
    assert len(set(ids)) == 4
    kinds = [fields(each.properties)["content_type"].endswith(b"json") for each in messages]
    assert kinds == [True, True, False, True]
    sent = [each.header("twopool-sent") for each in messages]
    assert began <= sent[0] < sent[1] < sent[2] < sent[3] <= time.time() * 1000


async def test_calls_that_may_share_a_draft_each_get_their_own_options(publisher, client):
    calls = [{"group": "a"}, {"group": "b", "type": "t"}, {}, {"group": 1}, {"group": True}] * 3
    async with publisher:
        ids = [await publisher.publish("emails", {}, **options) for options in calls]
    messages = client.take("inbox")
    assert [each.header("twopool-group") for each in messages] == ["a", "b", None, "1", "True"] * 3
    types = [fields(each.properties).get("message_type") for each in messages]
    assert types == [None, b"\x01t", None, None, None] * 3
    assert len(set(ids)) == len(calls)


async def test_a_bad_item_says_how_many_before_it_were_published(publisher, client):
    with pytest.raises(ConfigError, match="cannot be sent as JSON") as raised:
        await publisher.publish_many("emails", [1, 2, object(), 4])
    assert raised.value.published == client.count("inbox") == 2


@pytest.mark.parametrize("options", [{}, {"delay": 5}, {"pool": "secondary"}])
async def test_an_unknown_route_fails_alone(publisher, client, options):
    calls = [publisher.publish("emails", 1, message_id="same") for _ in range(20)]
    calls[10:10] = [publisher.publish("emials", 1, message_id="same", **options)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(results.pop(10), Unroutable)
    assert (results, client.count("inbox")) == (["same"] * 20, 20)


async def test_a_missing_exchange_is_unroutable_until_it_is_declared(client):
    publisher = Publisher("shop", timeout=30)
    with pytest.raises(Unroutable, match="no exchange 'shop'") as raised:
        await publisher.publish_many("emails", range(3000))
    assert raised.value.published == 0
    client.call(Exchange.Declare(exchange="shop", durable=True))
    client.declare_queue("inbox", bind=("shop", "emails"))
    await publisher.publish("emails", 1)
    assert client.count("inbox") == 1


async def test_a_full_queue_is_unavailable(publisher, client):
    arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
    client.declare_queue("full", arguments, bind=("shop", "sms"))
    # The deadline may fall between two tries, or in the middle of one.
    with pytest.raises((Unavailable, OutcomeUnknown), match="the queue is full"):
        await Publisher("shop", timeout=2).publish("sms", 1)


@pytest.mark.parametrize("options", [{}, {"delay": 5}])
async def test_an_unreachable_broker_is_unavailable(free_port, options):
    publisher = Publisher("shop", f"amqp://guest:guest@127.0.0.1:{free_port}/", timeout=0.5)
    with pytest.raises(Unavailable, match="Connection refused"):
        await publisher.publish("emails", 1, **options)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"at": datetime(2030, 1, 1)}, "no time zone"),
        ({"at": 5}, "give a datetime"),
        ({"delay": 1, "at": datetime.now(UTC)}, "not both"),
        ({"delay": float("nan")}, "give seconds"),
        ({"delay": "30s"}, "give seconds"),
        ({"dealy": 1}, "delay"),
        ({"pool": "third"}, "choose"),
        ({"pool": "primary", "delay": 1}, "runs in the secondary pool"),
        ({"message_id": "m" * 256}, "limit is 255"),
        ({"headers": {"h": object()}}, "headers= cannot be sent"),
        ({"headers": {"h" * 256: 1}}, "limit of 255"),
    ],
)
async def test_a_bad_option_is_refused_before_any_connection(free_port, options, text):
    publisher = Publisher("shop", f"amqp://guest:guest@127.0.0.1:{free_port}/")
    with pytest.raises(ConfigError, match=text):
        await publisher.publish("emails", 1, **options)


def test_blocking_callers_publish_from_many_threads(publisher, client):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: publisher.publish_sync("emails", n), range(80)))
    assert publisher.publish_many_sync("emails", range(80, 100)) == 20
    assert sorted(message.json for message in client.take("inbox")) == list(range(100))


def test_a_forked_child_and_its_parent_both_go_on_publishing(publisher, client, spawn, write):
    program = """
        import os, sys
        from twopool import Publisher

        publisher = Publisher("shop", timeout=30)
        publisher.publish_sync("emails", "before")
        if os.fork() == 0:
            publisher.publish_sync("emails", "child")
            sys.exit()
        assert os.wait()[1] == 0
        publisher.publish_sync("emails", "after")
    """
    process = spawn(
        "-W", "ignore::DeprecationWarning", write("forks.py", program), program=sys.executable
    )
    assert (process.wait(), process.output) == (0, "")
    assert [message.json for message in client.take("inbox")] == ["before", "child", "after"]


def test_a_publisher_serves_one_event_loop_after_another_and_leaks_no_socket(publisher, client):
    asyncio.run(publisher.publish("emails", 0))
    files = len(os.listdir("/dev/fd"))
    for number in range(5):
        asyncio.run(publisher.publish("emails", number))
    assert client.count("inbox") == 6
    assert len(os.listdir("/dev/fd")) <= files


async def test_items_from_a_slow_iterator_go_out_as_they_come(publisher, client):
    def items():
        for number in range(3):
            assert client.count("inbox") == number
            time.sleep(0.15)
            yield number

    assert await publisher.publish_many("emails", items()) == 3


async def test_time_in_which_the_caller_blocks_the_loop_does_not_count(publisher, client):
    sending = asyncio.create_task(Publisher("shop", timeout=3).publish("emails", 1))
    await asyncio.sleep(0)
    time.sleep(3.2)
    await sending
    assert client.count("inbox") == 1


def test_publishers_that_are_made_and_dropped_leak_no_socket(publisher, client):
    publisher.publish_sync("emails", 0)
    files = len(os.listdir("/dev/fd"))
    for number in range(5):
        Publisher("shop", timeout=30).publish_sync("emails", number)
    eventually(lambda: len(os.listdir("/dev/fd")) <= files)
    assert client.count("inbox") == 6


async def test_the_connection_stays_open_until_the_last_block_that_uses_it_ends(publisher, client):
    async with publisher:
        async with publisher:
            bulk = asyncio.create_task(publisher.publish_many("emails", range(3000)))
            await asyncio.sleep(0)
        assert await bulk == client.count("inbox") == 3000


@pytest.mark.parametrize("item", ["text", b"bytes", {"a": 1}, Schedule()])
async def test_one_item_is_not_taken_for_many(publisher, item):
    with pytest.raises(ConfigError, match="many items"):
        await publisher.publish_many("emails", item)
