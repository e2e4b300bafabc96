"""Noticing producers that ask the broker to reorder an ordered route's messages."""

import logging
from contextlib import suppress

from twopool.pipeline.job import Job
from twopool.wire.properties import Properties
from twopool.wire.tables import Malformed

log = logging.getLogger("twopool.worker")


class Priorities:
    """A delivery does not say where in its queue it was, so a worker can only warn."""

    def __init__(self, route: str) -> None:
        self._route = route
        self._seen: set[bytes | None] = set()

    def sample(self, jobs: list[Job]) -> None:
        """The broker sorts by priority, so the ends of a read are the likeliest to differ."""
        if len(self._seen) > 1:
            return
        for job in jobs[:1] + jobs[1:][-1:]:
            with suppress(Malformed):
                self._seen.add(Properties.parse(job.delivery.properties).fields.get("priority"))
        if len(self._seen) > 1:
            log.warning(
                "route %s keeps order, but its messages have different AMQP priorities, and "
                "RabbitMQ 4 lets a higher one overtake: give a key's messages the same priority",
                self._route,
            )
