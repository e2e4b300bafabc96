"""Buffers, and an outcome for each message of a batch."""

import asyncio
import time
from collections import Counter

import pytest

from tests.support import soon
from tests.support.backlogs import fill, finished
from tests.support.embedded import QUICK, parked, running, shop
from twopool import Message, Park, Retry
from twopool.testing import Harness


def gather(app, route="rows"):
    """Each batch, as its time and its messages."""
    batches = []

    @app.batch(route)
    async def record(batch):
        batches.append((time.time(), batch))

    return batches


@pytest.mark.parametrize("copies", [1, 10])
async def test_full_batches_come_without_their_timer_in_each_pool(client, copies):
    app = shop(rows={"kind": "reference", "buffer": {"size": 1000, "max_wait": "10m"}})
    batches = gather(app)
    async with running(app):
        for pool in ("primary", "secondary"):
            # Each batch's last key comes once: a copy after the flush would start the next batch.
            keys = [f"{pool}{n}" for n in range(2000 if copies == 1 else 1000)]
            await fill(client, "rows", keys[:-1] * copies + keys[-1:], pool)
            await soon(lambda keys=keys: batches and batches[-1][1][-1].data == keys[-1])
    assert {len(batch) for _, batch in batches} == {1000}
    assert {batch[0].pool for _, batch in batches} == {"primary", "secondary"}
    assert batches[-1][1][0].copies == copies


def test_a_trickle_is_flushed_by_age_a_burst_by_size_and_the_rest_by_idling():
    app = shop(rows={"buffer": {"size": 100, "idle": "1s", "max_wait": "3s"}})
    gather(app)
    with Harness(app) as harness:
        for n in range(10):
            harness.publish("rows", n)
            harness.advance(0.7)
        harness.publish_many("rows", range(250))
        harness.advance(5)
        assert [len(run.messages) for run in harness.runs] == [5, 5, 100, 100, 50]
        assert [run.at for run in harness.runs] == pytest.approx([3, 6.5, 7, 7, 8], abs=0.1)


async def test_no_timer_flushes_early_and_each_restarts(client):
    app = shop(rows={"buffer": {"size": 100, "idle": "600ms", "max_wait": "900ms"}})
    batches = gather(app)
    async with running(app) as worker:
        sent = 0
        while len(batches) < 2:
            await app.publish("rows", time.time())
            sent += 1
            await asyncio.sleep(0.1)
        await fill(client, "rows", [time.time()] * 250)
        await finished(sent + 250, worker)
    for at, batch in batches:
        assert len(batch) == 100 or at >= min(batch[0].data + 0.9, batch[-1].data + 0.6)
    assert max(len(batch) for _, batch in batches) == 100
    assert worker.pools[0].scheduler.flushes.keys() == {"max_wait", "size", "idle"}


async def test_bytes_flush_a_buffer_too(client):
    app = shop(rows={"buffer": {"max_wait": "10m", "max_bytes": 3000}})
    batches = gather(app)
    async with running(app) as worker:
        await fill(client, "rows", [b"x" * 1000] * 9)
        await finished(9, worker)
    assert [len(batch) for _, batch in batches] == [3, 3, 3]


@pytest.mark.parametrize(("size", "error"), [(10, ValueError), (500, ValueError), (10, Park)])
async def test_one_bad_item_is_parked_and_its_companions_are_not(client, size, error):
    app = shop(rows={"retry": QUICK, "buffer": {"size": size, "max_wait": "500ms"}})
    written, runs = [], Counter()

    @app.batch("rows")
    def write(batch):
        rows = [message.data for message in batch]
        runs.update(rows)
        if 7 in rows:
            raise error("a bad row")
        written.extend(rows)

    async with running(app) as worker:
        await fill(client, "rows", range(size))
        await finished(size, worker)
    assert sorted(written) == [n for n in range(size) if n != 7]
    assert [raw.json for raw in await parked(client, "rows")] == [7]
    assert max(runs.values()) <= 3


async def test_each_message_of_a_batch_has_its_own_outcome(client):
    app, runs = shop(rows={"retry": QUICK}), []
    verdicts = {1: ValueError("once"), 2: Retry(after=0.25, count=False), 3: Park("never")}

    @app.batch("rows")
    async def write(batch: list[Message[int]]):
        for message in batch:
            runs.append((message.data, message.attempt, message.pool))
            if verdict := verdicts.pop(message.data, None):
                message.fail(verdict)

    async with running(app) as worker:
        await fill(client, "rows", [0, 1, 2, 3, "no number"])
        await finished(5, worker)
    assert runs[:4] == [(n, 1, "primary") for n in range(4)]
    assert sorted(runs[4:]) == [(1, 2, "secondary"), (2, 1, "secondary")]
    reasons = {raw.json: raw.header("twopool-reason") for raw in await parked(client, "rows", 2)}
    assert reasons == {3: "rejected", "no number": "invalid"}


@pytest.mark.parametrize("kind", ["payload", "reference"])
async def test_a_failure_never_suppresses_a_later_copy(client, kind):
    route = {"kind": kind, "retry": QUICK, "dedup": {"window": "500ms"}, "buffer": {"idle": 0.1}}
    app, tried, succeeded = shop(rows=route), set(), set()

    @app.batch("rows")
    async def write(batch):
        new = {message.data for message in batch} - tried
        tried.update(new)
        if "M" in new:
            raise ValueError("the whole batch")
        for message in batch:
            if message.data in new:
                message.fail(Park if message.data == "L" else ValueError)
            else:
                succeeded.add(message.data)

    async with running(app) as worker:
        await app.publish_many("rows", ["K", "L"])
        await parked(client, "rows")
        await app.publish_many("rows", ["L", "M", "M"])
        await finished(5, worker)
    assert succeeded == {"K", "L", "M"}
