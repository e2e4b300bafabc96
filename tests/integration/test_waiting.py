"""`twopool waiting`."""

import asyncio
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pamqp.commands import Basic, Queue

from tests.integration.operating import declare, twopool
from tests.support import Client, eventually, soon
from tests.support.embedded import Runs, parked, running
from tests.support.operator import operator
from twopool import App, Park, Retry, Unavailable
from twopool.broker import held
from twopool.broker.rabbit import Rabbit
from twopool.config import parse_urls
from twopool.headers import level_header
from twopool.operate.messages.selection import Selection
from twopool.operate.messages.summary import Tally
from twopool.operate.pauses import pause, resume
from twopool.operate.waiting.ladder import Waiting
from twopool.policy import ladder
from twopool.reading import scan

SECONDARY = "shop.orders.secondary"
LOOKS = "shop.fleet:looks"
HOURS = 16  # the level whose TTL is 2h16m
LEVEL = f"shop.delay.{HOURS}"


@pytest.fixture(autouse=True)
def _declared(write, client):
    write("twopool.toml", 'namespace = "shop"\nroutes = { orders = {}, audit = {} }')
    declare(ladder=True)


@pytest.fixture
def wait(client):
    """`ago` only backdates the headers, as if the messages had entered the ladder earlier."""

    def wait(bodies, levels=(HOURS,), route="orders", ago=0, headers=None, priority=None, **notes):
        now = int(time.time() * 1000) - ago
        notes |= {"due": now + sum(map(ladder.ttl_ms, levels))}
        notes |= {"last-failed" if "error" in notes else "sent": now}
        sent = {f"twopool-{name}": value for name, value in notes.items()} | (headers or {})
        sent |= {level_header(level): 1 for level in levels}
        first = f"shop.delay.{levels[0]:02}"
        client.publish_many(first, route, bodies, headers=sent, priority=priority)
        return notes["due"] / 1000

    return wait


def ask(*arguments):
    done = twopool("waiting", *arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def in_order(url, queue=LEVEL):
    """The bodies as the queue would deliver them now, which is the order that they expire in."""
    bodies = []

    async def note(deliveries):
        bodies.extend(int(delivery.body) for delivery in deliveries)

    async def read():
        async with Rabbit(parse_urls(url)).session("test") as session:
            await scan.Scan(session, None, queue).run(note)

    asyncio.run(read())
    return bodies


def test_list_counts_by_route_error_and_group_with_the_due_times(wait):
    wait([1, 2], error="SMTP is down", group="acme", attempts=3)
    wait([3], (HOURS + 1,), error="SMTP is down", group="acme")
    wait([4], (HOURS, 3), error="SMTP is down", group="zeta")
    wait([5], route="audit")
    wait([6], route="removed")

    rows = [line.split() for line in twopool("waiting", "list", "orders").stdout.splitlines()]
    assert rows[0] == ["Count", "Reason", "Group", "Next", "Last", "Error"]
    assert rows[1] == ["3", "retry", "acme", "in", "2h16m", "in", "4h33m", "SMTP", "is", "down"]
    everything = ask("list")
    assert everything["total"] == 6
    assert {(g["route"], g["reason"], g["group"], g["count"]) for g in everything["groups"]} == {
        ("orders", "retry", "acme", 3),
        ("orders", "retry", "zeta", 1),
        ("audit", "scheduled", None, 1),
        ("removed", "scheduled", None, 1),
    }
    assert [g["count"] for g in ask("list", "--by", "error")["groups"]] == [4, 2]
    assert ask("list", "orders", "--due-within", "3h")["total"] == 3
    shown = ask("show", "--group", "zeta")
    assert (shown["body"], shown["route"], shown["reason"]) == ("4", "orders", "retry")


@pytest.mark.parametrize(
    "command",
    [("list",), ("show",), ("list", "--limit", 3), ("run", "audit"), ("purge", "audit", "--yes")],
    ids=str,
)
def test_no_command_changes_the_order_in_which_the_rest_expire(wait, url, monkeypatch, command):
    monkeypatch.setattr(scan, "LARGEST_PAGE", 50)
    monkeypatch.setattr(held, "CROWDED", 300)
    for first in range(0, 1500, 100):
        wait(range(first, first + 100))
        wait([-1] * 10, route="audit")
    ask(*command)
    ask(*command)
    assert [body for body in in_order(url) if body >= 0] == list(range(1500))


def test_a_look_puts_in_order_what_priorities_or_a_dead_reader_mixed(wait, url, client):
    for number in range(60):
        wait([number], ago=(60 - number) * 1000, priority=number % 3 * 4)
    assert ask("list")["total"] == 60
    with Client(url) as dying:
        dying.call(Basic.Qos(prefetch_count=10))
        dying.call(Basic.Consume(queue=LEVEL))
        eventually(lambda: client.count(LEVEL) == 50)
    eventually(lambda: client.count(LEVEL) == 60)
    assert [message.json for message in client.peek(LEVEL)][:1] == [10]

    assert ask("list")["total"] == 60
    assert in_order(url) == list(range(60))


async def test_a_worker_restores_the_order_after_a_look_lost_its_connection(wait, url, client):
    for number in range(40):
        wait([number], ago=(40 - number) * 1000)
    await asyncio.to_thread(ask, "list")
    await soon(lambda: not client.consumers(LOOKS))
    assert client.count(LOOKS) == 0

    app = App()
    Runs(app, "orders")
    async with operator(app) as live:
        socket = (await live.session.connection()).transport
        with pytest.raises(Unavailable):
            await Waiting(live, Selection()).look(lambda _: socket.abort("killed"))
    await soon(lambda: (client.count(LEVEL), client.count(LOOKS)) == (40, 1))
    assert (await asyncio.to_thread(in_order, url))[0] == scan.FIRST_PAGE

    async with running(app, routes=["orders"]):
        await soon(lambda: client.count(LOOKS) == 0)
        await soon(lambda: client.consumers(LOOKS) == 0)
    assert await asyncio.to_thread(in_order, url) == list(range(40))


async def test_a_stopped_groups_messages_are_listed_and_purged_and_become_no_suspects(
    write, url, client
):
    write("twopool.toml", 'namespace = "shop"\nroutes.hooks.group = { key = "json:customer" }')
    app, stopped = App(), "shop.hooks:stopped.secondary"
    runs = Runs(app, "hooks")
    async with running(app), operator(app) as live:
        for group in ("c7", "c8", "c9"):
            await pause(live, "hooks", group=group)
    async with running(app) as worker, operator(app) as live:
        await app.publish_many("hooks", [{"customer": f"c{7 + n % 3}"} for n in range(9)])
        await soon(lambda: client.count(stopped) == 9)

        rows = (await asyncio.to_thread(ask, "list"))["groups"]
        assert {(r["route"], r["reason"], r["group"], r["count"]) for r in rows} == {
            ("hooks", "stopped", f"c{number}", 3) for number in (7, 8, 9)
        }
        shown = await asyncio.to_thread(ask, "show", "--reason", "stopped", "--group", "c8")
        assert (shown["route"], json.loads(shown["body"])) == ("hooks", {"customer": "c8"})
        for line, answer in [
            ("run", {"run": 0}),
            ("purge --reason retry --yes", {"purged": 0}),
            ("purge hooks --group c8 --yes", {"purged": 3}),
        ]:
            assert await asyncio.to_thread(ask, *line.split()) == answer

        with Client(url) as reader:  # a look that is going on when the group is resumed
            reader.call(Basic.Consume(queue=stopped))
            await soon(lambda: client.count(stopped) == 0)
            await resume(live, "hooks", group="c9")
            await asyncio.sleep(0.5)  # if the worker is slower than this, less is tested
        await runs.reach(3)
        assert not any(pool.meter.outcomes["suspected"] for pool in worker.pools)
    assert [(run.group, run.attempt) for run in runs] == [("c9", 1)] * 3


def test_it_says_how_many_wait_for_a_turn_beyond_its_reach(write, client):
    write("twopool.toml", 'namespace = "shop"\nroutes.hooks.group = {}')
    declare()
    client.publish_many("shop", "hooks:overflow-3", [1, 2])
    told = twopool("waiting", "purge", "hooks", "--yes").stderr
    assert "not included: 2 message(s) of route hooks" in told


async def test_one_that_was_looked_at_runs_when_due_and_is_no_suspect(wait, client):
    app, runs = App(), []

    @app.handler("orders")
    async def handle(message):
        runs.append((time.time(), message.attempt, message.redelivered, message.pool))

    async with running(app, routes=["orders"]):
        due = wait([1], (5,), error="boom", attempts=2)
        for _ in range(3):
            await asyncio.to_thread(ask, "list")
        await soon(lambda: runs)
    [(ran, *how)] = runs
    assert (ran >= due, how) == (True, [3, False, "secondary"])


def test_a_look_leaves_no_count_of_deliveries_for_the_next_queue(wait, client):
    wait([1], (4,))
    for _ in range(3):
        ask("list")
    eventually(lambda: client.count(SECONDARY))
    client.peek(SECONDARY)
    eventually(lambda: client.count(SECONDARY))
    [message] = client.take(SECONDARY)
    assert (message.header("x-delivery-count") or 0) <= 1


def test_one_that_falls_to_a_lower_level_during_a_look_is_counted_once(wait, client, monkeypatch):
    """The test makes them fall, since a TTL could run out before a slow look gets to them."""
    run, now, found = scan.Scan.run, int(time.time() * 1000), []
    times = {"twopool-sent": now, "twopool-due": now + 1000}

    async def then_fall(self, visit):
        await run(self, visit)
        found.append(self.found)
        if self.found and client.call(Queue.Purge(queue=LEVEL)).message_count:
            wait([1, 1, 2], (HOURS - 1,), headers=times)

    monkeypatch.setattr(scan.Scan, "run", then_fall)
    wait([1, 1, 2], (HOURS, HOURS - 1), headers=times)
    assert (ask("list")["total"], sum(found)) == (3, 6)


def test_run_keeps_attempts_and_headers_and_leaves_the_rest(wait, client):
    notes = {"error": "boom", "attempts": 7, "key": "k", "expires": 2**42}
    wait([{"customer": "c9"}, {"customer": "c1"}], (HOURS, 2), group="g", **notes)
    wait([{"customer": "c9"}], route="audit")
    wait([{"customer": "c9"}], route="removed")

    assert ask("run", "orders", "--where", "json:customer=c9") == {"run": 1}
    [message] = client.take(SECONDARY)
    assert {name: message.header(f"twopool-{name}") for name in notes} == notes
    assert (message.header("twopool-group"), message.header(level_header(2))) == ("g", None)
    assert message.header("twopool-due") <= time.time() * 1000
    assert ask("run") == {"run": 2}
    assert [group["route"] for group in ask("list")["groups"]] == ["removed"]


async def test_a_retry_keeps_its_origin_and_first_failure_through_a_look_and_a_run(client):
    app, seen = App(), []

    @app.handler("orders")
    async def handle(message):
        seen.append((message.data, message.exchange, message.routing_key))
        raise Retry(after=3600) if message.attempt < 3 else Park("no")

    def about(command):
        return [ask(command, "--where", f"json:n={n}") for n in range(len(origins))]

    client.call(Queue.Bind(0, "shop.orders.primary", "amq.topic", "order.*"))
    origins = [("shop", "orders"), ("amq.topic", "order.paid")] * 3
    for n, origin in enumerate(origins):
        client.publish(*origin, {"n": n})
    looks = []
    async with running(app, routes=["orders"]):
        for _ in range(2):
            await soon(lambda: client.count("shop.delay.14") == len(origins))
            looks.append(await asyncio.to_thread(about, "show"))
            assert await asyncio.to_thread(ask, "run") == {"run": len(origins)}
        last = await parked(client, "orders", len(origins))

    expected = [({"n": n}, *origin) for n, origin in enumerate(origins)]
    assert sorted(seen, key=str) == sorted(expected * 3, key=str)
    for origin, first, second in zip(origins, *looks, strict=True):
        assert {(each["exchange"], each["routing_key"]) for each in (first, second)} == {origin}
        assert first["first_failed"] == first["last_failed"] == second["first_failed"]
    named = [(each.header("twopool-exchange"), each.header("twopool-routing-key")) for each in last]
    assert sorted(named) == sorted(origins)


async def test_one_that_fails_again_at_once_is_run_once(wait, client, monkeypatch):
    app, attempts, run = App(), [], scan.Scan.run

    @app.handler("orders")
    async def handle(message):
        attempts.append(message.attempt)
        raise Retry(after=ladder.ttl_ms(10) / 1000)

    async def slowly(self, visit):
        await run(self, visit)
        if self.removed:
            await soon(lambda: client.count("shop.delay.10") == 20)

    monkeypatch.setattr(scan.Scan, "run", slowly)
    wait(range(20), error="boom", attempts=4)
    async with running(app, routes=["orders"]):
        assert await asyncio.to_thread(ask, "run", "orders") == {"run": 20}
    assert (attempts, client.count("shop.delay.10")) == ([5] * 20, 20)


def test_looking_needs_only_read_and_acting_the_exchange_too(wait, node, url, client):
    wait([1])
    client.publish("shop", "orders.parked", 2)
    name = f"{client.vhost}-operator"
    node.api("PUT", "users", name, body={"password": "pw", "tags": ""})
    as_operator = ("--json", "--url", url.replace("guest:guest", f"{name}:pw"))
    for write, commands in (("^$", ("list", "list")), ("^shop$", ("run", "replay"))):
        rights = {"configure": "^$", "write": write, "read": r"^shop\.(delay\..*|.*\.parked)$"}
        node.api("PUT", "permissions", client.vhost, name, body=rights)
        for kind, command in zip(("waiting", "parked"), commands, strict=True):
            assert 1 in json.loads(twopool(kind, command, *as_operator).stdout).values()
    node.api("DELETE", "users", name)
    assert [message.json for message in client.take(SECONDARY)] == [1, 2]


def test_purge_asks_first(wait, client):
    wait(range(3))
    assert twopool("waiting", "purge", "orders", input="y\n").exit_code == 2
    assert client.count(LEVEL) == 3
    assert ask("purge", "orders", "--limit", 2, "--yes") == {"purged": 2}
    assert client.count(LEVEL) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_run_that_is_killed_loses_nothing(wait, url, client, spawn, how):
    wait(range(3000))
    client.delete_queue(SECONDARY)
    full_at_100 = {"x-max-length": 100, "x-overflow": "reject-publish"}
    client.declare_queue(SECONDARY, full_at_100, bind=("shop", "orders.secondary"))

    command = spawn("waiting", "run")
    eventually(lambda: client.count(SECONDARY) == 100)
    command.signal(how)
    moved = []
    eventually(lambda: moved.extend(m.json for m in client.take(SECONDARY)) or not command.alive)
    moved += [message.json for message in client.take(SECONDARY)]
    left = in_order(url)
    assert {*moved, *left} == set(range(3000))
    if how != signal.SIGKILL:
        assert (len(moved) + len(left), left) == (3000, sorted(left))


def test_a_look_that_fails_still_puts_everything_back_in_order(wait, url, monkeypatch):
    wait(range(500))
    ask("list")
    monkeypatch.setattr(Tally, "add", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ask("list")
    assert in_order(url) == list(range(500))


def test_a_look_counts_what_a_late_reader_held_for_a_moment(wait, url, client, monkeypatch):
    wait(range(100))
    add, late = Tally.add, []

    def add_with_company(*arguments):
        if not late:
            late.append(Client(url))
            late[0].call(Basic.Get(queue=LEVEL))
            threading.Timer(0.5, late[0].close).start()
        add(*arguments)

    monkeypatch.setattr(Tally, "add", add_with_company)
    assert ask("list")["total"] == 100


def test_operators_look_at_once(wait, url, cli):
    """Two that begin together may swap messages, but only those that are due together."""
    for block in range(10):
        wait(range(200 * block, 200 * (block + 1)), ago=(10 - block) * 1000)
    with ThreadPoolExecutor() as threads:
        looks = list(threads.map(lambda _: cli("waiting", "list", "--json"), range(3)))
    assert [json.loads(look.stdout)["total"] for look in looks] == [2000] * 3
    left = in_order(url)
    assert sorted(left) == list(range(2000))
    assert left == sorted(left, key=lambda number: number // 200)
