"""Dramatiq's own worker: one process, 8 threads (its default) or one a slot, `confirm_delivery`,
its default middleware and retries, no logging. It has no setting for quorum queues, so a subclass
declares them; `+classic` is without it. Its messages have no headers: they travel as options."""

import logging
import sys
from typing import Any

import dramatiq
import dramatiq.cli
import dramatiq.worker
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from bench.job import Letter, payload
from bench.work import handle, job, keep_publishing

DELAY_MS = int(job.delay * 1000)


class QuorumBroker(RabbitmqBroker):
    def _build_queue_arguments(self, queue_name: str) -> dict[str, Any]:
        usual = super()._build_queue_arguments(queue_name)  # type: ignore[no-untyped-call]
        return {**usual, "x-queue-type": "quorum"}


broker = (RabbitmqBroker if job.classic else QuorumBroker)(url=job.url, confirm_delivery=True)
dramatiq.set_broker(broker)
actors = [
    dramatiq.actor(
        actor_name=route,
        queue_name=route,
        max_retries=1000,
        min_backoff=DELAY_MS,
        max_backoff=DELAY_MS,
    )(handle)
    for route in job.route_names
]


def work(pool: str) -> None:
    logging.disable()
    dramatiq.worker.QUEUE_PREFETCH = job.prefetch()
    sys.argv = ["dramatiq", __name__, "--processes=1", f"--threads={job.slots or 8}"]
    dramatiq.cli.main()  # type: ignore[no-untyped-call]


def sample(letter: Letter) -> None:
    delay = DELAY_MS if letter.lane == "scheduled" else None
    for actor in actors:
        data = payload(job.size, letter.do)
        actor.send_with_options(args=(data,), delay=delay, **job.extra_headers)


def publish() -> None:
    keep_publishing(actors[0].send)
