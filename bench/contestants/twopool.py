"""`twopool run` on its defaults, timeouts and metrics included, but for the settings that a scene
names. Handlers read `message.data`, so that JSON is parsed as it is for the peers."""

import os
import sqlite3
import sys
import threading
from pathlib import Path
from typing import Any

import uvloop

from bench.job import Letter, payload
from bench.order import Order
from bench.probe import DONE
from bench.work import cells, handle, handle_async, job, keep_publishing, keep_publishing_async
from twopool import App, Message
from twopool.cli.main import main

BULK = 5000

config = Path(job.folder, "twopool.toml")
routes = "".join(f"[routes.{route}]\n" for route in job.route_names)
config.write_text(f'namespace = "bench"\n[defaults]\n{job.toml}\n{routes}')
os.environ.update(TWOPOOL_URL=job.url, TWOPOOL_CONFIG=str(config))
if job.dedup_url:
    os.environ["TWOPOOL_DEDUP_URL"] = job.dedup_url
app = App()


async def untyped(message: Message) -> None:
    await handle_async(message.data)


async def typed(message: Message[Order]) -> None:
    await handle_async(vars(message.data))


def plain(message: Message) -> None:
    handle(message.data)


async def folded(message: Message) -> None:
    cells[DONE] += message.copies if message.data else 0


async def batched(batch: list[Message]) -> None:
    cells[DONE] += len([message.data for message in batch])


class Orders:
    """An SQLite table that takes one durable transaction a call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(Path(job.folder, "orders.db"), check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, total)")

    def save_many(self, batch: list[Message]) -> None:
        rows = [message.data for message in batch]
        with self._lock:
            with self._database:
                self._database.executemany("REPLACE INTO orders VALUES (:id, :total)", rows)
            cells[DONE] += len(rows)

    def save(self, message: Message) -> None:
        self.save_many([message])


def chosen_handler() -> Any:
    if job.handler == "sqlite":
        return Orders().save_many if job.batch else Orders().save
    if job.batch:
        return batched
    return {"typed": typed, "folded": folded}.get(job.handler, plain if job.plain else untyped)


def command(*arguments: str) -> None:
    """What the `twopool` script does, without the wait for a second interpreter."""
    sys.argv = ["twopool", *arguments]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise


async def _sample(letter: Letter) -> None:
    lanes: dict[str, dict[str, Any]] = {
        "fresh": {},
        "retried": {"pool": "secondary"},
        "scheduled": {"delay": job.delay},
    }
    async with app:
        for route in job.route_names:
            data = payload(job.size, letter.do)
            await app.publish(route, data, headers=job.extra_headers, **lanes[letter.lane])


async def _publish(route: str) -> None:
    async with app:
        if job.publisher == "one":
            await keep_publishing_async(lambda data: app.publish(route, data))
        bulk = [payload(job.size)] * BULK
        while True:
            await app.publish_many(route, bulk)
            cells[DONE] += BULK


def work(pool: str) -> None:
    for route in job.route_names:
        (app.batch if job.batch else app.handler)(route)(chosen_handler())
    command("run", f"{__name__}:app", *(["--http", job.http] if job.http else []))


def sample(letter: Letter) -> None:
    command("declare")
    uvloop.run(_sample(letter))


def publish() -> None:
    route = job.route_names[0]
    if job.publisher == "sync":
        keep_publishing(lambda data: app.publish_sync(route, data))
    uvloop.run(_publish(route))
