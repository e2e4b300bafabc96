"""Routes of Celery's tasks, under the harness. Celery's own client builds each message."""

import asyncio
import functools
import pickle
import threading
import zlib
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import Celery
from kombu import compression, serialization
from kombu.utils import json as kombu_json
from pydantic import BaseModel

from twopool import App, Config, ConfigError, Message, Park, Retry
from twopool.testing import Harness

producer = Celery(set_as_current=False)


class Order(BaseModel):
    id: int


def shop(**route):
    route = {"format": "celery", "retry": {"attempts": 2, "jitter": 0}, **route}
    return App(Config(namespace="shop", routes={"tasks": route}))


def recording(*names, **route):
    app, calls = shop(**route), []
    for name in names or ["remind"]:
        app.task("tasks", name=name)(
            lambda *args, _name=name, **kwargs: calls.append((_name, args, kwargs))
        )
    return app, calls


def send(harness, name, *args, kwargs=None, compress=None, headers=None, id=None, **options):
    made = producer.amqp.as_task_v2(id or str(uuid4()), name, args, kwargs, **options)
    content_type, encoding, body = serialization.dumps(made.body, "json")
    body = body.encode()
    if compress:
        body, made.headers["compression"] = compression.compress(body, compress)
    properties = {"content_type": content_type, "content_encoding": encoding, "message_id": ""}
    harness.publish("tasks", body, headers=made.headers | (headers or {}), **properties)


def errors(harness):
    assert {each.reason for each in harness.parked("tasks")} == {"invalid"}
    return [each.error.removeprefix("InvalidBody: ") for each in harness.parked("tasks")]


@pytest.mark.parametrize("compress", [None, "gzip", "bzip2", "lzma"])
def test_arguments_arrive_as_celerys_worker_would_give_them(compress):
    values = [
        datetime(2030, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2))),
        datetime(2030, 1, 2),
        date(2030, 1, 2),
        time(3, 4),
        Decimal("19.90"),
        uuid4(),
        b"text",
        b"\xff\x00",
        {"nested": [Decimal(1), {"__type__": "mine"}]},
        2**80,
        float("inf"),
        "é\ud800",
    ]
    app, calls = recording()
    with Harness(app) as harness:
        send(
            harness,
            "remind",
            *values,
            kwargs={"all": values},
            compress=compress,
            argsrepr="",
            kwargsrepr="",
        )
    assert repr(calls) == repr([("remind", tuple(values), {"all": values})])


def test_a_type_that_the_application_registered_with_kombu_arrives(monkeypatch):
    monkeypatch.setattr(kombu_json, "_encoders", dict(kombu_json._encoders))
    monkeypatch.setattr(kombu_json, "_decoders", dict(kombu_json._decoders))
    kombu_json.register_type(complex, "complex", str, complex)
    app, calls = recording()
    with Harness(app) as harness:
        send(harness, "remind", 1j)
        send(harness, "remind", {"__type__": "money", "__value__": 1})
        assert errors(harness) == ["an argument of the type 'money' cannot be read"]
    assert calls == [("remind", (1j,), {})]


def test_plain_and_async_tasks_share_a_route():
    app, threads = shop(), {}

    @app.task("tasks", name="plain")
    def plain():
        threads["plain"] = threading.current_thread()

    @app.task("tasks")
    async def waits(seconds):
        await asyncio.sleep(seconds)
        threads["async"] = threading.current_thread()

    with Harness(app) as harness:
        send(harness, "plain")
        send(harness, f"{__name__}.waits", 0)
        send(harness, f"{__name__}.waits", 3600)
        harness.drain()
        (parked,) = harness.parked("tasks")
    assert parked.error.startswith("TimeoutError")
    assert threads["plain"] is not threads["async"]


def test_only_a_model_as_a_hint_converts_an_argument():
    app, calls = shop(), []

    @app.task("tasks", name="ship")
    async def ship(order: Order, count: int, user: "Unknown" = None, *, gift: Order | None = None):  # noqa: F821
        calls.append((order, count, gift))

    with Harness(app) as harness:
        send(harness, "ship", {"id": 1}, "2", kwargs={"gift": {"id": "3"}})
        send(harness, "ship", kwargs={"order": {"id": 1}, "count": None, "gift": None})
        send(harness, "ship", {"id": "secret"}, 2)
        send(harness, "ship", {"id": 1})
        assert errors(harness) == [
            "the argument order of task ship is not a valid Order: id: int_parsing",
            "the arguments do not fit task ship: missing a required argument: 'count'",
        ]
    assert calls == [(Order(id=1), "2", Order(id=3)), (Order(id=1), None, None)]


def test_a_task_may_take_its_message_in_any_place():
    app, seen = shop(), []

    @app.task("tasks", name="first")
    def first(message: Message, order: Order):
        seen.append((message.message_id, message.attempt, message.headers["tenant"], order.id))
        if message.attempt == 1:
            raise Retry(after=30)

    @app.task("tasks", name="last")
    def last(order, note="", message: "Message" = None):
        raise Park(f"{order}{note} {message.message_id}")

    with Harness(app) as harness:
        send(harness, "first", {"id": 7}, id="a", headers={"tenant": "acme"})
        send(harness, "last", 7, id="b")
        harness.drain()
        assert [each.error for each in harness.parked("tasks")] == ["Park: 7 b"]
        assert 30 <= harness.elapsed < 31
    assert seen == [("a", 1, "acme", 7), ("a", 2, "acme", 7)]


def test_a_function_may_be_celerys_task_too_and_have_decorators():
    app, calls, celery = shop(), [], Celery(set_as_current=False)

    def with_session(function):
        return functools.wraps(function)(lambda *args: function(*args, session="db"))

    @app.task("tasks")
    @celery.task(name="outer", bind=True, shared=False)
    def outer(self, order: Order):
        calls.append(order)

    @celery.task(shared=False)
    @app.task("tasks")
    @with_session
    def inner(number, session):
        calls.append((number, session))

    with Harness(app) as harness:
        send(harness, outer.name, {"id": 1})
        send(harness, inner.name, 2)
    assert calls == [Order(id=1), (2, "db")]


@pytest.mark.parametrize("days", [3, 200])  # the second outlasts the ladder
def test_a_countdown_of_days_waits_in_the_broker(days):
    app, calls = recording()
    with Harness(app) as harness:
        send(harness, "remind", id="a", countdown=days * 86400, now=harness.now)
        assert [each.message_id for each in harness.waiting("tasks")] == ["a"]
        harness.advance(days * 86400 - 1)
        assert not calls
        harness.advance(2)
        assert [run.pool for run in harness.runs] == ["secondary"]


@pytest.mark.parametrize("zone", [None, UTC, timezone(timedelta(hours=-7))])
def test_an_eta_is_in_utc_unless_it_says_otherwise(zone):
    app, _ = recording()
    with Harness(app) as harness:
        eta = harness.now + timedelta(seconds=100)
        send(harness, "remind", eta=eta.astimezone(zone) if zone else eta.replace(tzinfo=None))
        harness.drain()
        assert 100 <= harness.runs[0].at < 101


def test_a_task_that_expires_is_parked_before_its_eta_or_its_retry():
    app, calls = recording(retry={"first": "1m"})
    with Harness(app) as harness:
        harness.fail("tasks")
        send(harness, "remind", id="retry", expires=30, now=harness.now)
        send(harness, "remind", id="past", expires=-1, now=harness.now)
        send(harness, "remind", id="eta", countdown=60, expires=40, now=harness.now)
        harness.drain()
        parked = [(each.message.message_id, each.reason) for each in harness.parked("tasks")]
    assert parked == [("past", "expired"), ("retry", "expired"), ("eta", "expired")]
    assert not calls


def test_what_cannot_be_run_whole_is_parked_with_the_reason():
    app, calls = recording()
    follower = [producer.signature("other")]
    with Harness(app) as harness:
        send(harness, "unknown")
        for option in ("chain", "chord", "callbacks", "errbacks"):
            send(harness, "remind", **{option: follower})
        send(harness, "remind", eta="tomorrow")
        send(harness, "remind", headers={"compression": "application/zstd"})
        send(harness, "remind", headers={"compression": "application/x-lzma"})
        task = {"task": "remind"}
        for kind in ("x-python-serialize", "x-msgpack"):
            body = pickle.dumps([[], {}, {}])
            harness.publish("tasks", body, headers=task, content_type=f"application/{kind}")
        harness.publish("tasks", {"task": "remind", "eta": "2030-01-01T00:00:00"})
        harness.publish("tasks", [[], {}, None])
        harness.send("shop", "tasks", b"[" * 100_000, headers=task)
        bomb = zlib.compress(bytes(65 << 20), 1)
        harness.send("shop", "tasks", bomb, headers=task | {"compression": "application/x-gzip"})
        *reasons, nested, inflated = errors(harness)
    assert reasons == [
        "route tasks has no task unknown",
        "task remind is part of a chain, which twopool would not continue",
        "task remind is part of a chord, which twopool would not continue",
        "task remind has a callback (link=), which twopool would not continue",
        "task remind has an error callback (link_error=), which twopool would not continue",
        "the task's eta is not an ISO 8601 time",
        "the body is compressed as application/zstd; use gzip, bzip2 or lzma",
        "the body is not lzma, as the message declares",
        'the body is pickled; send it with task_serializer = "json"',
        'the body is application/x-msgpack; send it with task_serializer = "json"',
        "task remind has its times in its body; send it with task_protocol = 2",
        "the message is not a Celery task",
    ]
    assert nested.startswith("the body is not JSON")
    assert inflated == "the body inflates past the limit of 64 MiB"
    assert not calls


def test_a_call_may_be_published_without_celery():
    app, calls = recording()
    with Harness(app) as harness:
        harness.publish("tasks", {"task": "remind", "args": [1], "kwargs": {"to": "a"}}, delay=5)
        harness.publish("tasks", {"task": "remind"})
        harness.drain()
    assert calls == [("remind", (), {}), ("remind", (1,), {"to": "a"})]


def test_a_task_whose_headers_fill_the_frame_is_retried_whole():
    app, calls = recording()
    with Harness(app) as harness:
        harness.fail("tasks")
        send(harness, "remind", 1, compress="gzip", headers={"large": "x" * 125_000})
        harness.drain()
    assert calls == [("remind", (1,), {})]


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ({"dedup": {}}, [("a", 1), ("a", 2), ("b", 1)]),
        ({"kind": "reference"}, [("a", 1), ("a", 2), ("b", 1)]),
        ({"dedup": {"key": "json:0.0"}}, [("a", 1), ("a", 2), ("b", 1)]),
        ({"kind": "signal"}, [("a", 2), ("b", 1)]),
    ],
)
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_only_calls_of_one_task_fold(route, expected, compress):
    app, calls = recording("a", "b", buffer={"max_wait": "1s"}, **route)
    with Harness(app) as harness:
        for name, number in [("a", 1), ("b", 1), ("a", 1), ("a", 2)]:
            send(harness, name, number, compress=compress)
        send(harness, "b", 1, chain=[producer.signature("a")], compress=compress)
        harness.drain()
        assert len(harness.parked("tasks")) == 1
    assert sorted((name, *args) for name, args, _ in calls) == expected


def test_a_call_that_celery_sent_twice_folds_by_its_id():
    app, calls = recording(dedup={"key": "message_id", "window": "1h"})
    with Harness(app) as harness:
        for id in "aab":
            send(harness, "remind", id=id)
        harness.drain()
    assert len(calls) == 2


@pytest.mark.parametrize("compress", [None, "gzip"])
@pytest.mark.parametrize("key", ["json:1.customer", "header:tenant"])
def test_a_group_may_be_an_argument_or_a_header(key, compress):
    app = shop(group={"key": key, "concurrency": 1})

    @app.task("tasks", name="call")
    async def call(customer):
        await asyncio.sleep(10)

    with Harness(app) as harness:
        for each in "aab":
            sent = {"kwargs": {"customer": each}, "headers": {"tenant": each}}
            send(harness, "call", compress=compress, **sent)
        harness.drain()
    began = [(run.message.group, run.at >= 10) for run in harness.runs]
    assert began == [("a", False), ("b", False), ("a", True)]


def test_a_countdown_is_cancelled_by_its_task_id():
    app, calls = recording()
    with Harness(app) as harness:
        for id in "ab":
            send(harness, "remind", id, id=id, countdown=3600, now=harness.now)
        app.cancel_sync("tasks", "a")
        harness.drain()
    assert calls == [("remind", ("b",), {})]


def test_a_schedule_calls_a_task():
    hourly = {"route": "tasks", "every": "1h", "body": {"task": "remind", "args": [1]}}
    app, calls = recording()
    app.configure(Config(**dict(app.config, schedules={"hourly": hourly})))
    with Harness(app) as harness:
        harness.advance("2h")
    assert calls == [("remind", (1,), {})] * 2


def generates():
    yield


@pytest.mark.parametrize(
    ("register", "problem"),
    [
        (lambda app: app.task(print), "needs a route's name"),
        (lambda app: app.task("tasks", bind=True), "bind=: take a parameter `message: Message`"),
        (lambda app: app.task("tasks")(generates), "has a `yield`"),
        (lambda app: app.task("tasks")(Order), "is a class"),
        (lambda app: app.task("tasks")(functools.partial(print)), "needs name="),
        (lambda app: app.task("tasks", name="remind")(print), "two tasks named remind"),
        (lambda app: app.task("task")(print), "did you mean 'tasks'"),
        (lambda app: app.handler("tasks")(print), "register it with @app.task"),
        (lambda app: app.batch("tasks")(print), "one call at a time"),
    ],
)
def test_what_could_never_run_is_refused_at_the_start(register, problem):
    app, _ = recording()
    with pytest.raises(ConfigError, match=problem):  # noqa: PT012
        register(app)
        app.application()


def test_a_task_needs_a_route_of_its_format():
    app, _ = recording(format="plain")
    with pytest.raises(ConfigError, match='route tasks needs format = "celery"'):
        app.application()
