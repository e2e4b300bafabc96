import asyncio
import contextvars
import functools
import threading
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel

from tests.support import soon
from tests.support.embedded import QUICK, Runs, parked, running, shop
from twopool import AccessRefused, App, Config, ConfigError, Message, Retry, Router


class Email(BaseModel):
    to: str
    age: int


async def test_a_typed_body_is_validated_and_a_bad_one_is_parked_without_its_values(client):
    app, got = shop(emails={}), []

    @app.handler("emails")
    async def send(message: Message[Email]):
        got.append(message.data)

    async with running(app):
        await app.publish_many("emails", [{"age": "secret"}, b"\xffsecret", Email(to="a", age=3)])
        copies = await parked(client, "emails", 2)
        await soon(lambda: got)
    assert got == [Email(to="a", age=3)]
    assert [copy.header("twopool-reason") for copy in copies] == ["invalid", "invalid"]
    assert "to: missing; age: int_parsing" in copies[0].header("twopool-error")
    assert not any(b"secret" in copy.properties for copy in copies)


async def test_a_bare_message_takes_any_bytes_and_parses_only_when_asked(client):
    app, got = shop(raw={}, parsed={}), []
    raw = Runs(app, "raw")
    app.handler("parsed")(lambda message: got.append(message.data))
    async with running(app):
        await app.publish("raw", b"\x80\x04pickle")
        await app.publish_many("parsed", [b"[" * 100_000, "text"])
        (copy,) = await parked(client, "parsed")
        await soon(lambda: raw and got)
    assert (raw[0].body, got) == (b"\x80\x04pickle", ["text"])
    assert copy.header("twopool-reason") == "invalid"


async def test_plain_handlers_run_in_threads_of_their_own_pool(url):
    app, threads = shop(emails={"primary": {"concurrency": 4}}), {}
    together = threading.Barrier(4)

    @app.handler("emails")
    def send(message):
        if message.pool == "primary":
            together.wait(30)
        threads[threading.get_ident()] = message.pool

    async with running(app):
        await app.publish_many("emails", range(8))
        await app.publish("emails", 8, pool="secondary")
        await soon(lambda: len(threads) == 5)
    assert sorted(threads.values()) == ["primary"] * 4 + ["secondary"]
    assert threading.get_ident() not in threads


async def test_an_async_handler_behind_a_plain_decorator_is_awaited(url):
    app, got = shop(emails={}), []

    async def send(message):
        got.append(message.data)

    app.handler("emails")(functools.wraps(send)(lambda message: send(message)))
    async with running(app):
        await app.publish("emails", 1)
        await soon(lambda: got == [1])


async def test_no_pool_runs_more_than_its_concurrency(url):
    app = shop(emails={"primary": {"concurrency": 7}, "secondary": {"concurrency": 3}})
    now, most, done = {"primary": 0, "secondary": 0}, {}, []

    @app.handler("emails")
    async def send(message):
        now[message.pool] += 1
        most[message.pool] = max(most.get(message.pool, 0), now[message.pool])
        await soon(lambda: sum(most.values()) >= 10)
        await asyncio.sleep(0.005)
        now[message.pool] -= 1
        done.append(message)

    async with running(app):
        for pool in now:
            await app.publish_many("emails", range(100), pool=pool)
        await soon(lambda: len(done) == 200)
    assert most == {"primary": 7, "secondary": 3}


async def test_a_run_past_its_timeout_is_cancelled_and_retried(client):
    app, cancelled = shop(emails={"timeout": "100ms", "retry": QUICK}), []

    @app.handler("emails")
    async def send(message):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(message.attempt)

    async with running(app):
        await app.publish("emails", {})
        (copy,) = await parked(client, "emails")
    assert cancelled == [1, 2, 3]
    assert copy.header("twopool-error").startswith("TimeoutError")


async def test_the_lifespan_is_entered_once_and_outlasts_the_handlers_of_every_router(url):
    events, router = [], Router()

    @asynccontextmanager
    async def resources():
        events.append("enter")
        yield "database"
        events.append("exit")

    app = shop(resources, emails={})
    app.include(router)

    @router.handler("emails")
    async def send(message):
        events.append("begin")
        await asyncio.sleep(0.2)
        events.append(message.state)

    async with running(app, grace=30):
        await app.publish("emails", {})
        await soon(lambda: "begin" in events)
    assert events == ["enter", "begin", "database", "exit"]


@pytest.mark.parametrize("plain", [False, True])
async def test_a_context_variable_does_not_reach_the_next_message(url, plain):
    app, seen = shop(emails={"primary": {"concurrency": 1}}), []
    tenant = contextvars.ContextVar("tenant", default=None)

    def note(message):
        seen.append(tenant.get())
        tenant.set(message.data)

    async def note_async(message):
        note(message)

    app.handler("emails")(note if plain else note_async)
    async with running(app):
        await app.publish_many("emails", range(20))
        await soon(lambda: len(seen) == 20)
    assert seen == [None] * 20


async def takes_the_model(email: Email): ...
async def takes_two(message, other): ...
async def takes_a_socket(message: Message[threading.Event]): ...
async def yields(message):
    yield


@pytest.mark.parametrize(
    ("handler", "text"),
    [
        (takes_the_model, "must take one argument, a Message"),
        (takes_two, "must take one argument"),
        (takes_a_socket, "pydantic cannot validate"),
        (yields, "would run nothing"),
    ],
)
async def test_a_handler_that_could_not_work_is_refused_before_anything_is_declared(
    client, handler, text
):
    app = shop(emails={})
    app.handler("emails")(handler)
    with pytest.raises(ConfigError, match=text):
        await app.run()
    assert not client.exists("shop.emails.primary")


async def test_an_embedded_worker_that_cannot_start_raises_on_entry(url):
    app = App(Config(namespace="shop", routes={"emails": {}}), url=f"{url}-gone")
    Runs(app, "emails")
    with pytest.raises(AccessRefused, match="vhost"):
        async with app.running():
            pytest.fail("entered")


async def test_an_async_handler_behind_a_plain_decorator_is_cancelled_at_its_timeout(client):
    app, cancelled = shop(emails={"timeout": "500ms", "retry": {"attempts": 1}}), asyncio.Event()

    async def send(message):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    app.handler("emails")(lambda message: send(message))
    async with running(app):
        await app.publish("emails", 1)
        await soon(cancelled.is_set)


async def test_a_users_own_kind_of_retry_need_not_call_its_base(client):
    class Busy(Retry):
        def __init__(self): ...

    app = shop(emails={"retry": QUICK})
    runs = Runs(app, "emails", Busy())
    async with running(app):
        await app.publish("emails", 1)
        await parked(client, "emails")
    assert len(runs) == 3


async def test_an_invalid_body_does_not_stand_for_a_valid_copy(client):
    app, got = shop(emails={"dedup": {"key": "json:to"}, "buffer": {"max_wait": 0.5}}), []

    @app.handler("emails")
    async def send(message: Message[Email]):
        got.append(message.data)

    async with running(app):
        await app.publish_many("emails", [{"to": "a", "age": 3}, {"to": "a"}])
        await parked(client, "emails")
        await soon(lambda: got == [Email(to="a", age=3)])
