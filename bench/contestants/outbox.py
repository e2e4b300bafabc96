"""`twopool relay` on its defaults, through SQLAlchemy and psycopg, beside twopool's worker."""

import os

from bench.contestants.twopool import command, sample, work
from bench.work import job

__all__ = ["publish", "sample", "work"]


def publish() -> None:
    os.environ["TWOPOOL_OUTBOX_URL"] = job.outbox_url
    command("relay", "bench.outbox")
