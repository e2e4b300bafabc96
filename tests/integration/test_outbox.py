"""The outbox and its relay, on PostgreSQL and on SQLite."""

import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress

import pytest
import sqlalchemy as sa
from pamqp.commands import Basic, Exchange
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.support import Client, eventually, fields
from tests.support.embedded import Runs, running, shop
from tests.support.nodes import crash, memory_alarm
from tests.support.probes import Probe
from tests.support.proxy import Proxy
from twopool import Config, ConfigError, OutcomeUnknown, Publisher, Unavailable, Unroutable
from twopool.broker.blocking_sender import BlockingSender
from twopool.config import parse_urls
from twopool.devbroker.node import throwaway_node
from twopool.outbox import Outbox
from twopool.outbox.relay import Relay
from twopool.testing import Harness

MODULE = """
    import logging.config
    from sqlalchemy import MetaData
    from twopool.outbox import Outbox

    logging.config.dictConfig({"version": 1})  # it turns off the loggers that exist
    outbox = Outbox(MetaData())
"""
QUORUM = {"x-queue-type": "quorum"}
ORDERED = Config(namespace="shop", routes={"sms": {"order": {"key": "json:k"}}})

metadata = sa.MetaData()
outbox = Outbox(metadata)
on_postgres = pytest.mark.parametrize("engine", ["postgresql"], indirect=True)


@pytest.fixture(params=["postgresql", "sqlite"])
def engine(request, tmp_path, monkeypatch, write):
    """An empty outbox, and what `twopool relay store` needs to find it."""
    write("store.py", MODULE)
    write("twopool.toml", 'namespace = "shop"\n[routes.emails]')
    is_postgres = request.param == "postgresql"
    with request.getfixturevalue("postgres").database() if is_postgres else nullcontext() as url:
        url = url.replace("://", "+psycopg://") if url else f"sqlite:///{tmp_path}/shop.db"
        monkeypatch.setenv("TWOPOOL_OUTBOX_URL", url)
        made = sa.create_engine(url, poolclass=sa.NullPool)
        metadata.create_all(made)
        yield made


@pytest.fixture
def inbox(client):
    client.call(Exchange.Declare(exchange="shop", durable=True))
    client.declare_queue("inbox", QUORUM, bind=("shop", "emails"))
    return lambda: [message.json for message in client.take("inbox")]


def commit(engine, route, items, **options):
    with engine.begin() as connection:
        return outbox.publish_many(connection, route, items, **options)


def states(engine):
    with engine.connect() as connection:
        return list(connection.scalars(sa.select(outbox.table.c.state).order_by("id")))


def relay_until(engine, url, is_done, config=None):
    """A relay in this thread, which is quicker to start than the command."""
    with closing(BlockingSender(parse_urls(url), "test", 30, resend_nacked=False)) as sender:
        deadline = time.monotonic() + 60

        def run(table):
            relay = Relay(table, sender, config or shop(emails={}).config, poll=0.01)
            relay.run(lambda: is_done() or time.monotonic() > deadline)

        outbox.lend(engine.url.render_as_string(hide_password=False), run)
    assert is_done()


def drain(engine, url):
    relay_until(engine, url, lambda: not states(engine))


def test_a_message_is_published_if_and_only_if_its_transaction_commits(engine, inbox, url):
    with Session(engine) as session:
        outbox.publish(session, "emails", "rolled back")
        session.rollback()
        outbox.publish(session, "emails", "first")
        with suppress(KeyError), session.begin_nested():
            outbox.publish(session, "emails", "undone")
            raise KeyError
        with session.begin_nested():
            outbox.publish(session, "emails", "nested")
        assert outbox.publish_many(session, "emails", []) == 0
        session.commit()
        outbox.publish(session, "emails", "never committed")
    drain(engine, url)
    assert inbox() == ["first", "nested"]


async def test_async_sessions_write_and_a_relay_reads_through_an_async_driver(engine, inbox, spawn):
    driver = {"postgresql": "asyncpg", "sqlite": "aiosqlite"}[engine.name]
    url = engine.url.set(drivername=f"{engine.name}+{driver}")
    async with AsyncSession(create_async_engine(url, poolclass=sa.NullPool)) as session:
        await outbox.publish(session, "emails", "rolled back")
        await session.rollback()
        assert await outbox.publish(session, "emails", 1, message_id="m1") == "m1"
        assert await outbox.publish_many(session, "emails", [2, 3]) == 2
        await outbox.publish(session, "emials", 4)
        await session.commit()
    env = {"TWOPOOL_OUTBOX_URL": url.render_as_string(hide_password=False)}
    relay = spawn("relay", "store", env=env)
    eventually(lambda: states(engine) == ["blocked"] or not relay.alive)
    assert (inbox(), relay.stop()) == ([1, 2, 3], 0)


async def test_every_option_reaches_the_handler(engine, url):
    app = shop(emails={})
    runs, began = Runs(app, "emails"), time.time()
    headers = {"pi": 3.141592653589793, "big": "x" * 125_000}
    options = {"key": "k", "group": "g", "correlation_id": "c", "type": "t", "message_id": "\0"}
    async with running(app):
        with engine.begin() as connection:
            outbox.publish(connection, "emails", b"\xff\0", headers=headers, **options)
            outbox.publish(connection, "emails", b"bulk", pool="secondary", headers=headers)
            outbox.publish(connection, "emails", b"later", delay=1, expires=600)
        drain(engine, url)
        by_body = {run.body: run for run in await runs.reach(3)}
    first, bulk, later = by_body[b"\xff\0"], by_body[b"bulk"], by_body[b"later"]
    assert (first.key, first.group, first.message_id) == ("k", "g", "\0")
    assert (first.properties["correlation_id"], first.properties["type"]) == ("c", "t")
    assert first.headers.items() >= headers.items() <= bulk.headers.items()
    assert [run.pool for run in (first, bulk, later)] == ["primary", "secondary", "secondary"]
    assert {(run.exchange, run.routing_key) for run in runs} == {("shop", "emails")}
    assert later.at >= began + 1
    assert later.envelope.headers.expires == pytest.approx((began + 600) * 1000, abs=60_000)


async def test_a_flood_of_scheduled_rows_waits_as_bulk(engine, client, url):
    app = shop(emails={})
    Runs(app, "emails")
    async with running(app):
        commit(engine, "emails", range(1000), delay=30)
        drain(engine, url)
    assert client.count("shop.delay.07.bulk") > client.count("shop.delay.07")


@on_postgres
def test_a_transaction_that_commits_late_is_not_skipped(engine, inbox, url):
    with engine.begin() as slow:
        outbox.publish(slow, "emails", "slow")
        commit(engine, "emails", ["quick"])
        drain(engine, url)
        assert inbox() == ["quick"]
    drain(engine, url)
    assert inbox() == ["slow"]


@on_postgres
def test_a_relay_that_freezes_loses_its_turn(engine, inbox, url, monkeypatch):
    def freeze(table):
        with monkeypatch.context() as patch, pytest.raises(sa.exc.DBAPIError):  # noqa: PT012
            patch.setattr("twopool.outbox.table._FROZEN_AFTER", "1s")
            with table.turn() as is_mine:
                assert is_mine
                patch.undo()
                drain(engine, url)

    commit(engine, "emails", [1])
    outbox.lend(engine.url.render_as_string(hide_password=False), freeze)
    assert inbox() == [1]


def test_rows_that_the_broker_refuses_are_set_aside_and_block_no_other(
    engine, inbox, client, spawn, free_port
):
    commit(engine, "emails", ["refused"], headers={"CC": 1})
    commit(engine, "sms", [1, 2])
    commit(engine, "later", [1], delay=60)
    commit(engine, "emails", ["fine"])
    relay, probe = spawn("relay", "store:outbox", "--http", free_port), Probe(free_port)
    eventually(lambda: states(engine) == ["refused", "blocked", "behind", "blocked"])
    assert inbox() == ["fine"]
    relay.wait_for("set row 1 aside: PRECONDITION_FAILED")
    relay.wait_for("has no queue for 'sms'")
    eventually(lambda: probe.sum("outbox_rows") == 4)
    assert probe.sum("outbox_rows", state="refused") == probe.sum("outbox_published_total") == 1
    assert 0 < probe.sum("outbox_oldest_seconds", state="behind") < 600
    assert probe.ready

    commit(engine, "sms", [3])
    client.declare_queue("sms", QUORUM, bind=("shop", "sms"))
    commit(engine, "sms", [4])
    eventually(lambda: states(engine) == ["refused", "blocked"])
    assert [message.json for message in client.take("sms")] == [1, 2, 3, 4]


def test_deleting_a_blocked_row_frees_those_behind_it(engine, inbox, client, url, caplog):
    commit(engine, "sms", [1, 2, 3])
    relay_until(engine, url, lambda: "blocked" in states(engine))
    assert [r.levelno for r in caplog.records if r.name == "twopool.relay"] == [logging.WARNING]
    with engine.begin() as connection:
        connection.execute(outbox.table.delete().filter_by(state="blocked"))
    client.declare_queue("sms", QUORUM, bind=("shop", "sms"))
    drain(engine, url)
    assert [message.json for message in client.take("sms")] == [2, 3]


@pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
def test_a_full_queue_that_takes_a_later_message_does_not_reorder_a_key(engine, inbox, client, url):
    client.declare_queue(
        "small", {"x-max-length-bytes": 100, "x-overflow": "reject-publish"}, bind=("shop", "sms")
    )
    commit(engine, "sms", [{"k": "a", "text": "x" * 200}, {"k": "a"}, {"k": "b"}])
    commit(engine, "emails", ["other route"])
    relay_until(engine, url, lambda: states(engine) == ["blocked", "behind"], ORDERED)
    assert [message.json for message in client.take("small")] == [{"k": "b"}]
    assert inbox() == ["other route"]


def test_several_relays_keep_the_order_and_send_nothing_twice(engine, inbox, url):
    commit(engine, "emails", range(3000))
    is_over = []
    with ThreadPoolExecutor(3) as threads:
        relays = [threads.submit(relay_until, engine, url, lambda: is_over) for _ in range(3)]
        try:
            for number in range(3000, 3030):
                commit(engine, "emails", [number])
            eventually(lambda: not states(engine))
        finally:
            is_over.append(True)
    assert [relay.result() for relay in relays] == [None] * 3
    assert inbox() == list(range(3030))


@pytest.mark.parametrize(
    ("frame", "to_broker"), [(Basic.Publish, True), (Basic.Ack, False)], ids=["publish", "confirm"]
)
def test_a_killed_relay_loses_nothing_and_a_repeat_has_the_same_id(
    engine, inbox, client, url, spawn, frame, to_broker
):
    commit(engine, "emails", range(50))
    with Proxy(url) as proxy:
        sprung = proxy.trap(frame, to_broker=to_broker, cut=False)
        relay = spawn("relay", "store", "--url", proxy.url)
        eventually(sprung.is_set)
        relay.signal(signal.SIGSTOP)
        commit(engine, "emails", [50])  # the caller waits for neither relay nor broker
        relay.kill()
    drain(engine, url)
    sent = [(m.json, fields(m.properties)["message_id"]) for m in client.take("inbox")]
    assert [number for number, _ in dict.fromkeys(sent)] == list(range(51))
    assert (len(sent) > 51) == (frame is Basic.Ack)


@on_postgres
def test_a_relay_outlasts_the_loss_of_its_broker_and_of_its_database(
    engine, inbox, url, spawn, postgres, free_port
):
    probe = Probe(free_port)
    with Proxy(url) as proxy:
        proxy.refusing = True
        relay = spawn("relay", "store", "--url", proxy.url, "--http", free_port)
        commit(engine, "emails", [1, 2])
        relay.wait_for("the broker failed")
        assert (probe.ready, probe.live, states(engine)) == (False, True, ["ready"] * 2)
        others = f"pg_stat_activity WHERE datname = '{engine.url.database}'"
        assert postgres.run(f"SELECT pg_terminate_backend(pid) FROM {others}")
        proxy.refusing = False
        relay.wait_for("the database is back")
        eventually(lambda: not states(engine) and probe.ready)
        assert relay.stop() == 0
    assert inbox() in ([1, 2], [1, 2, 1, 2])
    assert "Traceback" not in relay.output


@on_postgres
def test_an_alarm_and_a_killed_broker_lose_nothing(engine, spawn):
    with throwaway_node() as node:
        with Client(node.url) as client:
            client.call(Exchange.Declare(exchange="shop", durable=True))
            for queue in ("emails", "other"):
                client.declare_queue(queue, QUORUM, bind=("shop", queue))
        relay = spawn("relay", "store", "--url", node.url)
        publisher = Publisher("shop", node.url, timeout=2)
        with memory_alarm(node):
            commit(engine, "emails", range(6000))
            for error in (OutcomeUnknown, Unavailable):  # the broker tells only after a first try
                with pytest.raises(error, match="blocks publishing"):
                    publisher.publish_sync("other", 1)
            relay.wait_for("blocks publishing")
        eventually(lambda: len(states(engine)) < 6000)
        crash(node)
        commit(engine, "emails", range(6000, 6100))
        node.start()
        eventually(lambda: not states(engine))
        publisher.publish_sync("other", 1)
        with Client(node.url) as client:
            sent = [(m.json, fields(m.properties)["message_id"]) for m in client.take("emails")]
    assert [number for number, _ in dict.fromkeys(sent)] == list(range(6100))


@pytest.mark.parametrize(
    ("url", "status", "text"),
    [
        ("", 2, "set TWOPOOL_OUTBOX_URL"),
        ("postgres://ann:secret@127.0.0.1:{port}/x", 2, "should look like postgresql+psycopg://"),
        ("postgresql+asyncpg://ann:secret@127.0.0.1:{port}/x", 1, "cannot read the outbox"),
        ("sqlite:///empty.db", 1, "no such table: twopool_outbox"),
    ],
)
def test_a_wrong_database_is_one_line_with_no_password(cli, write, free_port, url, status, text):
    write("store.py", MODULE.replace("MetaData())", "MetaData(), 'shop')"))
    env = {"TWOPOOL_OUTBOX_URL": url.format(port=free_port)}
    done = cli("relay", "store", "--url", f"amqp://127.0.0.1:{free_port}", env=env)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, text in line, "secret" in line) == (status, True, False)


@pytest.mark.parametrize("engine", ["sqlite"], indirect=True)
def test_a_test_hands_rows_to_the_harness(engine):
    app = shop(emails={})
    app.handler("emails")(lambda message: None)
    with Session(engine) as session:
        with pytest.raises(ConfigError, match="needs an open Harness"):
            outbox.flush(session)
        with Harness(app) as harness:
            harness.advance("1h")
            outbox.publish(session, "emails", 1, delay=60)
            outbox.flush(session)
            harness.drain()
            assert [run.at for run in harness.runs] == [3660]
            outbox.publish(session, "emials", 1)
            with pytest.raises(Unroutable):
                outbox.flush(session)
