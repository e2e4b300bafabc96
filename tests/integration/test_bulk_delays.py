"""A flood of delayed messages waits in queues of its own, and not in front of other routes."""

import asyncio
import json
import time

import pytest

from tests.integration.operating import declare, twopool
from tests.support import soon
from tests.support.embedded import Runs, running, shop
from twopool import Publisher
from twopool.headers import Mark
from twopool.policy import volume
from twopool.policy.ladder import LAST_HOPS
from twopool.testing import Harness
from twopool.topology.names import Names, regular_queue

FLOOD = 600
LEVEL = Names("shop").level_queues(7)  # 16 s, so that nothing moves while it is counted
BULK_QUEUES = [queue for queue in Names("shop").ladder_queues if queue != regular_queue(queue)]


@pytest.fixture(autouse=True)
def _declared(write, client, monkeypatch):
    """Each message counts as a second's worth, so a flood is one however slowly it is sent."""
    write("twopool.toml", 'namespace = "shop"\nroutes = { loud = {}, quiet = {} }')
    declare(ladder=True)
    monkeypatch.setattr(volume, "_COST_MS", 1000)


def routes_in(client, mark):
    return [message.routing_key for message in client.peek(LEVEL[mark])]


async def one_by_one(publisher):
    await asyncio.gather(*(publisher.publish("loud", n, delay=30) for n in range(FLOOD)))


async def all_at_once(publisher):
    await publisher.publish_many("loud", range(FLOOD), delay=30)


async def by_command(_):
    lines = "".join(f"{n}\n" for n in range(FLOOD))
    done = await asyncio.to_thread(twopool, "publish", "loud", "--delay", "30s", input=lines)
    assert done.exit_code == 0, done.stderr


@pytest.mark.parametrize("flood", [one_by_one, all_at_once, by_command])
async def test_a_producers_flood_leaves_the_regular_queue_to_others(client, flood):
    async with Publisher("shop") as publisher:
        await flood(publisher)
        await publisher.publish("quiet", 1, delay=30)
    regular = routes_in(client, Mark.REGULAR)
    assert regular[-1] == "quiet"
    assert len(regular) <= 3
    assert len(regular) + client.count(LEVEL[Mark.BULK]) == FLOOD + 1


async def test_a_flood_of_retries_takes_two_queues_and_is_seen_and_run_there(client):
    retry = {"first": "16s", "jitter": 0}
    app = shop(loud={"retry": retry}, quiet={"retry": retry})
    for route in ("loud", "quiet"):
        Runs(app, route, error=OSError("down"))
    async with running(app):
        for route, count in (("loud", FLOOD), ("quiet", 1)):
            await app.publish_many(route, range(count))
        await soon(lambda: sum(map(client.count, LEVEL.values())) == FLOOD + 1)
    assert "quiet" in routes_in(client, Mark.REGULAR)
    assert min(client.count(LEVEL[mark]) for mark in LAST_HOPS) > FLOOD / 3

    def ask(*arguments):
        return json.loads(twopool(*arguments, "--json").stdout)

    assert (await asyncio.to_thread(ask, "status"))["ladder"] == FLOOD + 1
    assert (await asyncio.to_thread(ask, "waiting", "list"))["total"] == FLOOD + 1
    assert await asyncio.to_thread(ask, "waiting", "run", "loud") == {"run": FLOOD}
    assert client.count("shop.loud.secondary") == FLOOD


@pytest.mark.parametrize("has_bulk_queues", [True, False])
async def test_bulk_runs_once_and_is_never_early_even_on_an_older_ladder(client, has_bulk_queues):
    for queue in () if has_bulk_queues else BULK_QUEUES:
        client.delete_queue(queue)
    app = shop(loud={})
    runs = Runs(app, "loud")
    delays = [ticks / 8 for ticks in range(1, 16)] * 2
    async with running(app, declare=False):
        for number, delay in enumerate(delays):
            await app.publish("loud", [number, time.time() + delay], delay=delay)
        await runs.reach(len(delays))
    assert sorted(run.data[0] for run in runs) == list(range(len(delays)))
    assert all(run.at >= run.data[1] for run in runs)


def test_the_harness_shows_and_runs_a_flood_in_its_order():
    app = shop(loud={"secondary": {"concurrency": 1}})
    runs = Runs(app, "loud")
    with Harness(app) as harness:
        app.publish_many_sync("loud", range(300), delay=5)
        assert [message.data for message in harness.waiting("loud")] == list(range(300))
        harness.advance(6)
    assert [run.data for run in runs] == list(range(300))
