"""The byte limit of one subscription.

RabbitMQ limits deliveries by count alone, so a prefetch that suited small messages may bring
gigabytes. The excess waits on disk. Handing it back would count as a failed delivery and change
the order, and leaving it in the socket would stop every other channel, and the heartbeats.
"""

import asyncio
import itertools
import time
from collections.abc import Iterable

from twopool.broker.backoff import log
from twopool.broker.port import Receiver
from twopool.broker.spool import Spool
from twopool.wire.frames import Delivery

MOST_BYTES = 64 << 20


class Inbox:
    """Passes deliveries on in order, as their bytes fit. `at_least` so many always do."""

    def __init__(self, receiver: Receiver, at_least: int = 1) -> None:
        self.fault: str | None = None  # why deliveries are being dropped
        self.is_closed = False
        self.waited, self.weight = 0.0, 0  # of those that were passed on last
        self._loop = asyncio.get_running_loop()
        self._receiver = receiver
        self._at_least = max(at_least, 1)
        self._sizes: dict[int, int] = {}  # by tag, of what was passed on
        self._bytes = 0
        self._spool = Spool()
        self._draining: asyncio.Handle | None = None

    @property
    def spooled(self) -> int:
        return len(self._spool)

    @property
    def is_empty(self) -> bool:
        return not self._sizes and not self._spool

    def add(self, deliveries: list[Delivery], settled: Iterable[int] = ()) -> None:
        """If room is short, it first forgets the `settled`, which it is yet to be told of."""
        if self.fault is not None or self.is_closed:
            return  # none may overtake the one that was dropped
        if not self._spool:
            sizes = {each.tag: len(each.body) + len(each.properties) for each in deliveries}
            if self._bytes + (weight := sum(sizes.values())) <= MOST_BYTES:
                self._sizes.update(sizes)
                self._bytes += weight
                self.waited, self.weight = 0, weight
                self._receiver(deliveries)
                return
        self.forget(settled)
        self._add_singly(deliveries)

    def forget(self, tags: Iterable[int]) -> None:
        """These no longer take up memory. A tag may be named twice."""
        self._bytes -= sum(map(self._sizes.pop, tags, itertools.repeat(0)))
        if self._spool and self._draining is None:
            self._draining = self._loop.call_soon(self._drain)

    def close(self) -> None:
        self.is_closed = True
        self._spool.clear()

    def _add_singly(self, deliveries: list[Delivery]) -> None:
        passed = []
        try:
            for delivery in deliveries:
                size = len(delivery.body) + len(delivery.properties)
                if not self._spool and self._fits(size):
                    passed.append(self._counted(delivery, size))
                else:
                    self._spool.put(delivery)
        except OSError as error:
            self._fail(error)
        self._pass_on(passed, waited=0)

    def _drain(self) -> None:
        self._draining = None
        spool, passed = self._spool, []
        waited = time.monotonic() - spool.next_arrived if spool else 0
        try:
            while spool and self._fits(size := spool.next_size):
                passed.append(self._counted(spool.take(), size))
        except OSError as error:
            self._fail(error)
            spool.clear()
        self._pass_on(passed, waited)

    def _fits(self, size: int) -> bool:
        return self._bytes + size <= MOST_BYTES or len(self._sizes) < self._at_least

    def _counted(self, delivery: Delivery, size: int) -> Delivery:
        self._sizes[delivery.tag] = size
        self._bytes += size
        return delivery

    def _pass_on(self, deliveries: list[Delivery], waited: float) -> None:
        if deliveries:
            self.waited, self.weight = waited, sum(self._sizes[each.tag] for each in deliveries)
            self._receiver(deliveries)

    def _fail(self, error: OSError) -> None:
        self.fault = (
            f"it delivered more than {MOST_BYTES >> 20} MiB at once, and the rest cannot wait in a "
            f"temporary file ({error.strerror or error}); TMPDIR names the folder for that"
        )
        log.warning("messages will go back to their queue: %s", self.fault)
