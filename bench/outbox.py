"""Measurements of the outbox, on a private PostgreSQL whose commits wait for the disk."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from bench import throughput, waits
from bench.job import SENT, Letter, payload
from bench.results import Figures
from bench.trial import FRESH_PER_SECOND, Trial
from tests.support.postgres import Postgres
from twopool.outbox import Outbox

BACKLOG = 80_000

outbox = Outbox(sa.MetaData())


@contextmanager
def _database(trial: Trial) -> Iterator[sa.Connection]:
    server: Any = Postgres(durable=True)  # type: ignore[no-untyped-call]
    with server:
        url = server.url("postgres").replace("://", "+psycopg://")
        trial.job = replace(trial.job, outbox_url=url)
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        outbox.table.create(engine)
        with engine.connect() as connection:
            yield connection
            trial.stop()


def backlog(trial: Trial) -> Figures:
    """The clock starts once a tenth is in the queue. Any other contestant just publishes."""
    if trial.entrant.module != "outbox":
        return throughput.publish(trial)
    [sample] = trial.capture(Letter())
    count, route = int(BACKLOG * trial.scale), trial.job.route_names[0]

    def queued() -> int:
        return trial.client.inspect(sample.queue)[0]

    with _database(trial) as connection:
        outbox.publish_many(connection, route, [payload(trial.job.size)] * count)
        connection.commit()
        trial.start_publisher()
        trial.expect("a tenth to be queued", lambda: queued() >= count // 10)
        first = replace(trial.read(), done=queued())
        trial.expect("all to be queued", lambda: queued() >= count)
        last = replace(trial.read(), done=count)
        trial.expect(
            "no row to be left",
            lambda: not connection.scalar(sa.select(outbox.table.c.id).limit(1)),
        )
        if queued() != count:
            raise trial.failure("it published some rows twice")
    return throughput.between(first, last) | {"messages": count}


def wait(trial: Trial) -> Figures:
    """From just before the row is written and committed, to the start of its handler."""
    [sample] = trial.capture(waits.TIMED)
    data, route = payload(trial.job.size, "timed"), trial.job.route_names[0]

    def stream(seconds: float) -> list[int]:
        # A little off the relay's own rhythm, so that every phase of its poll is met.
        begin, sent = time.monotonic(), []
        for number in range(int(seconds * FRESH_PER_SECOND)):
            time.sleep(max(0, begin + 1.37 * number / FRESH_PER_SECOND - time.monotonic()))
            sent.append(time.monotonic_ns())
            outbox.publish(connection, route, data | {"sent": str(sent[-1]).zfill(len(SENT))})
            connection.commit()
        return sent

    with _database(trial) as connection:
        trial.start_publisher()
        trial.start_worker()
        trial.await_consumer(sample)
        warm_up = stream(0.3)
        trial.expect("the first messages", lambda: warm_up[-1] in trial.probe.starts())
        return waits.of(trial, stream(waits.SECONDS * trial.scale))
