"""What may be a handler, a key function or a hook, and what its result or its error means."""

import asyncio
import functools
import sqlite3
import typing
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Annotated

import pytest
from pydantic import BaseModel, v1
from typing_extensions import TypeAliasType

from tests.support.apps import one_route, taking
from twopool import ConfigError, Message, Park, Retry
from twopool.testing import Harness


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def passing_async(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def generator(message):
    yield


async def async_generator(message):
    yield


class Yielding:
    def __call__(self, message):
        yield


class Job:
    def __init__(self, message):
        pass


def outcome(handler, body=None, **options):
    """The error that parked the message, or None."""
    with Harness(one_route(handler, **options)) as harness:
        harness.publish("work", body or {"to": "ann"})
        harness.drain()
        return next((parked.error for parked in harness.parked("work")), None)


NEVER_RUN = [
    (generator, "has a `yield`"),
    (async_generator, "has a `yield`"),
    (functools.partial(generator), "generator has a `yield`"),
    (Yielding(), "has a `yield`"),
    (functools.partial(Yielding()), "has a `yield`"),
    (Job, "Job is a class"),
    (functools.partial(Job), "Job is a class"),
    (lambda: None, "must take one argument"),
    (lambda message, db: None, "missing a required argument: 'db'"),
]


@pytest.mark.parametrize(("function", "cause"), NEVER_RUN)
def test_a_handler_or_hook_that_could_never_work_is_refused_at_start(function, cause):
    with pytest.raises(ConfigError, match=cause):
        outcome(function)
    app = one_route()
    app.on_park(function)
    with pytest.raises(ConfigError, match=cause), Harness(app):
        pass


async def async_key(message):
    return 1


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (async_key, "not async"),
        (generator, "`yield`"),
        ("json:id", "dedup.key"),
        (lambda: 1, "one"),
    ],
)
def test_a_key_function_that_could_never_work_is_refused_at_start(key, cause):
    with pytest.raises(ConfigError, match=cause):
        outcome(None, key=key, kind="reference")


UNFINISHED = [
    (passing(generator), "a generator"),
    (passing(async_generator), "a generator"),
    (passing_async(generator), "a generator"),
    (passing_async(passing_async(async_generator)), "a generator"),
    (contextmanager(generator), "a context manager"),
    (asynccontextmanager(async_generator), "a context manager"),
    (lambda message: map(print, message.data), "an iterator"),
    (lambda message: passing(print), "a function"),
]


@pytest.mark.parametrize(("function", "cause"), UNFINISHED)
def test_a_call_that_only_promises_work_has_failed(function, cause, caplog):
    app = one_route(function)
    app.on_park(function if cause != "an iterator" else lambda _: map(print, ""))
    with Harness(app) as harness:
        harness.publish("work", [1])
        harness.drain()
        assert f"TypeError: the call returned {cause}" in harness.parked("work")[0].error
    (record,) = [each for each in caplog.records if each.getMessage() == "on_park failed"]
    assert cause in str(record.exc_info[1])


async def refuse(message):
    raise Park("it ran")


class Later:
    def __await__(self):
        return refuse(None).__await__()


def failed_future(message):
    future = Future()
    future.set_exception(Park("it ran"))
    return future


@pytest.mark.parametrize(
    "handler",
    [
        passing(refuse),
        passing_async(refuse),
        passing(passing_async(passing_async(refuse))),
        passing_async(lambda message: asyncio.ensure_future(refuse(message))),
        lambda message: Later(),
        failed_future,
    ],
)
def test_work_that_is_returned_unawaited_is_awaited(handler):
    assert outcome(handler) == "Park: it ran"


class Row:
    """As in some ORMs, awaiting it gives it back."""

    def __await__(self):
        yield from ()
        return self


def query(message):
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute("select 1")


@pytest.mark.parametrize(
    "handler",
    [
        query,
        lambda _: Row(),
        lambda _: False,
        functools.wraps(generator)(lambda m: [*generator(m)]),
    ],
)
def test_what_finished_work_returns_is_a_success(handler):
    assert outcome(handler) is None


def raising_together(*errors):
    async def fail(error):
        raise error

    async def handler(message):
        if message.pool == "primary":
            async with asyncio.TaskGroup() as group:
                for error in errors:
                    group.create_task(fail(error))

    return handler


@pytest.mark.parametrize(
    ("errors", "reason", "text"),
    [
        ([Park("no")], "rejected", "Park: no"),
        ([ExceptionGroup("inner", [Park("no")])], "rejected", "Park: no"),
        ([Retry(count=False), OSError("down"), Park("no")], "rejected", "Park: no"),
        ([Retry(count=False), OSError("down")], "exhausted", "OSError: down"),
        (
            [OSError("down"), KeyError(1), OSError("down")],
            "exhausted",
            "OSError: down; KeyError: 1",
        ),
        ([Retry(9, count=False), Retry()], "exhausted", "Retry: the handler asked for a retry"),
    ],
)
def test_errors_from_a_task_group_mean_what_they_say(errors, reason, text):
    with Harness(one_route(raising_together(*errors))) as harness:
        harness.publish("work", 1)
        (parked,) = harness.parked("work")
        assert (parked.reason, parked.error) == (reason, text)


def test_uncounted_retries_from_a_task_group_wait_for_the_longest_and_spend_nothing():
    handler = raising_together(Retry(2, count=False), Retry(8, count=False))
    with Harness(one_route(handler)) as harness:
        harness.publish("work", 1)
        harness.drain()
        last = harness.runs[-1]
        assert (round(last.at), last.message.attempt, last.succeeded) == (8, 1, True)


class Email(BaseModel):
    to: str


EmailMessage = TypeAliasType("EmailMessage", Message[Email])


def injecting_last(function):
    return functools.wraps(function)(lambda message: function(message, "db"))


def injecting_first(function):
    return functools.wraps(function)(lambda *args: function("db", *args))


def injecting_by_name(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, db="db", **kwargs))


def report(message):
    raise Park(message.data.to)


@injecting_last
def db_last(message: Message[Email], db: "OnlyForTypeCheckers"):  # noqa: F821
    report(message)


@injecting_first
async def db_first(db, message: "Message[Email]") -> "OnlyForTypeCheckers":  # noqa: F821
    report(message)


@injecting_by_name
def db_by_name(message: Message["Email"], *, db: str):
    report(message)


class Mailer:
    def __call__(self, message: Message["Email"]):
        report(message)

    def send(self, sender, message: Annotated[Message[Email], "note"] | None):
        report(message)

    def aliased(self, message: EmailMessage):
        report(message)


@pytest.mark.parametrize(
    "handler",
    [
        db_last,
        db_first,
        db_by_name,
        Mailer(),
        functools.partial(Mailer().send, 1),
        Mailer().aliased,
    ],
)
def test_the_declared_type_is_found_however_it_is_written(handler):
    assert outcome(handler) == "Park: ann"


def test_a_batch_may_quote_its_type():
    def handler(batch: Sequence[Message["Email"]]):
        report(batch[0])

    assert outcome(handler, batch=True) == "Park: ann"


class Old(v1.BaseModel):
    to: str


class Unfinished(BaseModel):
    to: "Nowhere"  # noqa: F821


class Plain(typing.TypedDict):
    to: str


def takes_the_body(email: Email):
    pass


def takes_a_list(batch: list[Message]):
    pass


@pytest.mark.filterwarnings("ignore:Mixing V1")
@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (taking(Old), "Old is a pydantic.v1 model"),
        (taking(list[Old]), "Old is a pydantic.v1 model"),
        (taking(Unfinished), "name 'Nowhere' is not defined"),
        (taking("Nowhere"), "name 'Nowhere' is not defined"),
        (taking(Job), "Unable to generate pydantic-core schema for .*Job"),
        (takes_the_body, r"write Message\[YourType\]"),
        (passing(takes_the_body), r"write Message\[YourType\]"),
        (takes_a_list, "a list needs @batch"),
    ],
)
def test_a_type_that_no_body_could_fit_is_refused_with_its_cause(handler, cause):
    with pytest.raises(ConfigError, match=cause):
        outcome(handler)


def test_the_standard_typed_dict_is_a_body_type():
    assert outcome(taking(Plain)) is None
