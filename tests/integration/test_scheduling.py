import time
from datetime import UTC, datetime, timedelta, timezone

from tests.support import soon
from tests.support.embedded import Runs, running, shop
from twopool.topology.names import Names

LADDER = list(Names("shop").ladder_queues)


async def test_a_short_delay_overtakes_a_long_one_and_neither_is_early(url):
    app = shop(emails={})
    runs = Runs(app, "emails")
    async with running(app):
        began = time.time()
        await app.publish("emails", 4, delay=4)
        await app.publish("emails", 1.2345, delay=timedelta(seconds=1.2345))
        await runs.reach(2)
    assert [run.data for run in runs] == [1.2345, 4]
    for run in runs:
        assert run.at >= began + run.data
        assert (run.pool, run.attempt) == ("secondary", 1)
        assert (run.exchange, run.routing_key) == ("shop", "emails")


async def test_any_number_of_different_delays_needs_no_new_queue(client, node):
    app = shop(emails={})
    runs = Runs(app, "emails")

    def queues():
        """Without the worker's own, which it declares in the background."""
        return {q["name"] for q in node.api("GET", "queues", client.vhost) if not q["exclusive"]}

    async with running(app):
        before = queues()
        for step in range(500):
            due = datetime.now(UTC) + timedelta(milliseconds=3 * step)
            await app.publish("emails", due.timestamp(), at=due)
        assert queues() == before
        await runs.reach(500)
    assert all(run.at >= run.data for run in runs)


async def test_the_past_runs_at_once_and_years_ahead_wait_in_the_ladder(client):
    app, now = shop(emails={}), datetime.now(UTC)
    runs = Runs(app, "emails")
    async with running(app):
        await app.publish("emails", "later", at=now + timedelta(days=3 * 365))
        await app.publish("emails", "past", at=now - timedelta(hours=1))
        await app.publish("emails", "now", at=now)
        await runs.reach(2)
    assert [(run.data, run.pool) for run in runs] == [("past", "secondary"), ("now", "secondary")]
    assert [client.count(queue) for queue in LADDER] == [0] * 48 + [1]


async def test_a_wait_longer_than_the_ladder_goes_round_again(client):
    app = shop(emails={})
    runs = Runs(app, "emails")
    async with running(app):
        await app.publish("emails", "later", delay=timedelta(days=200))
        (waiting,) = client.take(LADDER[-1])
        client.publish("shop.dlx", "emails", waiting.body, raw=waiting.properties)  # 97 days on
        await soon(lambda: client.count(LADDER[-1]))
    (again,) = client.take(LADDER[-1])
    assert again.header("twopool-due") == waiting.header("twopool-due")
    assert not runs


async def test_an_offset_tells_the_two_halves_of_the_repeated_autumn_hour_apart(client):
    app = shop(emails={})
    Runs(app, "emails")
    async with running(app):
        for hours in (2, 1):
            at = datetime(2099, 10, 25, 2, 30, tzinfo=timezone(timedelta(hours=hours)))
            await app.publish("emails", hours, at=at)
    summer = datetime(2099, 10, 25, 0, 30, tzinfo=UTC).timestamp() * 1000
    dues = [message.header("twopool-due") for message in client.take(LADDER[-1])]
    assert dues == [summer, summer + 3_600_000]


async def test_any_producer_schedules_by_header(client):
    app = shop(emails={})
    runs = Runs(app, "emails")
    async with running(app):
        now = time.time()
        due = int(now * 1000) + 401
        for headers in ({"delay": 400}, {"delay": "400"}, {"delay": 400.0}, {"due": due}):
            client.publish(
                "shop", "emails", 0.4, headers={f"twopool-{k}": v for k, v in headers.items()}
            )
        client.publish("shop", "emails", 0, headers={"twopool-pool": "secondary"})
        await app.publish("emails", 0, pool="secondary")
        await runs.reach(6)
    for run in runs:
        assert run.at >= now + run.data
        assert (run.pool, run.attempt, run.routing_key) == ("secondary", 1, "emails")


async def test_an_expiry_is_judged_by_the_demote_after_that_the_queue_really_has(client):
    before = shop(emails={"primary": {"demote_after": "100ms"}})
    Runs(before, "emails")
    async with running(before):
        pass
    client.publish("shop", "emails", 1, expiration="3600000")
    await soon(lambda: client.count("shop.emails.secondary"))

    after = shop(emails={})
    runs = Runs(after, "emails")
    async with running(after):
        await soon(lambda: runs or client.count("shop.emails.parked"))
    assert [run.pool for run in runs] == ["secondary"]
