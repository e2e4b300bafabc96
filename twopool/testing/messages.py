"""A `Message` with no broker or worker behind it, for calling a handler directly."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from twopool.clock import Clock
from twopool.envelope import Envelope
from twopool.errors import ConfigError
from twopool.headers import QueueRole
from twopool.message import Message, PoolContext
from twopool.publisher.draft import Draft
from twopool.publisher.options import Options
from twopool.topology.names import Names
from twopool.wire.frames import Delivery

T = TypeVar("T")

_NO_ADDRESS = b"\0\0"  # an empty exchange and routing key


def message(
    data: T,
    *,
    attempt: int = 1,
    pool: Literal["primary", "secondary"] | None = None,
    state: object = None,
    copies: int = 1,
    redelivered: bool = False,
    stopping: bool = False,
    exchange: str = "",
    routing_key: str = "",
    key: str | None = None,
    group: str | None = None,
    headers: Mapping[str, Any] | None = None,
    message_id: str | None = None,
    correlation_id: str | None = None,
    content_type: str | None = None,
    type: str | None = None,
) -> Message[T]:
    """Its `data` is what you give, and its `body` what `publish` would send, or else refuse.

    Left unset, `pool` is the one in which that attempt would run.
    """
    if attempt < 1 or copies < 1:
        raise ConfigError("attempt= and copies= count from 1")
    options = Options(pool=pool, key=key, group=group, headers=headers, type=type)
    options |= {"message_id": message_id, "correlation_id": correlation_id}
    options |= {"content_type": content_type}
    _, (_, _, properties, body) = Draft(Names("test"), "test", options, Clock()).message(data)
    delivery = Delivery(1, redelivered, _NO_ADDRESS, properties, body)
    envelope = Envelope.open(delivery)
    envelope.headers = envelope.headers.replace(
        attempts=attempt - 1, exchange=exchange, routing_key=routing_key
    )
    role = QueueRole(pool or ("primary" if attempt == 1 else "secondary"))
    context = PoolContext(role, state, lambda _body, _properties: data, (stopping,))
    made: Message[T] = Message(delivery, envelope, context)
    made.copies = copies
    return made
