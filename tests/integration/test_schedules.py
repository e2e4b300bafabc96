"""Schedules, with several workers on a real broker."""

import asyncio
import time
from datetime import datetime
from itertools import pairwise

import pytest

from tests.support import eventually, soon
from tests.support.embedded import Runs, running
from twopool import App, Config
from twopool.fleet.records import Turn
from twopool.worker import health

HANDLERS = """
    from twopool import App

    app = App()

    @app.handler("reports")
    async def report(message):
        with open("ticks", "a") as file:
            print(message.message_id, message.pool, file=file)
"""
FILE = """
    namespace = "shop"
    routes.reports = {}
    schedules.often = { route = "reports", every = "1s" }
"""


def ticking(every, missed="once"):
    schedules = {"often": {"route": "reports", "every": every, "missed": missed}}
    app = App(Config(namespace="shop", routes={"reports": {}}, schedules=schedules))
    return app, Runs(app, "reports")


def second(message_id):
    return round(datetime.fromisoformat(message_id.removeprefix("often@")).timestamp())


def seconds(*runs):
    return sorted(second(run.message_id) for each in runs for run in each)


def gaps(times):
    return {after - before for before, after in pairwise(times)}


async def later_ticks(runs):
    """By their times and not their number, since a slow turn sends several at once."""
    now = time.time()
    await soon(lambda: max(seconds(runs)) > now + 1)
    await soon(lambda: gaps(sorted(set(seconds(runs)))) == {1})


def test_no_tick_is_missed_as_three_workers_are_killed_in_turn(write, client, spawn, tmp_path):
    write("twopool.toml", FILE)
    write("handlers.py", HANDLERS)
    file = write("ticks", "")

    def ticks():
        return [second(line.split()[0]) for line in file.read_text().splitlines()]

    workers = [spawn("run", "handlers:app") for _ in range(3)]
    for worker in workers:
        worker.wait_for("ready")
    for worker, into_a_tick in zip(workers, (0.002, 0.012), strict=False):
        time.sleep(2 - time.time() % 1 + into_a_tick)
        worker.kill()
    killed = time.time()
    eventually(lambda: max(ticks(), default=0) > killed + 2)
    assert workers[2].stop() == 0
    assert sorted(set(ticks())) == list(range(min(ticks()), max(ticks()) + 1))
    assert len(ticks()) - len(set(ticks())) <= 2  # one for each kill, at worst
    assert {line.split()[1] for line in file.read_text().splitlines()} == {"secondary"}


@pytest.mark.parametrize("recorded", [False, True])
async def test_a_connection_lost_in_mid_turn_repeats_no_tick(client, monkeypatch, recorded):
    app, runs = ticking(1)
    add = Turn.add

    async def die(turn, record):
        monkeypatch.setattr(Turn, "add", add)
        if recorded:
            await add(turn, record)
        await soon(lambda: not any(pool.consumers[0].held for pool in worker.pools))
        connection = await worker.sessions["secondary"].connection()
        connection.transport.abort("killed")
        if not recorded:
            await connection.channel()

    async with running(app) as worker:
        await runs.reach(1)
        monkeypatch.setattr(Turn, "add", die)
        await soon(lambda: worker.sessions["secondary"].reconnects)
        await later_ticks(runs)
        assert worker.sessions["secondary"].reconnects == 1
    firsts = seconds([run for run in runs if not run.redelivered])
    assert len(set(firsts)) == len(firsts)
    assert gaps(sorted(set(seconds(runs)))) == {1}
    await soon(lambda: client.count("shop.fleet:schedules") == 1)


async def test_workers_on_two_versions_send_each_time_of_either_once(client):
    (old, old_runs), (new, new_runs) = ticking(2), ticking(3)
    async with running(old) as first, running(new) as second_worker, running(new) as third:
        begin = int(time.time()) + 1
        wanted = [at for at in range(begin, begin + 6) if at % 2 == 0 or at % 3 == 0]
        await soon(lambda: set(wanted) <= set(seconds(old_runs, new_runs)))
        await soon(lambda: max(seconds(old_runs, new_runs)) >= begin + 7)
    ticks = seconds(old_runs, new_runs)
    assert [at for at in ticks if begin <= at < begin + 6] == wanted
    sent = [health.read(w).series["ticks often"][0] for w in (first, second_worker, third)]
    await soon(lambda: sum(sent) == len(ticks) + client.count("shop.reports.secondary"))


@pytest.mark.parametrize("in_mid_turn", [False, True])
async def test_a_deleted_record_is_made_again_and_no_tick_is_lost_or_repeated(
    client, monkeypatch, in_mid_turn
):
    app, runs = ticking(1)
    add = Turn.add

    async def add_and_lose(turn, record):
        monkeypatch.setattr(Turn, "add", add)
        await add(turn, record)
        client.delete_queue("shop.fleet:schedules")

    async with running(app):
        await runs.reach(2)
        if in_mid_turn:
            monkeypatch.setattr(Turn, "add", add_and_lose)
        else:
            await soon(lambda: not client.consumers("shop.fleet:schedules"))
            client.delete_queue("shop.fleet:schedules")
        await soon(lambda: Turn.add is add)
        await later_ticks(runs)
    assert gaps(seconds(runs)) == {1}


@pytest.mark.parametrize(("missed", "late"), [("once", 1), ("skip", 0)])
async def test_downtime(client, missed, late):
    every = 4  # the worker has this long to start, before the next tick is a missed one too
    app, runs = ticking(every, missed)
    async with running(app):
        await runs.reach(1)
    stopped = time.time()
    await asyncio.sleep(2 * every + 0.1 - stopped % every)
    started = time.time()
    async with running(app):
        await soon(lambda: max(seconds(runs)) > started)
    assert [at for at in seconds(runs) if stopped < at < started] == [
        started // every * every
    ] * late
