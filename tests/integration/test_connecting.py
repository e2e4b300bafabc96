"""Passwords, vhosts and TLS, and what the transport must hide from aio-pika."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import trustme

from tests.support import soon
from tests.support.embedded import QUICK, Runs, running, shop
from twopool import AccessRefused, Publisher, Rejected, Unavailable
from twopool.broker.ack_writer import DEEP
from twopool.broker.port import Queue
from twopool.broker.rabbit import Rabbit
from twopool.config import parse_urls
from twopool.devbroker.node import Tls, throwaway_node
from twopool.wire.properties import NO_PROPERTIES

PASSWORD = "a#b@c/d%e"
LOGIN = f"ann:{quote(PASSWORD, safe='')}"


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "right.pem")
    trustme.CA().cert_pem.write_to_path(folder / "wrong.pem")
    with throwaway_node(
        tls=Tls(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())
    ) as node:
        node.api("PUT", "users", "ann", body={"password": PASSWORD, "tags": ""})
        node.api("PUT", "vhosts", "team")
        for vhost in ("/", "team"):
            rights = dict.fromkeys(["configure", "write", "read"], ".*")
            node.api("PUT", "permissions", vhost, "ann", body=rights)
        yield {"plain": f"127.0.0.1:{node.port}", "tls": f"127.0.0.1:{node.tls_port}", "ca": folder}


async def test_good_forms_of_url_work(secure, monkeypatch):
    for url in (
        "amqp://{login}@{plain}/",
        "amqp://{login}@{plain}/%2F",
        "amqps://{login}@{tls}/team?cafile={ca}/right.pem",
        "amqps://{login}@{tls}/team?cafile={ca}/right.pem&x509_strict=false",
    ):
        monkeypatch.setenv("TWOPOOL_URL", url.format(login=LOGIN, **secure))
        app = shop(emails={"retry": QUICK})
        runs = Runs(app, "emails", OSError())
        async with running(app):
            await app.publish("emails", b"x" * 500_000)
            await runs.reach(3)
        assert [len(run.body) for run in runs] == [500_000] * 3
        assert app.publish_many_sync("emails", [b"x" * 500_000] * 20, delay=3600) == 20


async def test_bad_forms_fail_clearly_and_show_no_password(secure, caplog):
    caplog.set_level(logging.INFO)
    for url, error, text in (
        ("amqps://{login}@{tls}/?cafile={ca}/wrong.pem", AccessRefused, "is not trusted"),
        ("amqps://{login}@{tls}/", AccessRefused, "is not trusted"),
        ("amqps://{login}@{tls}/?cafile={ca}/none.pem", AccessRefused, "does not exist"),
        ("amqps://{login}@{tls}/?cafile=/dev/null", AccessRefused, "is not usable"),
        ("amqps://{login}@{plain}/?cafile={ca}/right.pem", Unavailable, "TLS"),
        ("amqp://{login}@{tls}/", Unavailable, "cannot reach"),
        ("amqp://{login}x@{plain}/", AccessRefused, "refused the login"),
        ("amqp://{login}@{plain}/other", AccessRefused, "refused the vhost"),
    ):
        with pytest.raises(error, match=text) as raised:
            await Rabbit(parse_urls(url.format(login=LOGIN, **secure))).session("test").connect()
        publisher = Publisher("shop", url.format(login=LOGIN, **secure), timeout=2)
        with pytest.raises(error, match=text) as blocking:
            publisher.publish_sync("emails", 1)
        shown = f"{raised.getrepr(style='short')} {blocking.getrepr(style='short')} {caplog.text}"
        for secret in (PASSWORD, LOGIN[4:]):
            assert secret not in shown


async def test_a_refused_login_does_not_wait_for_the_deadline(url):
    with pytest.raises(AccessRefused):
        await Publisher("shop", url.replace(":guest", ":wrong"), timeout=600).publish("emails", 1)


async def test_a_refusal_closes_one_channel_and_never_the_connection(client, url):
    client.declare_queue("inbox")
    got = []
    async with Rabbit(parse_urls(url)).session("test") as session:
        subscription = await session.subscribe("inbox", got.extend)
        await subscription.set_prefetch(5)
        refusals = [session.declare(Queue("inbox", {"x-max-length": 1})) for _ in range(40)]
        results = await asyncio.gather(*refusals, return_exceptions=True)
        assert {(type(result), result.code) for result in results} == {(Rejected, 406)}
        client.publish("", "inbox", b"still here")
        await soon(lambda: got)
        assert (session.reconnects, subscription.ended.done()) == (0, False)


async def test_a_connection_that_carries_only_messages_is_not_taken_for_dead(client, url):
    client.declare_queue("inbox")
    got = []
    # With this heartbeat, aiormq gives up after 6 s in which it has seen no frame.
    async with Rabbit(parse_urls(f"{url}?heartbeat=1")).session("test") as session:
        subscription = await session.subscribe("inbox", got.extend)
        await subscription.set_prefetch(1000)
        for _ in range(160):
            await asyncio.to_thread(client.publish, "", "inbox")
            await asyncio.sleep(0.05)
        await soon(lambda: len(got) == 160 or subscription.ended.done())
        assert not subscription.ended.done()


async def test_acks_written_just_before_a_close_are_not_dropped(client, url):
    client.declare_queue("inbox", {"x-queue-type": "quorum"})
    client.publish_many("", "inbox", range(500))
    got = []
    async with Rabbit(parse_urls(url)).session("test") as session:
        subscription = await session.subscribe("inbox", got.extend)
        await subscription.set_prefetch(500)
        await soon(lambda: len(got) == 500)
        await subscription.set_prefetch(0)
        for delivery in got[1:]:
            subscription.ack(delivery.tag)
        await subscription.close()
    assert await soon(lambda: client.count("inbox")) == 1


async def test_connecting_needs_none_of_the_threads_that_handlers_may_fill(secure):
    loop, done = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    loop.run_in_executor(None, done.wait)
    url = "amqps://{login}@{tls}/?cafile={ca}/right.pem".format(login=LOGIN, **secure)
    try:
        async with Rabbit(parse_urls(url)).session("test") as session:
            assert await session.has_exchange("amq.topic")
    finally:
        done.set()


@pytest.mark.parametrize(
    "url", ["amqp://{login}@{plain}/", "amqps://{login}@{tls}/?cafile={ca}/right.pem"]
)
async def test_a_session_that_gathers_reads_on_after_each_lot(secure, url):
    broker, got = Rabbit(parse_urls(url.format(login=LOGIN, **secure))), []
    sender = broker.sender("test")
    async with broker.session("test", gathers=True) as session:
        await session.declare(Queue("trickle", {}))
        subscription = await session.subscribe("trickle", got.extend)
        await subscription.set_prefetch(DEEP)
        for count in range(1, 4):
            await sender.send("", "trickle", NO_PROPERTIES, b"%d" % count)
            await soon(lambda count=count: len(got) == count)
            subscription.ack(got[-1].tag)
        await subscription.close()
    await sender.close()
    assert [each.body for each in got] == [b"1", b"2", b"3"]
