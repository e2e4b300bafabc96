"""`twopool pause` and `twopool resume`."""

import asyncio
import json
import time

import pytest

from tests.integration.operating import declare, twopool
from tests.support import soon
from tests.support.embedded import Runs, running, shop
from tests.support.operator import operator
from tests.support.proxy import Proxy
from twopool.errors import Unavailable
from twopool.fleet.records import Records
from twopool.operate.pauses import pause, read_pauses, resume
from twopool.operate.status import read_status
from twopool.worker import health, pausing


def paused(worker):
    series = health.read(worker).series
    return {
        name.removeprefix("paused ")
        for name in series
        if name.startswith("paused ") and series[name] == [1]
    }


BOTH = {"emails primary", "emails secondary"}


async def listening(client, workers):
    await soon(lambda: client.consumers("shop.fleet:workers") == workers)


async def test_a_pause_reaches_running_and_later_workers_and_spends_nothing(client, monkeypatch):
    monkeypatch.setattr(pausing, "COUNT_EVERY", 3600)  # they are told at once, and need not look
    app, gate, seen = shop(emails={"primary": {"concurrency": 1}}, audit={}), asyncio.Event(), []
    audits = Runs(app, "audit")

    @app.handler("emails")
    async def send(message):
        seen.append((message.data, message.attempt))
        await gate.wait()

    async with running(app) as first, running(app) as second, operator(app) as live:
        client.publish_many("shop", "emails", range(50))
        await soon(lambda: len(seen) == 2)
        await listening(client, 2)
        await pause(live, "emails")
        await soon(lambda: paused(first) == paused(second) == BOTH)
        await soon(lambda: client.count("shop.emails.primary") == 48)  # all but the two that run
        gate.set()
        for _ in range(4):  # a message that is handed back again and again is still no suspect
            await pause(live, "emails", seconds=60)
        async with running(app) as later:
            assert paused(later) == BOTH
            await listening(client, 3)
            client.publish("shop", "audit", "goes on")
            await audits.reach(1)
            assert [worker.unready() for worker in (first, second, later)] == [[], [], []]
            assert (len(seen), (await read_status(live)).warnings) == (2, [])
            assert len((await resume(live, "emails")).lifted) == 1
            await soon(lambda: not any(map(paused, (first, second, later))))
            await soon(lambda: len(seen) == 50)
    assert sorted(seen) == [(number, 1) for number in range(50)]
    assert client.count("shop.fleet:pauses") == 0


async def test_messages_that_many_pauses_hand_back_are_not_suspected(client):
    app = shop(emails={"buffer": {"max_wait": "1m", "size": 4}})
    runs = Runs(app, "emails")
    async with running(app) as worker, operator(app) as live:
        client.publish_many("shop", "emails", range(3))
        for _ in range(5):
            await soon(lambda: client.count("shop.emails.primary") == 0)
            await pause(live, "emails")
            await soon(lambda: client.count("shop.emails.primary") == 3)
            await resume(live, "emails")
        client.publish("shop", "emails", 3)
        await runs.reach(4)
        assert health.read(worker).series["messages emails primary suspected"] == [0]
    assert {(run.attempt, run.pool) for run in runs} == {(1, "primary")}


async def test_a_pause_of_one_pool_ends_by_itself(client):
    app = shop(emails={})
    runs = Runs(app, "emails")
    async with running(app) as worker, operator(app) as live:
        await listening(client, 1)
        await pause(live, "emails", pool="secondary", seconds=3600)
        await soon(lambda: paused(worker) == {"emails secondary"})
        await app.publish("emails", "retry", pool="secondary")
        await app.publish("emails", "fresh")
        await runs.reach(1)
        made = await pause(live, "emails", pool="secondary", seconds=0.5)
        await runs.reach(2)
        assert [run.data for run in runs] == ["fresh", "retry"]
        assert runs[1].at * 1000 >= made.until
        assert await read_pauses(live) == []


async def test_a_paused_group_waits_in_the_broker_while_the_others_go_on(client):
    app = shop(hooks={"group": {"key": "json:customer"}})
    runs = Runs(app, "hooks")
    async with operator(app) as live:
        async with running(app):
            await pause(live, "hooks", group="c9")
        async with running(app):
            for number in range(20):
                await app.publish("hooks", {"customer": f"c{8 + number % 2}"})
            await runs.reach(10)
            while (await read_status(live)).overflow != {"hooks": 10}:
                await asyncio.sleep(0.1)
            assert [each.group for each in (await resume(live, "hooks")).left] == ["c9"]
            assert {run.group for run in runs} == {"c8"}
            await resume(live, "hooks", group="c9")
            await runs.reach(20)
    assert [(run.group, run.attempt) for run in runs[10:]] == [("c9", 1)] * 10


async def test_a_worker_that_missed_the_news_finds_the_pause(url, client):
    app = shop(emails={})
    Runs(app, "emails")
    async with operator(app) as live:
        with Proxy(url) as proxy:
            app.configure(app.config, proxy.url)
            async with running(app) as worker:
                proxy.refusing = True
                proxy.cut()
                await pause(live, "emails")
                proxy.refusing = False
                await soon(lambda: paused(worker) == BOTH)


async def test_operators_at_once_lose_no_change_and_a_killed_one_hides_nothing(url, client):
    app = shop(**{f"r{number}": {} for number in range(8)})
    for route in app.config.routes:
        Runs(app, route)

    async def pause_alone(route):
        async with operator(app) as live:
            await pause(live, route)

    async with running(app), operator(app) as live:
        await asyncio.gather(
            *map(pause_alone, ["r0", "r1", "r2", "r3"]),
            *(pause(live, f"r{n}") for n in range(4, 8)),
        )
        client.publish("shop.fleet:pauses", "", b"\xff not a record")
        async with operator(app) as dying:
            turn = Records(dying.session, dying.sender, "shop.fleet:pauses").turn()
            await turn.__aenter__()
            with pytest.raises(Unavailable, match="another program is reading"):
                await read_pauses(live, patience=0.1)
            (await dying.session.connection()).transport.abort("killed")
            assert [each.route for each in await read_pauses(live)] == list(app.config.routes)
            await turn.__aexit__(Unavailable, Unavailable(), None)
    assert client.count("shop.fleet:pauses") == 8


def test_the_commands_say_what_they_did(write, client):
    write("twopool.toml", 'namespace = "shop"\nroutes = { emails = {} }')
    assert "run `twopool declare`" in twopool("pause", "emails").stderr
    declare(ladder=True)
    assert twopool("pause", "emails", "--for", "30m").stdout == "Paused route emails for 30m.\n"
    status = twopool("status").stdout
    assert "- route emails is paused for another" in status
    assert "no consumer" not in status
    (listed,) = json.loads(twopool("status", "--json").stdout)["pauses"]
    assert listed["until"] / 1000 == pytest.approx(time.time() + 1800, abs=60)

    said = twopool("resume", "emails", "--pool", "primary").stdout.splitlines()
    assert said[0] == "Resumed the primary pool of route emails."
    assert said[1].startswith("Still, the secondary pool of route emails is paused for another")
    for wrong, cause in [
        (["pause", "email"], "did you mean 'emails'"),
        (["resume", "email"], "did you mean 'emails'"),
        (["pause", "emails", "--for", "soon"], "write a duration"),
        (["pause", "emails", "--for", "0"], "longer than 0s"),
        (["pause", "emails", "--group", "c9"], "has no `group`"),
    ]:
        refused = twopool(*wrong)
        assert (refused.exit_code, cause in refused.stderr) == (2, True)

    write("twopool.toml", 'namespace = "shop"\nroutes = { renamed = {} }')
    assert "Resumed the secondary pool" in twopool("resume", "emails").stdout
    assert twopool("resume", "renamed").stdout == "There was no pause of route renamed.\n"
