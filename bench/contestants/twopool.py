"""`twopool run` on its defaults, handler processes, timeouts and metrics included, but for the
settings that a scene names. Handlers read `message.data`, so that JSON is parsed as it is for the
peers. `released` is version 0.1.0 (commit 2dab5b4), taken from git, on the same libraries."""

import asyncio
import os
import sys
from itertools import count, cycle
from pathlib import Path
from typing import Any

import uvloop

from bench.job import Letter, payload
from bench.probe import DONE
from bench.work import IN_FLIGHT, job, keep_publishing, keep_publishing_async, probe

BULK = 5000
GROUPS = 1000

config = Path(job.folder, f"twopool-{os.getpid()}.toml")
routes = "".join(f"[routes.{route}]\n" for route in job.route_names)
config.write_text(f'namespace = "bench"\n[defaults]\n{job.toml}\n{routes}')
os.environ.update(TWOPOOL_URL=job.url, TWOPOOL_CONFIG=str(config))
if job.dedup_url:
    os.environ["TWOPOOL_DEDUP_URL"] = job.dedup_url


def command(*arguments: str) -> None:
    """What the `twopool` script does, without the wait for a second interpreter."""
    from twopool.cli.main import main

    sys.argv = ["twopool", *arguments]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise


def _app() -> Any:
    """Imported late, since a worker's main process does not have it."""
    from bench.contestants.twopool_app import app

    return app


async def _sample(letter: Letter) -> None:
    lanes: dict[str, dict[str, Any]] = {
        "fresh": {},
        "retried": {"pool": "secondary"},
        "scheduled": {"delay": job.delay},
    }
    async with (app := _app()):
        for route in job.route_names:
            data = payload(job.size, letter.do)
            await app.publish(route, data, headers=job.extra_headers, **lanes[letter.lane])


async def _publish(route: str) -> None:
    async with (app := _app()):
        if job.publisher == "one":
            await keep_publishing_async(lambda data: app.publish(route, data))
        if job.publisher == "grouped":
            groups = cycle([f"customer-{number}" for number in range(GROUPS)])
            await keep_publishing_async(lambda data: app.publish(route, data, group=next(groups)))
        if job.publisher == "options":
            ids = map(str, count())
            await keep_publishing_async(
                lambda data: app.publish(route, data, key=next(ids), headers={"request": next(ids)})
            )
        bulk = [payload(job.size)] * BULK
        while True:
            await app.publish_many(route, bulk)
            probe.cells[DONE] += BULK


async def _flood(messages: int, delay: float) -> None:
    data, left = payload(job.size), iter(range(messages))

    async def one_after_another() -> None:
        for _ in left:
            await app.publish(job.route_names[-1], data, delay=delay)

    async with (app := _app()):
        await asyncio.gather(*(one_after_another() for _ in range(IN_FLIGHT)))


def work(pool: str) -> None:
    command("run", f"{__name__}_app:app", *(["--http", job.http] if job.http else []))


def sample(letter: Letter) -> None:
    command("declare")
    uvloop.run(_sample(letter))


def flood(messages: str, delay: str) -> None:
    uvloop.run(_flood(int(messages), float(delay)))


def publish() -> None:
    route, app = job.route_names[0], _app()
    if job.publisher == "sync":
        keep_publishing(lambda data: app.publish_sync(route, data))
    uvloop.run(_publish(route))
