"""Database connections around a run, as Django keeps them around a request."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from twopool.publisher import stand_in

_opened: ContextVar[list[bool]] = ContextVar("opened")


@contextmanager
def in_thread() -> Iterator[None]:
    db.reset_queries()
    db.close_old_connections()
    try:
        yield
    finally:
        # A test's database cannot be dropped while a thread holds a connection to it.
        db.connections.close_all() if stand_in.current else db.close_old_connections()


@asynccontextmanager
async def in_task() -> AsyncIterator[None]:
    """The run's queries get a thread of their own, or else every run's would queue for one."""
    opened: list[bool] = []
    token = _opened.set(opened)
    try:
        async with ThreadSensitiveContext():
            try:
                yield
            finally:
                if opened:
                    await sync_to_async(db.connections.close_all)()
    finally:
        _opened.reset(token)


@receiver(connection_created)
def _note_connection(**_: object) -> None:
    _opened.get([]).append(True)
