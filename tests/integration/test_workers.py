"""`twopool workers`, and what `twopool status` learns from them."""

import asyncio
import json
import os
import re
import signal
import socket

import pytest

from tests.integration.operating import twopool
from tests.support import eventually, soon
from tests.support.embedded import Runs, running, shop
from tests.support.operator import operator
from tests.support.waiting import PATIENCE
from twopool import ConfigError
from twopool.operate.pauses import pause, resume
from twopool.operate.status import read_status

HANDLERS = """
    import asyncio
    from twopool import App

    app = App()

    @app.handler("emails")
    async def send(message):
        await asyncio.sleep(60)
"""


def test_it_shows_each_worker_and_counts_one_that_is_frozen(write, client, spawn):
    write("twopool.toml", 'namespace = "shop"\nroutes.emails.primary.concurrency = 4')
    write("handlers.py", HANDLERS)
    workers = [spawn("run", "handlers:app", "--grace", "0") for _ in range(2)]
    eventually(lambda: client.consumers("shop.fleet:workers") == 2)
    client.publish("shop", "emails", 1)
    output = eventually(lambda: "1/5" in (text := twopool("workers").stdout) and text)
    assert (output.count("0/5"), output.count("(emails)")) == (1, 1)
    listed = json.loads(twopool("workers", "--json").stdout)["workers"]
    assert {each["pid"] for each in listed} == {worker.pid for worker in workers}

    workers[0].signal(signal.SIGSTOP)
    assert "1 worker(s) are connected, but did not answer" in twopool("status").stdout
    for worker in workers:
        worker.kill()
    eventually(lambda: twopool("workers").stdout == "No worker is running.\n")


async def test_an_open_breaker_shows_though_nothing_waits(client, write):
    write("twopool.toml", 'namespace = "shop"\nroutes.emails = {}')
    app = shop(emails={"breaker": {"failures": 2, "cooldown": "1h"}, "retry": {"first": "5m"}})
    runs = Runs(app, "emails", RuntimeError("down"))
    async with running(app), operator(app) as live:
        await soon(lambda: client.consumers("shop.fleet:workers"))
        client.publish_many("shop", "emails", range(2))
        await runs.reach(2)
        status = await read_status(live, series=True)
        table = (await asyncio.to_thread(twopool, "workers")).stdout
    (warning,), (worker,) = status.warnings, status.workers
    assert warning.startswith("the breaker of route emails is open on 1 of 1 worker(s)")
    assert (warning.route, worker.pid) == ("emails", os.getpid())
    assert worker.series["runs emails primary"] == [2]
    assert table.splitlines()[1].split()[-2:] == ["emails", "-"]


async def test_a_worker_that_is_between_two_consumers_is_not_taken_for_gone(client, monkeypatch):
    app = shop(emails={})
    Runs(app, "emails")
    async with running(app), operator(app) as live:
        await soon(lambda: client.consumers("shop.fleet:workers"))
        count = live.session.count

        async def in_the_gap(queue):
            return (0, 0) if queue == "shop.emails.primary" else await count(queue)

        monkeypatch.setattr(live.session, "count", in_the_gap)
        assert (await read_status(live)).warnings == []


async def lines(live, *wanted):
    """The notes and warnings of a status that has all of these texts."""
    async with asyncio.timeout(PATIENCE):
        while True:
            status = await read_status(live)
            text = "\n".join([*status.notes, *status.warnings])
            if all(each in text for each in wanted):
                return text
            await asyncio.sleep(0.1)


async def test_status_names_the_owner_a_noisy_group_and_a_groups_breaker(client):
    group = {"key": "json:customer", "concurrency": 2, "breaker": {"failures": 1}}
    app = shop(hooks={"group": group, "retry": {"first": "5m"}})

    @app.handler("hooks")
    async def call(message):
        if message.group == "down":
            raise ConnectionError
        await asyncio.sleep(0.2)

    async with running(app), running(app), operator(app) as live:
        await app.publish("hooks", {"customer": "down"})
        await app.publish_many("hooks", [{"customer": "bulk"}] * 500)
        text = await lines(live, "noisy groups: bulk", "breakers for groups: down", "1 stand by")
    assert f"route hooks is owned by {socket.gethostname()}:{os.getpid()}" in text
    assert "no consumer" not in text


async def test_an_ordered_route_shows_its_blocked_key_and_keeps_it_through_a_pause(client):
    app, ran = shop(orders={"order": {"key": "json:order"}, "retry": {"first": "5m"}}), []

    @app.handler("orders")
    async def apply(message):
        ran.append(message.data["step"])
        if message.data["step"] == "fails":
            raise ConnectionError

    async with running(app) as worker, operator(app) as live:
        await app.publish_many("orders", [{"order": 7, "step": s} for s in ("fails", "follows")])
        assert re.search(r"blocked keys: 7 for \d", await lines(live, "blocked keys"))
        with pytest.raises(ConfigError, match="stop and start together"):
            await pause(live, "orders", pool="secondary")
        await pause(live, "orders")
        await soon(lambda: not client.consumers("shop.orders.primary"))
        await app.publish("orders", {"order": 8, "step": "other"})
        assert ((await read_status(live)).warnings, worker.unready(), ran) == ([], [], ["fails"])
        await resume(live, "orders")
        await soon(lambda: len(ran) == 2)
        await lines(live, "blocked keys: 7")
    assert ran == ["fails", "other"]
