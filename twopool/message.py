"""A message, as a handler sees it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from typing_extensions import TypeVar

from twopool.envelope import Envelope
from twopool.errors import InvalidBody
from twopool.headers import QueueRole
from twopool.wire import tables
from twopool.wire.frames import Delivery

T_co = TypeVar("T_co", covariant=True, default=Any)

Decoder = Callable[[bytes], Any]

_FAULTS_SHOWN = 10


def decode_json(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError as error:
        raise InvalidBody(f"the body is not JSON: {error}") from None


def decoder_for(body_type: Any) -> Decoder:
    if body_type is bytes:
        return bytes
    validate = TypeAdapter(body_type).validator.validate_json

    def decode(body: bytes) -> Any:
        try:
            return validate(body)
        except ValidationError as error:
            # Fields and rules only: pydantic's own texts may quote the values.
            faults = error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]
            named = [f"{'.'.join(map(str, f['loc'])) or 'body'}: {f['type']}" for f in faults]
        raise InvalidBody(f"the body is not a valid {title}: {'; '.join(named)}")

    title = getattr(body_type, "__name__", str(body_type))
    return decode


class Message(Generic[T_co]):
    """Every run of a message sees the body, properties and address that it was sent with."""

    copies = 1
    """How many deliveries this one stands for after folding, itself included."""

    failure: BaseException | None = None
    """What `fail` was given."""

    _data: Any = ...

    def __init__(
        self,
        delivery: Delivery,
        envelope: Envelope | None = None,
        pool: QueueRole = QueueRole.PRIMARY,
        state: Any = None,
        decode: Decoder = decode_json,
    ) -> None:
        """The `envelope` may be left out only for a delivery that `is_plain`."""
        self._delivery = delivery
        self._opened = envelope
        self._decode = decode
        self.body = delivery.body if envelope is None else envelope.body
        self.pool = pool
        self.state = state
        """The value of the app's `lifespan`."""

    @property
    def data(self) -> T_co:
        """The body as the declared type, or as parsed JSON."""
        if self._data is ...:
            self._data = self._decode(self.body)
        data: T_co = self._data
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
        return self.envelope.headers.exchange or ""

    @property
    def routing_key(self) -> str:
        if self._opened is None:
            return self._delivery.routing_key
        return self._opened.headers.routing_key or ""

    @property
    def key(self) -> str | None:
        """The producer's own duplicate key."""
        return None if self._opened is None else self._opened.headers.key

    @property
    def group(self) -> str | None:
        """Whose message it is: what the route's `group.key` reads, or the producer's `group=`."""
        return None if self._opened is None else self._opened.headers.group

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
        self.failure = error if isinstance(error, BaseException) else RuntimeError(error)

    def __repr__(self) -> str:
        return f"<Message {self.message_id!r} attempt {self.attempt}, {len(self.body)} bytes>"


def decodes(message: Message[Any]) -> bool:
    """Whether its body fits its type. If not, the message has failed."""
    try:
        _ = message.data
    except BaseException as error:  # a model's validators are the user's code
        message.fail(error)
    return message.failure is None
