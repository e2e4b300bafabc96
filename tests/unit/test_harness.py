"""The harness, used as a user would."""

import asyncio
import socket
import sqlite3
import threading
import time
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from itertools import pairwise

import pytest

from twopool import App, Config, ConfigError, Message, Park, Publisher, Retry, TwopoolError
from twopool.errors import Unroutable
from twopool.testing import Harness


async def succeed(message):
    pass


def shop(handler=succeed, *, batch=False, lifespan=None, **route):
    app = App(Config(namespace="shop", routes={"emails": route}), lifespan=lifespan)
    (app.batch if batch else app.handler)("emails")(handler)
    return app


def trace(harness):
    return [(run.pool, run.at, run.message.attempt, run.succeeded) for run in harness.runs]


def test_a_fresh_message_runs_at_once_in_the_primary_pool():
    with Harness(shop()) as harness:
        sent = harness.publish("emails", {"to": "ada"}, headers={"team": "a"})
        assert trace(harness) == [("primary", 0, 1, True)]
        message = harness.runs[0].message
        assert (message.message_id, message.data) == (sent, {"to": "ada"})
        assert message.headers == {"team": "a"}


@pytest.mark.parametrize("is_async", [True, False])
def test_hours_of_backoff_follow_the_schedule_and_end_parked(is_async):
    def fail(message):
        raise OSError("down")

    async def fail_async(message):
        fail(message)

    retry = {"attempts": 5, "first": "10m", "longest": "1h", "jitter": 0}
    with Harness(shop(fail_async if is_async else fail, retry=retry)) as harness:
        harness.publish("emails", 1)
        assert [message.attempt for message in harness.waiting("emails")] == [2]
        harness.drain()
        assert [b.at - a.at for a, b in pairwise(harness.runs)] == [600, 1200, 2400, 3600]
        assert [run.pool for run in harness.runs] == ["primary"] + ["secondary"] * 4
        (parked,) = harness.parked("emails")
        assert (parked.reason, parked.error, parked.attempts) == ("exhausted", "OSError: down", 5)
        assert parked.message.data == 1
        assert harness.waiting("emails") == []


@pytest.mark.parametrize("delay", [0.125, 30, 86400 * 90])
@pytest.mark.parametrize("offset", [0, 0.007])
def test_a_scheduled_message_runs_when_due_and_no_sooner(delay, offset):
    with Harness(shop()) as harness:
        harness.advance(offset)
        harness.publish("emails", 1, at=harness.now + timedelta(seconds=delay))
        harness.publish("emails", 2, delay=delay)
        harness.advance(delay - 0.001)
        assert harness.runs == []
        harness.advance("1ms")
        assert [(run.pool, run.message.data) for run in harness.runs] == [
            ("secondary", 1),
            ("secondary", 2),
        ]


def test_the_clock_can_go_past_the_ladders_longest_delay():
    with Harness(shop()) as harness:
        harness.publish("emails", 1, delay=timedelta(days=400))
        harness.drain()
        assert 0 <= harness.runs[0].at - 400 * 86400 <= 0.125


def test_references_fold_into_batches():
    app = shop(batch=True, kind="reference", buffer={"size": 100, "max_wait": "1s"})
    with Harness(app) as harness:
        harness.publish_many("emails", ["a", "b", "a", "a"])
        assert harness.runs == []
        harness.advance(1.01)
        (run,) = harness.runs
        assert [(message.data, message.copies) for message in run.messages] == [("a", 3), ("b", 1)]


def test_one_failure_in_a_batch_is_the_runs_error():
    async def handle(batch):
        batch[1].fail(Park("no"))

    with Harness(shop(handle, batch=True)) as harness:
        harness.publish_many("emails", [1, 2, 3])
        harness.drain()
        assert [type(run.error) for run in harness.runs] == [Park]
        assert [(p.message.data, p.reason) for p in harness.parked("emails")] == [(2, "rejected")]


def test_a_park_hook_gets_real_time_to_finish():
    told = []
    app = shop(retry={"attempts": 1})
    app.on_park(lambda parked: (time.sleep(0.05), told.append(parked.reason)))
    with Harness(app, patience=60) as harness:
        harness.fail("emails")
        harness.publish("emails", 1)
        assert (told, harness.elapsed) == (["exhausted"], 0)


def test_an_invalid_body_is_parked_without_a_run():
    async def handle(message: Message[int]):
        pass

    with Harness(shop(handle)) as harness:
        harness.publish("emails", "seven")
        assert harness.runs == []
        assert [parked.reason for parked in harness.parked("emails")] == ["invalid"]


@pytest.mark.parametrize(("after", "calls"), [(False, 1), (True, 3)])
def test_an_injected_failure_strikes_before_or_after_the_handler(after, calls):
    seen = []
    with Harness(shop(seen.append, retry={"jitter": 0})) as harness:
        harness.fail("emails", KeyError("x"), times=2, after=after)
        harness.publish("emails", 1)
        harness.drain()
        assert [(run.at, type(run.error)) for run in harness.runs] == [
            (0, KeyError),
            (1, KeyError),
            (3, type(None)),
        ]
        assert len(seen) == calls


@pytest.mark.parametrize("delay", [None, 5])
@pytest.mark.parametrize("times", [1, 3])
def test_an_injected_redelivery_runs_the_same_attempt_again(delay, times):
    seen = []
    with Harness(shop(seen.append)) as harness:
        harness.redeliver("emails", times=times)
        sent = harness.publish("emails", 1, delay=delay)
        harness.drain()
        assert [(each.message_id, each.attempt) for each in seen] == [(sent, 1)] * (times + 1)
        assert [each.redelivered for each in seen[:2]] == [False, True]


def test_sleeping_handlers_take_virtual_time_and_share_the_slots():
    async def handle(message):
        await asyncio.sleep(10)

    with Harness(shop(handle, primary={"concurrency": 2})) as harness:
        harness.publish_many("emails", range(5))
        harness.drain()
        assert [(run.at, run.ended - run.at) for run in harness.runs] == [
            (at, 10) for at in (0, 0, 10, 10, 20)
        ]


def test_handlers_that_queue_for_a_lock_do_not_hold_the_clock():
    lock = asyncio.Lock()

    async def handle(message):
        async with lock:
            await asyncio.sleep(10)

    with Harness(shop(handle), patience=3600) as harness:
        harness.publish_many("emails", range(3))
        harness.drain()
        assert [run.ended for run in harness.runs] == [10, 20, 30]


def in_a_thread(message):
    time.sleep(0.05)


async def in_an_executor(message):
    await asyncio.to_thread(time.sleep, 0.05)


async def on_a_socket(message):
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    threading.Timer(0.05, theirs.close).start()
    with closing(writer):
        await reader.read()


@pytest.mark.parametrize("handler", [in_a_thread, in_an_executor, on_a_socket])
def test_the_clock_stands_still_for_real_work(handler):
    with Harness(shop(handler, timeout="10ms"), patience=60) as harness:
        harness.publish("emails", 1, delay=1)
        harness.advance("1h")
        assert trace(harness) == [("secondary", 1, 1, True)]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_handler_that_hangs_times_out(is_async):
    release = threading.Event()

    async def hang(message):
        await asyncio.get_running_loop().create_future()

    app = shop(hang if is_async else lambda _: release.wait(), timeout=30, retry={"attempts": 1})
    with Harness(app, patience=0.01) as harness:
        harness.publish("emails", 1)
        harness.advance(29.9)
        assert harness.parked("emails") == []
        harness.advance(0.2)
        assert "longer than 30 s" in harness.parked("emails")[0].error
        assert not harness.runs[0].succeeded
    release.set()


def test_the_lifespan_surrounds_the_worker_in_the_tests_own_thread():
    events = []

    @asynccontextmanager
    async def resources():
        await asyncio.to_thread(time.sleep, 0.01)
        events.append("enter")
        yield database
        await asyncio.to_thread(time.sleep, 0.01)
        events.append("exit")

    async def handle(message):
        events.extend(message.state.execute("select 'run'").fetchone())

    with closing(sqlite3.connect(":memory:")) as database:  # refuses any other thread
        with Harness(shop(handle, lifespan=resources)) as harness:
            harness.publish("emails", 1)
        assert events == ["enter", "run", "exit"]


def test_a_fault_at_the_start_is_raised_and_leaves_nothing_open():
    @asynccontextmanager
    async def resources():
        raise OSError("no database")
        yield

    with pytest.raises(OSError, match="no database"), Harness(shop(lifespan=resources)):
        pass
    with pytest.raises(ConfigError, match="no handler"), Harness(App(shop().config)):
        pass


def test_an_entered_resource_shares_the_handlers_loop_and_outlives_the_worker():
    loops = []

    @asynccontextmanager
    async def resource():
        yield asyncio.get_running_loop()
        loops.append("left")

    async def handle(message):
        await asyncio.sleep(5)
        loops.append(asyncio.get_running_loop())

    with Harness(shop(handle)) as harness:
        loop = harness.enter(resource())
        harness.publish("emails", 1)
    assert loops == [loop, "left"]


async def test_it_works_inside_an_async_test():
    app = shop()
    with Harness(app) as harness:
        await app.publish("emails", 1, delay=60)
        harness.drain()
        assert trace(harness) == [("secondary", 60, 1, True)]
        with pytest.raises(ConfigError, match="harness runs"):
            await app.run()


def test_every_publisher_reaches_the_harness_and_none_the_configured_servers(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        port = trap.getsockname()[1]
        monkeypatch.setenv("TWOPOOL_URL", f"amqp://127.0.0.1:{port}/")
        monkeypatch.setenv("TWOPOOL_DEDUP_URL", f"redis://127.0.0.1:{port}/0")
        billing = Publisher("billing")
        app = shop(lambda message: billing.publish_sync("invoices", message.data), kind="reference")
        before = (app.broker, app.settings, app.clock)
        with Harness(app) as harness:
            with pytest.raises(Unroutable):
                billing.publish_sync("invoices", 0)
            harness.declare(Config(namespace="billing", routes={"invoices": {}}))
            app.publish_sync("emails", 1)
            assert harness.runs == []
            assert [each.data for each in harness.messages("billing.invoices.primary")] == [1]
        assert (app.broker, app.settings, app.clock) == before
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_a_foreign_producer_reaches_a_route_through_its_bindings():
    app = shop(bind=[{"exchange": "events", "key": "order.*"}, {"exchange": "all"}])
    with Harness(app) as harness:
        harness.send("events", "order.paid", {"id": 1}, headers={"twopool-delay": 1000})
        harness.send("all", "any", b"\xff")
        with pytest.raises(Unroutable):
            harness.send("events", "user.joined", {})
        harness.drain()
        assert [(run.message.routing_key, run.message.body) for run in harness.runs] == [
            ("any", b"\xff"),
            ("order.paid", b'{"id":1}'),
        ]


def test_a_backlog_gathers_while_the_worker_is_stopped():
    with Harness(shop(primary={"demote_after": "30s"})) as harness:
        harness.stop()
        harness.publish("emails", "old")
        harness.advance("1m")
        harness.publish("emails", "new")
        assert harness.runs == []
        harness.start()
        assert {r.message.data: r.pool for r in harness.runs} == {
            "old": "secondary",
            "new": "primary",
        }


def test_draining_gives_up_on_a_message_that_never_ends():
    async def never(message):
        raise Retry(after=60, count=False)

    with Harness(shop(never)) as harness:
        harness.publish("emails", 1)
        with pytest.raises(TwopoolError, match="remain after 50 runs, the last of route emails"):
            harness.drain(most_runs=50)


def test_only_the_chosen_routes_run():
    app = App(Config(namespace="shop", routes={"emails": {}, "texts": {}}))
    app.handler("emails")(lambda message: app.publish_sync("texts", message.data))
    with Harness(app, routes=["emails"]) as harness:
        harness.publish("emails", 1)
        harness.drain()
        assert [message.data for message in harness.messages("shop.texts.primary")] == [1]


def test_mistakes_are_named():
    with Harness(shop()) as harness:
        for call in (harness.fail, harness.redeliver, harness.parked, harness.waiting):
            with pytest.raises(ConfigError, match=r"no route 'email'.*emails"):
                call("email")
        with pytest.raises(ConfigError, match=r"no queue 'emails'"):
            harness.messages("emails")
        with pytest.raises(ConfigError, match="another harness"), Harness(shop()):
            pass
    with pytest.raises(ConfigError, match="`with` block"):
        Harness(shop()).publish("emails", 1)
    with pytest.raises(ConfigError, match="`with` block"):
        harness.advance(1)
