"""From a call of `publish` to a row, and from the row to a message. Rows are a stored format."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple, TypedDict

from twopool.broker.port import Sealed
from twopool.envelope import Envelope
from twopool.headers import QueueRole
from twopool.observe import tracing
from twopool.policy import moves
from twopool.policy.volume import Volume
from twopool.publisher import Options, stand_in
from twopool.publisher.bulk import check_many
from twopool.publisher.draft import Draft
from twopool.topology.names import Names
from twopool.wire.frames import Delivery, address

TABLE = "twopool_outbox"


class State(StrEnum):
    """A row that was published is deleted, so it has no state."""

    READY = "ready"
    BLOCKED = "blocked"  # its route takes no messages, and this row is tried until it does
    BEHIND = "behind"  # it waits for its route's blocked row
    REFUSED = "refused"  # the broker will never take it


class NewRow(TypedDict):
    """What a caller's transaction writes."""

    state: str
    created_ms: int
    namespace: str  # empty for that of the relay's own configuration
    route: str
    pool: str
    message_id: str  # only for people: the message's own is in its properties
    properties: bytes  # as AMQP encodes them, headers included
    body: bytes


class Row(NamedTuple):
    """What a relay reads."""

    id: int
    state: str
    namespace: str
    route: str
    pool: str
    properties: bytes
    body: bytes

    def delivery(self, names: Names) -> Delivery:
        return Delivery(0, False, address(names.exchange, self.route), self.properties, self.body)

    def seal(self, names: Names, now_ms: int, volume: Volume) -> Sealed:
        """A scheduled message enters the ladder with what is left of its delay."""
        if self.pool == QueueRole.PRIMARY:
            return names.exchange, self.route, self.properties, self.body
        envelope = Envelope.open(self.delivery(names))
        headers = envelope.headers.replace(exchange=names.exchange)
        delay_ms = moves.schedule(headers, now_ms).delay_ms
        last = volume.add(self.route, delay_ms, now_ms)
        exchange, key, marks = names.target(self.route, QueueRole.SECONDARY, delay_ms, last)
        return exchange, key, *envelope.seal(headers, marks)


def new_row(namespace: str, route: str, data: object, options: Options) -> tuple[str, NewRow]:
    """The message's id, and its row."""
    (row,), (message_id,) = _rows(namespace, route, [data], options)
    return message_id, row


def new_rows(namespace: str, route: str, items: Iterable[object], options: Options) -> list[NewRow]:
    check_many(items, options)
    return _rows(namespace, route, items, options)[0]


def _rows(
    namespace: str, route: str, items: Iterable[object], options: Options
) -> tuple[list[NewRow], list[str]]:
    clock = stand_in.clock()
    draft = Draft(Names(namespace), route, options, clock)
    if tracing.is_on():
        from twopool.observe import spans

        draft.carry(spans.carrier())
    messages = [draft.message(data) for data in items]
    rows = [
        NewRow(
            state=State.READY.value,
            created_ms=clock.unix_ms(),
            namespace=namespace,
            route=route,
            pool=draft.pool.value,
            message_id=storable(message_id)[:255],
            properties=properties,
            body=body,
        )
        for message_id, (_, _, properties, body) in messages
    ]
    return rows, [message_id for message_id, _ in messages]


def as_read(row: NewRow) -> Row:
    return Row._make({"id": 0, **row}[name] for name in Row._fields)


def storable(text: str) -> str:
    """PostgreSQL takes neither a NUL nor what is not UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
