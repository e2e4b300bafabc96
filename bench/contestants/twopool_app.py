"""The application that twopool's worker imports."""

import sqlite3
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from bench.order import Order
from bench.probe import DONE
from bench.work import handle, handle_async, job, probe
from twopool import App, Message

app = App()


async def untyped(message: Message) -> None:
    await handle_async(message.data)


async def typed(message: Message[Order]) -> None:
    await handle_async(vars(message.data))


def plain(message: Message) -> None:
    handle(message.data)


async def folded(message: Message) -> None:
    probe.cells[DONE] += message.copies if message.data else 0


async def batched(batch: list[Message]) -> None:
    probe.cells[DONE] += len([message.data for message in batch])


class Orders:
    """An SQLite table that takes one durable transaction a call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(Path(job.folder, "orders.db"), check_same_thread=False)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, total)")
        return database

    def save_many(self, batch: list[Message]) -> None:
        rows = [message.data for message in batch]
        with self._lock:
            with self._database:
                self._database.executemany("REPLACE INTO orders VALUES (:id, :total)", rows)
            probe.cells[DONE] += len(rows)

    def save(self, message: Message) -> None:
        self.save_many([message])


def chosen_handler() -> Any:
    if job.handler == "sqlite":
        return Orders().save_many if job.batch else Orders().save
    if job.batch:
        return batched
    return {"typed": typed, "folded": folded}.get(job.handler, plain if job.plain else untyped)


for route in job.route_names:
    (app.batch if job.batch else app.handler)(route)(chosen_handler())
