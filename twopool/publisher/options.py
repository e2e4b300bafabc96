"""The options of a publish, and what they put on its messages. A bad one is a `ConfigError`."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict
from uuid import UUID

from twopool.bodies.values import SECRETS, is_model
from twopool.clock import Clock
from twopool.config.section import suggest
from twopool.errors import ConfigError, seconds
from twopool.headers import LONGEST_TEXT
from twopool.wire import tables


class Options(TypedDict, total=False):
    delay: float | timedelta | None
    """Run it this many seconds from now, in the secondary pool."""
    at: datetime | None
    """Run it at this moment, in the secondary pool."""
    expires: float | timedelta | datetime | None
    """Past this, it is parked and not run."""
    pool: Literal["primary", "secondary"] | None
    key: str | None
    """Copies with the same key fold, on a route that folds."""
    group: str | None
    """Whose message it is, on a route with `group = {}`."""
    headers: Mapping[str, Any] | None
    message_id: str | None
    correlation_id: str | None
    content_type: str | None
    content_encoding: str | None
    type: str | None


_PROPERTIES = {"correlation_id", "content_type", "content_encoding", "type"}
_SCHEDULING = {"delay", "at", "expires", "pool"}
_PLAIN_VALUES = (str, bytes, int, float, UUID)


class Checked:
    """One call's options."""

    __slots__ = ("fields", "is_secondary", "message_id", "noted", "table")

    def __init__(self, options: Mapping[str, Any], clock: Clock) -> None:
        self.fields: dict[str, bytes] = {}  # AMQP's properties, but for the id
        self.message_id: bytes | None = None
        self.table = b""  # the caller's own headers
        self.noted: dict[str, Any] = {}  # fields of `Headers`
        self.is_secondary = False
        for name, value in options.items():
            if name not in Options.__optional_keys__:
                raise ConfigError(f"no option {name!r}; {suggest(name, Options.__optional_keys__)}")
            if value is None or name in _SCHEDULING:
                continue
            if name in _PROPERTIES:
                self.fields[name] = _text(name, value, 255)
            elif name == "message_id":
                self.message_id = _text(name, value, 255)
            elif name == "headers":
                self.table = _table(value)
            else:
                self.noted[name] = tables.text(_text(name, value, LONGEST_TEXT))
        if not _SCHEDULING.isdisjoint(options):
            self._read_schedule(options, clock.wall())

    def _read_schedule(self, options: Mapping[str, Any], now: float) -> None:
        delay, at, pool = options.get("delay"), options.get("at"), options.get("pool")
        if delay is not None and at is not None:
            raise ConfigError("give delay= or at=, not both")
        if at is not None and not isinstance(at, datetime):
            raise ConfigError(f"at={at!r}: give a datetime with a time zone")
        due = _moment("delay", delay, now) if at is None else _moment("at", at, now)
        if pool not in (None, "primary", "secondary"):
            raise ConfigError(f"pool={pool!r}: choose 'primary' or 'secondary'")
        if pool == "primary" and due is not None:
            raise ConfigError("a scheduled message runs in the secondary pool")
        expires = _moment("expires", options.get("expires"), now)
        if due is not None and expires is not None and expires <= due:
            raise ConfigError("it would expire before it is due: expires= counts from now")
        self.noted |= {"due": due, "expires": expires}
        self.is_secondary = due is not None or pool == "secondary"


def _moment(name: str, when: float | timedelta | datetime | None, now: float) -> int | None:
    if when is None:
        return None
    if not isinstance(when, datetime):
        return math.ceil((now + seconds(name, when)) * 1000)
    if when.utcoffset() is None:
        raise ConfigError(f"{name}={when.isoformat()} has no time zone, so it is ambiguous")
    seconds(name, when.timestamp() - now)
    return max(math.ceil(when.timestamp() * 1000), 0)


def _table(headers: Mapping[str, Any]) -> bytes:
    try:
        return tables.join(tables.entries_of(headers)) if headers else b""
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"headers= cannot be sent: {error}") from None


def _text(name: str, value: object, longest: int) -> bytes:
    if not isinstance(value, _PLAIN_VALUES) and _hides_its_value(value):
        raise ConfigError(f"{name}= takes text, a number or an id, not a {type(value).__name__}")
    raw = value if isinstance(value, bytes) else tables.raw_text(str(value))
    if len(raw) > longest:
        raise ConfigError(f"{name}= has {len(raw)} bytes, and the limit is {longest}")
    return raw


def _hides_its_value(value: object) -> bool:
    """The `str` of such a value can be that of another, and their messages would then fold."""
    if isinstance(value, tuple):
        return not value or any(type(part) not in (str, int, UUID) for part in value)
    has_no_text = type(value).__str__ is object.__str__
    return has_no_text or isinstance(value, SECRETS) or is_model(type(value))
