"""Looking at the messages that wait, and running or deleting them."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import ClassVar

from twopool.broker.port import Sender
from twopool.clock import Clock
from twopool.operate.messages.base import Messages, Reader
from twopool.operate.messages.message import StoredMessage
from twopool.operate.messages.rewriter import Rewriter
from twopool.operate.waiting.message import REASONS, WaitingMessage
from twopool.policy.ladder import LEVELS
from twopool.reading.expiries import Expiries
from twopool.reading.glance import header_names
from twopool.reading.looks import noted_look
from twopool.reading.scan import Scan
from twopool.wire.frames import Delivery

# The rest of a look takes no longer than this, so only those that move sooner can be met again.
HORIZON_MS = 120_000


class Waiting(Messages):
    """The levels are read from the top down, as messages fall, so that none slips past."""

    KIND = "waiting"
    REASONS: ClassVar[tuple[str, ...]] = REASONS
    DEFAULT_BY = ("route", "reason", "error", "group")

    _level = LEVELS
    _expiries: Expiries

    async def run(self) -> int:
        """Make them due now. They keep their attempts, and go to the secondary pool."""
        routes = self._live.config.routes
        rewriter = Rewriter(self._seal_due, "delivery_mode", *header_names("due", "replayed"))

        async def send(scan: Scan, messages: list[StoredMessage]) -> None:
            copies = {
                each.delivery.tag: self._to_secondary(each.facts.route, rewriter.copy(each))
                for each in messages
            }
            await scan.move(copies)

        return await self._go_through(send, lambda message: message.facts.route in routes)

    def _seal_due(self, message: StoredMessage) -> tuple[bytes, bytes]:
        envelope, headers = message.opened
        headers = headers.replace(due=self._began_ms, replayed=self._began_ms)
        if message.names_its_origin:  # the rewriter needs all of one layout to be treated alike
            return envelope.seal(headers)
        return envelope.seal(headers, home=(self._live.names.namespace, message.facts.route))

    def _queues(self) -> list[str]:
        return list(reversed(self._live.names.ladder_queues))

    def _reading(self) -> AbstractAsyncContextManager[None]:
        return noted_look(self._live.session, self._live.sender, self._live.names)

    def _open(self, route: str, delivery: Delivery) -> StoredMessage:
        return WaitingMessage(delivery)

    def _scan(self, queue: str, sender: Sender | None) -> tuple[Scan, Reader]:
        live = self._live
        self._level = level = live.names.ladder_queues[queue]
        batch: list[WaitingMessage] = []

        def estimate(deliveries: list[Delivery]) -> list[int | None]:
            batch[:] = map(WaitingMessage, deliveries)
            return [message.leaves(level) for message in batch]

        def read(_: list[Delivery]) -> list[StoredMessage]:
            """The scan has just estimated these. One that was run and failed again is left."""
            return [message for message in batch if message.facts.replayed != self._began_ms]

        self._expiries = Expiries(estimate)
        return Scan(live.session, sender, queue, live.progress.step, self._expiries), read

    def _first_sight(self) -> Callable[[StoredMessage], bool]:
        """A message may fall to a lower level before that is read. Twins each count."""
        above: Counter[int] = Counter()
        here: Counter[int] = Counter()
        level, horizon = self._level, 0

        def is_new(message: StoredMessage) -> bool:
            nonlocal level, horizon
            if level != self._level:
                level, horizon = self._level, Clock().unix_ms() + HORIZON_MS
                above.update(here)
                here.clear()
            delivery = message.delivery
            fingerprint = hash((message.facts, delivery.body))
            was_seen = fingerprint in above and above[fingerprint] > 0
            if was_seen:
                above[fingerprint] -= 1
            if self._expiries.at(delivery.tag) < horizon:
                here[fingerprint] += 1
            return not was_seen

        return is_new
