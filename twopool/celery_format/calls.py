"""From a task message to a name and arguments. What twopool could only half run is refused."""

import base64
import json
import sys
from collections.abc import Callable
from datetime import datetime, time
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from twopool.bodies.content import KOMBU_COMPRESSIONS, as_utf8, inflate
from twopool.celery_format.headers import RawHeaders, read_header, read_times
from twopool.errors import InvalidBody
from twopool.message import Message, raw_properties
from twopool.wire import tables

_PICKLE = b"application/x-python-serialize"
_JSON = b"application/json"

_FOLLOWERS = {
    "chain": "is part of a chain",
    "chord": "is part of a chord",
    "callbacks": "has a callback (link=)",
    "errbacks": "has an error callback (link_error=)",
}

_KOMBU_TYPES: dict[str, Callable[[Any], object]] = {
    "datetime": datetime.fromisoformat,
    "date": lambda text: datetime.fromisoformat(text).date(),
    "time": time.fromisoformat,
    "decimal": Decimal,
    "uuid": lambda fields: UUID(**fields),
    "bytes": str.encode,
    "base64": base64.b64decode,
}


class TaskCall(NamedTuple):
    """What a producer asked for."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


def read_call(message: Message[Any]) -> TaskCall:
    """Raises `InvalidBody`, with the reason."""
    sent = dict(message.envelope.properties.headers)
    read_times(sent)
    name, body = read_header(sent, b"task"), _parse(_json_text(message, sent))
    match body:
        case [list(args), dict(kwargs), dict() | None as options] if isinstance(name, str):
            pass
        case {"task": str(name)}:  # protocol 1, and the plain way to write a call by hand
            args, kwargs, options = body.get("args") or [], body.get("kwargs") or {}, body
            _check_named_call(name, args, kwargs, options)
        case _:
            raise InvalidBody("the message is not a Celery task")
    for option, problem in _FOLLOWERS.items():
        if options and options.get(option):
            raise InvalidBody(f"task {name} {problem}, which twopool would not continue")
    return TaskCall(name, args, kwargs)


def _check_named_call(name: str, args: object, kwargs: object, options: dict[str, Any]) -> None:
    if not (isinstance(args, list) and isinstance(kwargs, dict)):
        raise InvalidBody(f"task {name} needs a list as its args, and an object as its kwargs")
    if options.get("eta") or options.get("expires") or options.get("countdown"):
        raise InvalidBody(f"task {name} has its times in its body; send it with task_protocol = 2")


def _json_text(message: Message[Any], sent: RawHeaders) -> bytes:
    content_type = message.envelope.properties.fields.get("content_type") or _JSON
    if not content_type.startswith(_JSON):
        problem = "pickled" if content_type == _PICKLE else tables.text(content_type)
        raise InvalidBody(f'the body is {problem}; send it with task_serializer = "json"')
    if not (compression := read_header(sent, b"compression")):
        return as_utf8(message.body, raw_properties(message))
    if known := KOMBU_COMPRESSIONS.get(str(compression)):
        return inflate(message.body, known)
    raise InvalidBody(f"the body is compressed as {compression}; use gzip, bzip2 or lzma")


def _parse(text: bytes) -> Any:
    try:
        return (_WITH_TYPES if b"__type__" in text else _PLAIN).decode(text.decode())
    except InvalidBody:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidBody(f"the body is not JSON: {error}") from None


def _restore(fields: dict[str, Any]) -> object:
    """kombu wraps each value that JSON has no type for."""
    if len(fields) != 2 or fields.keys() != {"__type__", "__value__"}:
        return fields
    marker = str(fields["__type__"])
    try:
        if marker in _KOMBU_TYPES:
            return _KOMBU_TYPES[marker](fields["__value__"])
        # The application's own types, if it has called kombu's `register_type`.
        return sys.modules["kombu.utils.json"].object_hook(fields)
    except Exception:
        raise InvalidBody(f"an argument of the type {marker!r} cannot be read") from None


_PLAIN = json.JSONDecoder()
_WITH_TYPES = json.JSONDecoder(object_hook=_restore)
