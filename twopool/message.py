"""A message, as a handler sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

from typing_extensions import TypeVar

from twopool.bodies.decode import Decoder, decode_json
from twopool.envelope import Envelope, text_header
from twopool.errors import unwrap_group
from twopool.headers import QueueRole
from twopool.wire import tables
from twopool.wire.frames import Delivery

T_co = TypeVar("T_co", covariant=True, default=Any)


@dataclass(frozen=True, slots=True, repr=False)
class PoolContext:
    """What all of one pool's messages have in common."""

    pool: QueueRole = QueueRole.PRIMARY
    state: Any = None
    decode: Decoder = decode_json
    stop_flag: Sequence[float] = (0,)  # shared memory, so that a blocked event loop sees it too


NO_POOL = PoolContext()  # for a message that no handler will see


class Message(Generic[T_co]):
    """Every run of a message sees the body, properties and address that it was sent with."""

    copies = 1
    """How many deliveries this one stands for after folding, itself included."""

    _group: str | None = None  # as the route reads it

    def __init__(
        self, delivery: Delivery, envelope: Envelope | None = None, context: PoolContext = NO_POOL
    ) -> None:
        """The `envelope` may be left out only for a delivery that `is_plain`."""
        self._delivery = delivery
        self._opened = envelope
        self._context = context
        self._data: Any = ...
        self.failure: BaseException | None = None
        """What `fail` was given."""
        self.body = delivery.body if envelope is None else envelope.body
        self.pool = context.pool
        self.state = context.state
        """The value of the app's `lifespan`."""

    @property
    def data(self) -> T_co:
        """The body as the declared type, or as parsed JSON."""
        data: T_co = self._data
        if data is ...:
            data = self._data = self._context.decode(self.body, self._delivery.properties)
        return data

    @property
    def envelope(self) -> Envelope:
        """The raw properties and twopool's headers. Handlers rarely need it."""
        if self._opened is None:
            self._opened = Envelope.open(self._delivery)
        return self._opened

    @property
    def attempt(self) -> int:
        """1 on the first run."""
        return 1 if self._opened is None else (self._opened.headers.attempts or 0) + 1

    @property
    def redelivered(self) -> bool:
        """Whether a worker held this delivery before, and so may have run it."""
        return self._delivery.redelivered

    @property
    def exchange(self) -> str:
        if self._opened is None:
            return self._delivery.exchange
        return self._opened.headers.exchange or ""

    @property
    def routing_key(self) -> str:
        if self._opened is None:
            return self._delivery.routing_key
        return self._opened.headers.routing_key or ""

    @property
    def key(self) -> str | None:
        """The producer's own duplicate key."""
        if self._opened is None:
            return text_header(self._delivery, b"twopool-key")
        return self._opened.headers.key

    @property
    def group(self) -> str | None:
        """Whose message it is: what the route's `group.key` reads, or the producer's `group=`."""
        if self._group is not None:
            return self._group
        if self._opened is None:
            return text_header(self._delivery, b"twopool-group")
        return self._opened.headers.group

    @property
    def stopping(self) -> bool:
        """True once the worker has begun to stop, so that a long run can save its place."""
        return bool(self._context.stop_flag[0])

    @property
    def message_id(self) -> str | None:
        raw = self.envelope.properties.fields.get("message_id")
        return None if raw is None else tables.text(raw)

    @cached_property
    def headers(self) -> dict[str, Any]:
        return self.envelope.sent_headers()

    @cached_property
    def properties(self) -> dict[str, Any]:
        """The AMQP properties that are set, such as `correlation_id` and `content_type`."""
        return self.envelope.sent_fields()

    def fail(self, error: BaseException | type[BaseException] | str) -> None:
        """Treat this message alone as if the handler had raised `error` for it."""
        if isinstance(error, type):
            error = error()
        if not isinstance(error, BaseException):
            error = RuntimeError(error)
        self.failure = unwrap_group(error)

    def __repr__(self) -> str:
        return f"<Message {self.message_id!r} attempt {self.attempt}, {len(self.body)} bytes>"


def decodes(message: Message[Any]) -> bool:
    """Whether its body fits its type. If not, the message has failed."""
    try:
        _ = message.data
    except BaseException as error:  # a model's validators are the user's code
        message.fail(error)
    return message.failure is None


def is_typed(message: Message[Any]) -> bool:
    """Whether its handler declared a type for the body."""
    return message._context.decode is not decode_json


def as_json(message: Message[Any]) -> Any:
    """Its body as parsed JSON, whatever type its handler declared."""
    if is_typed(message):
        return decode_json(message.body, message._delivery.properties)
    return message.data


def raw_properties(message: Message[Any]) -> bytes:
    """As they were delivered. Unlike `message.properties`, they cost no parsing."""
    return message._delivery.properties


def has_unreadable_key(message: Message[Any]) -> bool:
    """Whether its producer set a `twopool-key` that is too long, or is not text."""
    may_have_one = message._delivery.properties.find(b"twopool-key") >= 0
    return may_have_one and "key" in message.envelope.invalid_headers


def about(message: Message[Any]) -> dict[str, Any]:
    """For a log record."""
    facts: dict[str, Any] = {"attempt": message.attempt, "message_id": message.message_id}
    return facts if message.group is None else facts | {"group": message.group}
