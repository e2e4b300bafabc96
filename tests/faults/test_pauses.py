"""Pauses and schedules, when the broker crashes or refuses all publishing."""

import asyncio
import time

import pytest

from tests.integration.test_pausing import BOTH, paused
from tests.support import soon
from tests.support.embedded import Runs, running, shop
from tests.support.nodes import crash, memory_alarm
from tests.support.operator import operator
from twopool import App, Config
from twopool.devbroker.node import throwaway_node
from twopool.operate.messages.selection import Selection
from twopool.operate.pauses import pause, resume
from twopool.operate.waiting.ladder import Waiting


@pytest.fixture(scope="module")
def node():
    with throwaway_node() as own:
        yield own


async def test_a_pause_and_a_schedule_outlive_a_crash_of_the_broker(url, node):
    routes, schedules = {"emails": {}, "reports": {}}, {"often": {"route": "reports", "every": 1}}
    app = App(Config(namespace="shop", routes=routes, schedules=schedules))
    emails, reports = Runs(app, "emails"), Runs(app, "reports")

    def has_every_tick():
        ticks = sorted({run.envelope.headers.due for run in reports})
        return ticks == list(range(ticks[0], ticks[-1] + 1, 1000))

    async with running(app) as before, operator(app) as live:
        await pause(live, "emails")
        await soon(lambda: paused(before))
        await app.publish("emails", "waits")
        await reports.reach(1)
        await asyncio.to_thread(crash, node)
        await asyncio.to_thread(node.start)
        async with running(app) as after:
            back = time.time()
            await soon(lambda: reports[-1].envelope.headers.due > (back + 1) * 1000)
            assert (paused(before), paused(after), emails) == (BOTH, BOTH, [])
            await resume(live, "emails")
            await emails.reach(1)
            await soon(has_every_tick)  # the older worker sends them, once it has reconnected


async def test_a_backlog_that_raised_an_alarm_can_be_resumed(url, node):
    app = shop(emails={})
    emails = Runs(app, "emails")
    async with running(app) as worker:
        async with operator(app) as live:
            await pause(live, "emails")
        await soon(lambda: paused(worker))
        await app.publish("emails", "waits")
        await app.publish("emails", "later", delay=3600)
        with memory_alarm(node):
            async with operator(app) as live:
                assert (await Waiting(live, Selection()).summary()).total == 1
            async with operator(app) as live:
                assert len((await resume(live, "emails")).lifted) == 1
            await emails.reach(1)
