"""`twopool parked`."""

import asyncio
import base64
import gzip
import json
import os
import pty
import subprocess
import time
from contextlib import nullcontext

import pytest
from pamqp.commands import Basic

from tests.integration.operating import declare, twopool
from tests.support import eventually, fields, header_entries, odd_properties, soon
from tests.support.commands import TWOPOOL
from tests.support.embedded import running
from twopool import App, Park
from twopool.broker import inbox
from twopool.errors import TwopoolError
from twopool.operate.messages import summary
from twopool.operate.parked import export_line
from twopool.process_group import process_group
from twopool.reading import scan, turns

PRIMARY, SECONDARY, PARKED = (
    f"shop.orders.{place}" for place in ("primary", "secondary", "parked")
)
HOUR = 3_600_000


@pytest.fixture(autouse=True)
def _declared(write, client):
    write(
        "twopool.toml",
        """
        namespace = "shop"
        defaults = { bind = [{ exchange = "amq.topic", key = "order.*" }] }
        routes = { orders = {}, audit = {} }
        """,
    )
    declare()


@pytest.fixture
def park(client):
    def park(bodies, reason="exhausted", error="boom", age=0, message_id=None, **notes):
        route, own, priority = (notes.pop(name, None) for name in ("route", "headers", "priority"))
        notes |= {"reason": reason, "error": error, "parked": int(time.time() * 1000) - age}
        headers = {f"twopool-{name}": value for name, value in notes.items()}
        sent = {"headers": headers | (own or {}), "message_id": message_id, "priority": priority}
        client.publish_many("shop", f"{route or 'orders'}.parked", bodies, **sent)

    return park


def ask(command, *options):
    done = twopool("parked", command, "orders", "--json", *options)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def numbers(client, queue):
    return sorted(message.json for message in client.take(queue))


def as_sent(raw):
    kept = {k: v for k, v in fields(raw).items() if k not in ("headers", "delivery_mode")}
    return kept, {k: v for k, v in header_entries(raw).items() if not k.startswith(b"twopool-")}


def test_list_groups_by_reason_and_error_and_filters_narrow_it(park):
    park([1, 2], error="SMTP is down", age=3 * HOUR)
    park([3], error="SMTP is down", message_id="m3")
    park([4], reason="rejected", error="no such user", age=HOUR, message_id="m4")

    rows = [line.split() for line in twopool("parked", "list", "orders").stdout.splitlines()]
    assert rows[1][:3] + rows[1][4:] == ["3", "exhausted", "3h", "SMTP", "is", "down"]
    assert rows[2] == ["1", "rejected", "1h", "1h", "no", "such", "user"]
    for options, count in {
        ("--error", "smtp", "--newer-than", "2h"): 1,
        ("--older-than", "30m"): 3,
        ("--id", "m3", "--id", "m4", "--reason", "rejected"): 1,
        ("--older-than", "2020-01-01T00:00Z"): 0,
        ("--limit", "2"): 2,
    }.items():
        assert ask("list", *options)["count"] == count, options


def test_groups_and_fields_choose_and_count_in_all_routes(park):
    park([{"customer": {"id": 7}}, {"customer": {"id": "7"}}, b"\xff"], group="acme")
    park([{"customer": {"id": 8}, "paid": False}], group="zeta", headers={"tenant": "c9", "n": 1})
    park([[1]], route="audit", group="acme", error="other")

    def counted(*options):
        found = json.loads(twopool("parked", "list", "--json", *options).stdout)
        assert found["total"] == sum(group["count"] for group in found["groups"])
        return found

    for options, total in {
        (): 5,
        ("audit",): 1,
        ("--group", "acme"): 4,
        ("--group", "acme", "--group", "zeta", "orders"): 4,
        ("--where", "json:customer.id=7"): 2,
        ("--where", "json:paid=false", "--where", "header:n=1"): 1,
        ("--where", "header:tenant=c9", "--group", "acme"): 0,
    }.items():
        assert counted(*options)["total"] == total, options
    rows = counted("--by", "error,group")["groups"]
    assert [(g["error"], g["group"], g["count"]) for g in rows] == [
        ("boom", "acme", 3),
        ("boom", "zeta", 1),
        ("other", "acme", 1),
    ]
    rows = counted("--by", "json:customer.id")["groups"]
    assert {g["json:customer.id"]: g["count"] for g in rows} == {"7": 2, "8": 1, None: 2}
    assert twopool("parked", "list").stdout.split()[:3] == ["Count", "Route", "Reason"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("purge", "--yes"),
        ("purge", "", "--yes"),
        ("purge", "orders", "--yes", "--where", "json:customer="),
        ("purge", "orders", "--yes", "--where", "customer=7"),
        ("list", "--by", "errors"),
    ],
)
def test_an_unset_variable_or_a_slip_chooses_nothing(park, client, arguments):
    park([1])
    assert twopool("parked", *arguments).exit_code == 2
    assert client.count(PARKED) == 1


def test_a_delayed_retry_policy_never_gives_a_wrong_count(park, client, node, monkeypatch):
    """RabbitMQ 4.3 then hides what a look hands back. An older broker has no such policy."""
    park(range(5))
    definition = {"delayed-retry-type": "all", "delayed-retry-min": 700}
    is_in_force = node.version >= "4.3"
    with nullcontext() if is_in_force else pytest.raises(TwopoolError, match="not recognised"):
        body = {"pattern": "parked$", "definition": definition, "apply-to": "queues"}
        node.api("PUT", "policies", client.vhost, "later", body=body)
    eventually(lambda: client.count(PARKED) == 5)

    assert ask("list")["total"] == 5
    assert len(twopool("parked", "export", "orders").stdout.splitlines()) == 5

    monkeypatch.setenv("TWOPOOL_MANAGEMENT_URL", node.management_url)
    done = twopool("parked", "export", "orders")
    assert (done.exit_code, len(done.stdout.splitlines())) == ((3, 0) if is_in_force else (0, 5))
    assert ("policy later sets delayed-retry-type" in done.stderr) == is_in_force
    assert ("! policy    later" in twopool("declare", "--check").stdout) == is_in_force


def test_looking_thirty_times_consumes_nothing(park, client):
    park(range(50))
    for _ in range(30):
        assert ask("list")["count"] == 50
    assert numbers(client, PARKED) == list(range(50))


def test_a_command_refuses_while_another_consumer_holds_messages(park, client, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", 1)
    park(range(3))
    client.call(Basic.Consume(queue=PARKED))
    done = twopool("parked", "replay", "orders")
    assert (done.exit_code, done.stdout) == (3, "")
    assert "has 1 consumer(s)" in done.stderr


def test_a_command_fails_if_another_consumer_takes_messages_meanwhile(park, client, monkeypatch):
    park(range(34))

    def take_the_rest(_):
        client.take(PARKED)
        return b""

    monkeypatch.setattr(export_line, "write", take_the_rest)
    done = twopool("parked", "export", "orders")
    assert done.exit_code == 3
    assert "another consumer took 18 message(s)" in done.stderr


@pytest.mark.parametrize("command", ["export", "replay"])
def test_large_messages_after_tiny_ones_are_held_within_the_byte_limit(
    park, client, monkeypatch, command
):
    monkeypatch.setattr(inbox, "MOST_BYTES", 300_000)
    park(range(300))
    park([b"x" * 100_000] * 40)
    batches, run = [], scan.Scan.run

    def watched(self, visit):
        return run(
            self, lambda batch: batches.append(sum(len(d.body) for d in batch)) or visit(batch)
        )

    monkeypatch.setattr(scan.Scan, "run", watched)
    assert twopool("parked", command, "orders").exit_code == 0
    assert (sum(batches) > 4_000_000, max(batches) <= 300_000) == (True, True)
    assert client.count(SECONDARY if command == "replay" else PARKED) == 340


def test_groups_are_bounded_when_every_error_differs(park, monkeypatch):
    monkeypatch.setattr(summary, "MOST_ROWS", 3)
    for number in range(10):
        park([number], error=f"no user {number}")
    found = ask("list")["groups"]
    assert [group["count"] for group in found] == [7, 1, 1, 1]
    assert found[0]["error"] == summary.OTHER_ERRORS


def test_escape_codes_and_markup_are_shown_and_not_obeyed(park):
    nasty = "\x1b[2J\x9b31m[red]x[/blue] :smile: \u202e\r"
    park([nasty.encode()], reason=nasty, error=nasty, message_id=nasty)
    for command, times in (("list", 2), ("show", 4)):
        output = twopool("parked", command, "orders", color=True).stdout
        assert output.count(r"\x1b[2J\x9b31m[red]x[/blue] :smile: \u202e\r") == times
        assert output.replace("\n", "").isprintable()


def test_show_prints_a_binary_body_and_fails_when_nothing_matches(park):
    park([b"first"], message_id="a")
    park([b"\xff\x00abc"], message_id="b", attempts=3)

    assert "ff 00 61 62 63" in twopool("parked", "show", "orders", "--id", "b").stdout
    shown = ask("show", "--id", "b")
    assert (base64.b64decode(shown["body_base64"]), shown["attempts"]) == (b"\xff\x00abc", 3)
    assert ask("show", "--id", "a")["body"] == "first"
    assert twopool("parked", "show", "orders", "--id", "c").exit_code == 1


@pytest.mark.parametrize("way_back", ["replay", "export"])
async def test_a_message_comes_back_as_it_was_sent_and_to_its_own_route_only(client, way_back):
    client.declare_queue("foreign", bind=("amq.topic", "order.*"))
    sent = {name.encode(): raw for name, raw in odd_properties().items()}
    sent[gzip.compress(b"{}")] = Basic.Properties(content_encoding="gzip", priority=3).marshal()
    sent[b"crowded"] = Basic.Properties(headers={"wide": "x" * 125_000}).marshal()
    keys = {body: ("order.created", "order.paid")[n % 2] for n, body in enumerate(sent)}
    app, runs = App(), []

    @app.handler("orders")
    async def handle(message):
        if message.pool == "primary":
            raise Park("not yet")
        runs.append(message)

    async with running(app, routes=["orders"]) as worker:
        for body, raw in sent.items():
            client.publish("amq.topic", keys[body], body, raw=raw)
        await soon(lambda: client.count(PARKED) == len(sent))
        assert (await asyncio.to_thread(ask, "list"))["count"] == len(sent)
        shown = await asyncio.to_thread(twopool, "parked", "show", "orders", "--limit", 99)
        assert shown.stdout.count("not yet") == len(sent)
        done = await asyncio.to_thread(twopool, "parked", way_back, "orders")
        if way_back == "export":
            assert client.count(PARKED) == len(sent)
            done = await asyncio.to_thread(twopool, "publish", "orders", input=done.stdout)
        assert done.exit_code == 0, done.stderr
        await soon(lambda: len(runs) == len(sent))
        assert not worker.unready()

    assert {m.body: (m.exchange, m.routing_key, m.attempt) for m in runs} == {
        body: ("amq.topic", key, 1) for body, key in keys.items()
    }
    for message in runs:
        assert as_sent(message.envelope.properties.encode()) == as_sent(sent[message.body])
    assert client.count("foreign") == client.count("shop.audit.primary") == len(sent)
    assert client.count("shop.audit.secondary") == 0


def test_an_export_of_version_one_is_still_read_and_takes_options(client):
    line = {"twopool-export": 1, "body": "edited", "properties_base64": "AIACbTE="}
    options = ("--pool", "primary", "--header", "a=b", "--expires", "2099-01-01T00:00Z")
    assert twopool("publish", "orders", *options, input=json.dumps(line)).exit_code == 0
    [message] = client.take(PRIMARY)
    assert (message.body, fields(message.properties)["message_id"]) == (b"edited", b"\x02m1")
    assert (message.header("a"), message.header("twopool-expires")) == ("b", 4070908800000)


def test_what_the_broker_itself_dead_lettered_is_listed_and_replayed(client):
    client.publish("amq.topic", "order.paid", 1)
    for queue, onward in ((PRIMARY, SECONDARY), (SECONDARY, PARKED)):
        client._read(queue, settle=Basic.Nack(multiple=True, requeue=False))
        eventually(lambda onward=onward: client.count(onward))

    [group] = ask("list", "--newer-than", "1h")["groups"]
    assert group["reason"] == "dead-lettered"
    assert group["error"] == f"the broker moved it from {SECONDARY}: rejected"
    assert ask("replay")["replayed"] == 1
    [message] = client.take(SECONDARY)
    origin = message.header("twopool-exchange"), message.header("twopool-routing-key")
    assert origin == ("amq.topic", "order.paid")


def test_replay_leaves_the_expired_unless_asked(park, client):
    later = int(time.time() * 1000) + HOUR
    park([1], reason="expired", expires=1)
    park([2], expires=2)
    park([3], expires=later)

    assert ask("replay") == {"replayed": 1, "left_expired": 2}
    assert ask("replay", "--expired") == {"replayed": 2, "left_expired": 0}
    deadlines = {m.json: m.header("twopool-expires") for m in client.take(SECONDARY)}
    assert deadlines == {1: None, 2: None, 3: later}


async def test_replay_ends_although_every_message_is_parked_again(park, client):
    park(range(100))
    app, runs = App(), []

    @app.handler("orders")
    async def handle(message):
        runs.append(message.data)
        raise Park("still broken")

    async with running(app, routes=["orders"]):
        assert (await asyncio.to_thread(ask, "replay"))["replayed"] == 100
        await soon(lambda: client.count(PARKED) == 100)
    assert sorted(runs) == list(range(100))


async def test_each_is_replayed_once_although_some_come_back_and_overtake(
    park, client, monkeypatch
):
    """RabbitMQ 4 delivers by priority, so what is parked again gets ahead of the rest."""
    monkeypatch.setattr(scan, "LARGEST_PAGE", 20)
    park(range(500), priority=9)
    park(range(500, 1000))
    app, runs = App(), []

    @app.handler("orders")
    async def handle(message):
        runs.append(message.data)
        if message.data < 500:
            raise Park("still broken")

    async with running(app, routes=["orders"]):
        assert (await asyncio.to_thread(ask, "replay"))["replayed"] == 1000
        await soon(lambda: len(runs) >= 1000 and client.count(PARKED) == 500)
    assert sorted(runs) == list(range(1000))


def test_a_look_misses_none_that_newcomers_overtake(park, monkeypatch):
    park(range(100), priority=0)
    write, newcomers = export_line.write, [range(100, 150)]

    def park_more(message):
        if newcomers:
            park(newcomers.pop(), priority=9, age=-HOUR)
        return write(message)

    monkeypatch.setattr(export_line, "write", park_more)
    lines = twopool("parked", "export", "orders").stdout.splitlines()
    bodies = sorted(int(json.loads(line)["body"]) for line in lines)
    assert [body for body in bodies if body < 100] == list(range(100))


@pytest.mark.parametrize("has_refs", [True, False])
def test_an_edited_export_is_replayed_in_place_of_its_originals(park, client, has_refs):
    park([1, 1, 2, 3], attempts=9, group="acme")
    lines = [json.loads(line) for line in twopool("parked", "export").stdout.splitlines()]
    chosen = [line for line in lines if line["body"] != "3"][1:]
    if has_refs:
        chosen[-1]["body"] = "20"
    else:  # as an earlier release wrote them
        for line in chosen:
            del line["about"]["ref"]
    text = "\ufeff" + "\r\n".join(map(json.dumps, chosen))

    def replay(text):
        return twopool("parked", "replay", "orders", "--from", "-", "--json", input=text)

    spoilt = replay(text + "\n{}")
    assert (spoilt.exit_code, "line 3" in spoilt.stderr, client.count(PARKED)) == (2, True, 4)
    assert json.loads(replay(text).stdout) == {"replayed": 2, "left_expired": 0, "not_found": 0}
    sent = client.take(SECONDARY)
    assert [message.json for message in sent] == [1, 20 if has_refs else 2]
    assert {(m.header("twopool-attempts"), m.header("twopool-group")) for m in sent} == {
        (None, "acme")
    }
    assert json.loads(replay(json.dumps(chosen[-1])).stdout)["not_found"] == 1
    assert numbers(client, PARKED) == [1, 3]


def test_an_export_that_nobody_reads_keeps_no_other_operator_waiting(park):
    park(range(500))
    with process_group([TWOPOOL, "parked", "export"], stdout=subprocess.PIPE) as export:
        export.stdout.read(1)
        assert ask("list")["total"] == 500
        assert export.poll() is None


def test_a_filtered_replay_and_purge_remove_exactly_what_they_chose(park, client):
    for start in range(0, 600, 60):
        for offset, error in enumerate(("stays", "replays", "goes")):
            park(range(start + offset, start + 60, 3), error=error)

    assert ask("replay", "--error", "replays")["replayed"] == 200
    assert ask("purge", "--error", "goes", "--yes") == {"purged": 200}
    assert numbers(client, SECONDARY) == list(range(1, 600, 3))
    assert numbers(client, PARKED) == list(range(0, 600, 3))


def test_a_replay_killed_halfway_loses_none(park, client, spawn):
    park(range(300))
    client.delete_queue(SECONDARY)
    full_at_100 = {"x-max-length": 100, "x-overflow": "reject-publish"}
    client.declare_queue(SECONDARY, full_at_100, bind=("shop", "orders.secondary"))

    replay = spawn("parked", "replay", "orders")
    eventually(lambda: client.count(SECONDARY) == 100)
    assert replay.alive
    replay.kill()
    eventually(lambda: client.count(PARKED) >= 200)
    moved = numbers(client, SECONDARY)
    assert {*moved, *numbers(client, PARKED)} == set(range(300))


def test_a_replay_with_nowhere_to_go_leaves_them_parked(park, client):
    park(range(10))
    client.delete_queue(SECONDARY)
    done = twopool("parked", "replay", "orders")
    assert done.exit_code == 1
    assert "twopool declare" in done.stderr
    assert numbers(client, PARKED) == list(range(10))


@pytest.mark.parametrize(("answer", "left"), [(b"n\n", [1, 2, 3]), (b"y\n", [3])])
def test_purge_asks_and_spares_what_was_parked_meanwhile(park, client, answer, left):
    park([1, 2])
    assert twopool("parked", "purge", "orders", input="y\n").exit_code == 2

    keyboard, terminal = pty.openpty()
    command = [TWOPOOL, "parked", "purge", "orders"]
    with process_group(command, stdin=terminal, stderr=subprocess.PIPE) as purge:
        assert purge.stderr.read(26) == b"Delete 2 parked message(s)"
        park([3])
        os.write(keyboard, answer)
        purge.wait()
    os.close(keyboard)
    os.close(terminal)
    assert numbers(client, PARKED) == left


def test_an_export_into_a_closed_pipe_fails_quietly_and_removes_nothing(park, client):
    park(range(3))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with process_group([TWOPOOL, "parked", "export", "orders"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)
    eventually(lambda: client.count(PARKED) == 3)
