"""Looking at parked messages, and replaying or deleting them."""

from functools import cached_property
from typing import IO, TYPE_CHECKING, NamedTuple

from twopool.broker.port import Sender
from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole, Reason
from twopool.operate.messages.base import Messages, Reader
from twopool.operate.messages.message import Facts, StoredMessage
from twopool.operate.messages.rewriter import Rewriter
from twopool.operate.parked import export_line
from twopool.operate.parked.message import REASONS, Origin, ParkedMessage
from twopool.reading.glance import header_names
from twopool.reading.scan import Copy, Scan
from twopool.wire.frames import Delivery

if TYPE_CHECKING:
    from twopool.operate.parked.edits import Edits


class Replay(NamedTuple):
    replayed: int
    left_expired: int


class Parked(Messages):
    """What was parked when the command began."""

    KIND = "parked"
    REASONS = REASONS
    DEFAULT_BY = ("route", "reason", "error")

    async def export(self, file: IO[bytes]) -> int:
        """The file must not be one whose writes can wait for a person, such as a pipe."""
        return await self.look(lambda messages: file.writelines(map(export_line.write, messages)))

    async def replay(self, *, expired: bool = False, edits: "Edits | None" = None) -> Replay:
        """To the secondary pool, with fresh attempts. With `edits`, only those, as edited."""
        left = 0
        copies: dict[int, Copy] = {}
        rewriter = Rewriter(
            lambda message: self._seal_afresh(*message.opened),
            "delivery_mode",
            *header_names("sent", "replayed"),
        )

        def is_wanted(message: StoredMessage) -> bool:
            nonlocal left
            facts = message.facts
            if edits is None and message.plain_layout and not self._has_expired(facts):
                sealed = rewriter.copy(message)
            elif (opened := message.opened if edits is None else edits.take(message.ref)) is None:
                return False
            elif expired or not self._has_expired(opened[1]):
                sealed = self._seal_afresh(*opened)
            else:
                left += 1
                return False
            copies[message.delivery.tag] = self._to_secondary(facts.route, sealed)
            return True

        async def send(scan: Scan, _: list[StoredMessage]) -> None:
            await scan.move(copies)
            copies.clear()

        return Replay(await self._go_through(send, is_wanted), left)

    def _has_expired(self, about: Facts | Headers) -> bool:
        is_past = about.expires is not None and about.expires < self._began_ms
        return is_past or about.reason == Reason.EXPIRED

    def _seal_afresh(self, envelope: Envelope, headers: Headers) -> tuple[bytes, bytes]:
        """It counts as sent now, so that no earlier cancel of its id reaches it."""
        expires, now = None if self._has_expired(headers) else headers.expires, self._began_ms
        return envelope.seal(headers.afresh().replace(expires=expires, sent=now, replayed=now))

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        names = self._live.names
        return {
            name: Origin(
                name,
                names.queue(name, QueueRole.PRIMARY),
                route.primary.demote_after,
                self._began_ms,
            )
            for name, route in self._live.config.routes.items()
            if self._selection.route in (None, name)
        }

    def _queues(self) -> list[str]:
        return [self._live.names.queue(route, QueueRole.PARKED) for route in self._origins]

    def _open(self, route: str, delivery: Delivery) -> StoredMessage:
        return ParkedMessage(self._origins[route], delivery)

    def _scan(self, queue: str, sender: Sender | None) -> tuple[Scan, Reader]:
        live, began_ms = self._live, self._began_ms
        origin = self._origins[str(live.names.route_of(queue))]
        scan, seen = Scan(live.session, sender, queue, live.progress.step), 0

        def read(deliveries: list[Delivery]) -> list[StoredMessage]:
            """Past the count at the start, only a clock tells who was overtaken and who is new."""
            nonlocal seen
            messages: list[StoredMessage] = []
            for delivery in deliveries:
                message = ParkedMessage(origin, delivery)
                if message.facts.replayed != began_ms:
                    seen += 1
                    if seen <= scan.found or (message.facts.since or 0) <= began_ms:
                        messages.append(message)
            return messages

        return scan, read
