"""A downstream that fails or hangs, on a route with a breaker."""

import asyncio
import time

from tests.support import soon
from tests.support.backlogs import fill, finished, outcomes
from tests.support.embedded import QUICK, running, shop
from twopool import Message, Park


class Downstream:
    """It is down until told otherwise. Each run gains `at`, and `company`: runs in hand."""

    def __init__(self, breaker, **route):
        self.app = shop(emails={"retry": QUICK, "breaker": breaker, **route})
        self.app.handler("emails")(self.call)
        self.runs, self.is_up, self.in_hand = [], False, 0

    async def call(self, message):
        message.at, message.company = time.time(), self.in_hand
        self.runs.append(message)
        if not self.is_up:
            raise ConnectionError
        self.in_hand += 1
        await asyncio.sleep(0.01)
        self.in_hand -= 1

    def secondary(self):
        return [run for run in self.runs if run.pool == "secondary"]


def is_open(worker):
    return worker.pools[0].throttle.breaker.is_open


async def test_an_outage_ten_times_the_schedule_parks_nothing(client):
    down = Downstream({"failures": 20, "cooldown": "200ms"}, secondary={"concurrency": 16})
    outage = 10 * down.app.config.routes["emails"].retry.span()
    async with running(down.app) as worker:
        began = time.time()
        await fill(client, "emails", range(1000))
        await soon(lambda: outcomes(worker)["retried"] > 1000 and time.time() > began + outage)
        await soon(lambda: len(down.secondary()) >= 5)
        probes, down.is_up = down.secondary(), True
        assert await finished(1000, worker) == {"succeeded": 1000, "retried": 1000 + len(probes)}

    assert sorted(run.data for run in down.runs if run.pool == "primary") == list(range(1000))
    assert all(probe.at - began >= 0.2 * n for n, probe in enumerate(probes, 1))
    assert len({probe.data for probe in probes}) == len(probes)
    recovery = down.secondary()[len(probes) :]
    assert sorted(run.attempt for run in recovery) == [1] * 980 + [2] * 20
    assert [run.company for run in recovery[:2]] == [0, 0]  # the probe, then one alone
    assert max(run.company for run in recovery) >= 8


async def test_a_fresh_message_is_tried_while_it_is_open_and_its_success_closes_it(client):
    down = Downstream({"failures": 3, "cooldown": "10m"})
    async with running(down.app) as worker:
        await fill(client, "emails", range(5))
        await soon(lambda: worker.pools[1].consumers[0].held == 5)
        assert is_open(worker)
        assert not down.secondary()
        down.is_up = True
        await down.app.publish("emails", "fresh")
        await finished(6, worker)
    assert down.runs[5].data == "fresh"


async def test_parked_and_invalid_messages_do_not_open_it(client):
    app = shop(emails={"breaker": {"failures": 2}})

    @app.handler("emails")
    async def refuse(message: Message[int]):
        raise Park("no such user")

    async with running(app) as worker:
        await fill(client, "emails", [1, "invalid"] * 5)
        assert await finished(10, worker) == {"parked": 10}
        assert not is_open(worker)


async def test_overflow_moves_what_finds_no_free_slot_to_the_secondary_pool_untried(client):
    breaker = {"failures": 2, "cooldown": "10m", "overflow": "demote"}
    app = shop(emails={"retry": QUICK, "breaker": breaker, "primary": {"concurrency": 2}})
    runs, back_up = [], asyncio.Event()

    @app.handler("emails")
    async def handle(message):
        runs.append((message.data, message.pool, message.attempt))
        if message.data == "fails" and not back_up.is_set():
            raise ConnectionError
        await back_up.wait()

    async with running(app) as worker:
        await fill(client, "emails", ["fails"] * 2)
        await soon(lambda: is_open(worker))
        await fill(client, "emails", ["hangs"] * 2)
        await soon(lambda: len(runs) == 4)
        await fill(client, "emails", range(200))
        await soon(lambda: outcomes(worker)["demoted"] == 200)
        assert runs[2:] == [("hangs", "primary", 1)] * 2
        back_up.set()
        await finished(204, worker)
    assert {(n, "secondary", 1) for n in range(200)} < set(runs)


async def test_runs_that_hang_until_their_timeout_open_it(client):
    app = shop(emails={"timeout": "100ms", "breaker": {"failures": 3}})

    @app.handler("emails")
    async def hang(message):
        await asyncio.Event().wait()

    async with running(app) as worker:
        await fill(client, "emails", range(3))
        await soon(lambda: outcomes(worker)["retried"] == 3)
        assert is_open(worker)
