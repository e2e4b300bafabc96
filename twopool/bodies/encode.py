"""From a caller's data to a body. What would arrive changed is refused, by the field's name."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from gc import is_tracked
from typing import Any
from uuid import UUID

from pydantic_core import PydanticSerializationError, from_json, to_json

from twopool.bodies import schemas
from twopool.bodies.content import NO_PROPERTIES
from twopool.bodies.decode import Decoder, decoder_for
from twopool.bodies.exact import compares_every_field, exact_serializer
from twopool.bodies.values import SECRETS, Path, first_change, is_equal, is_model, parts
from twopool.errors import ConfigError, InvalidBody

JSON = b"application/json"
BINARY = b"application/octet-stream"

_SCALARS = frozenset({str, int, bool, type(None)})
_DEEPEST_NAMED = 20
_N, _I = b"NI"  # looking for one byte is far quicker than looking for a word

_NOT_FINITE = "is NaN or infinite, which JSON cannot hold; send None or text"
_SECRET = "is a secret, which would arrive as asterisks; to send it, use get_secret_value()"
_AS_IT_IS = 'change the model, or publish model_dump(mode="json", by_alias=True) to send it anyway'


class _Unfit(Exception):
    """A part of the data that would not arrive as it is."""

    def __init__(self, path: Path, problem: str) -> None:
        self.path, self.problem = path, problem


def serialize(data: Any) -> tuple[bytes, bytes]:
    """The body and its content type. Raises `ConfigError`."""
    try:
        if type(data) is dict:
            return _encode_data(data), JSON
        encode = _encoder_for(data.__class__)
        return encode(data), BINARY if encode is bytes else JSON
    except _Unfit as unfit:
        path, problem = unfit.path, unfit.problem
    except (PydanticSerializationError, UnicodeError) as error:
        path, problem = _find_unwritable(data), f"cannot be written: {error}"
    field = ".".join(map(str, path)) or "it"
    raise ConfigError(f"the data cannot be sent as JSON: {field} {problem}")


@lru_cache(maxsize=1024)
def _encoder_for(kind: type) -> Callable[[Any], bytes]:
    if issubclass(kind, bytes | bytearray | memoryview):
        return bytes
    if issubclass(kind, Iterator):  # so that it can be looked at twice
        return lambda items: _encode_data(list(items))
    return _model_encoder(kind) if is_model(kind) else _encode_data


def _encode_data(data: object) -> bytes:
    body = to_json(data)
    if _may_hold_nan(body):
        _check_parts(data, ())
        _require_strict_json(data, body)  # it may have come from a generator, which is now spent
    elif is_tracked(data) and _holds_models_or_secrets(data):
        _check_parts(data, ())
    return body


def _may_hold_nan(body: bytes) -> bool:
    return (_N in body and body.find(b"NaN") >= 0) or (_I in body and body.find(b"Infinity") >= 0)


def _holds_models_or_secrets(data: Any) -> bool:
    """The garbage collector tracks any such object and all that holds one, so skip the rest."""
    pending = [data]
    for value in pending:
        kind = type(value)
        if kind is dict:
            pending += filter(is_tracked, value.values())
        elif kind is list:
            pending += filter(is_tracked, value)
        elif kind is not UUID and not isinstance(value, Enum):
            if isinstance(value, SECRETS) or is_model(kind):
                return True
            pending += filter(is_tracked, parts(value).values())
    return False


def _check_parts(value: Any, path: Path) -> None:
    if problem := _problem_of(value):
        raise _Unfit(path, problem)
    if is_model(value.__class__):
        try:
            _encoder_for(value.__class__)(value)
        except _Unfit as unfit:
            raise _Unfit(path + unfit.path, unfit.problem) from None
        return
    for name, part in parts(value).items():
        if type(part) not in _SCALARS:
            _check_parts(part, (*path, name))


def _require_strict_json(data: object, body: bytes) -> None:
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError:
        _refuse_unfit_values(data)
        raise _Unfit((), "holds a NaN or an infinity, or is nested too deeply") from None


def _model_encoder(model: Any) -> Callable[[Any], bytes]:
    """Most models are sure to arrive equal. The others are read back, as a worker would."""
    schema, decode = schemas.of(model), decoder_for(model)
    write, trusts_equals = model.__pydantic_serializer__.to_json, compares_every_field(schema)

    def encode_and_check(data: object) -> bytes:
        body: bytes = write(data, by_alias=True, warnings=False)
        if _may_hold_nan(body):
            _require_strict_json(data, body)
        arrived = _read_back(data, body, decode)
        is_same = trusts_equals and is_equal(data, arrived)
        if not is_same and (change := first_change(data, arrived)):
            path, value = change
            raise _Unfit(path, _problem_of(value) or f"would not arrive equal; {_AS_IT_IS}")
        return body

    if (serializer := exact_serializer(schema)) is None:
        return encode_and_check
    write_exactly, inner_models = serializer.to_json, schemas.inner_models(schema)

    def encode(data: object) -> bytes:
        for inner in inner_models:
            if inner.__subclasses__():  # one in its place would lose its own fields
                return encode_and_check(data)
        try:
            body = write_exactly(data, by_alias=True, warnings="error")
        except PydanticSerializationError:  # a field was given a value of another type
            return encode_and_check(data)
        return encode_and_check(data) if _may_hold_nan(body) else body

    return encode


def _read_back(sent: object, body: bytes, decode: Decoder) -> object:
    try:
        return decode(body, NO_PROPERTIES)
    except Exception as error:  # a model's validators are the user's code
        _refuse_unfit_values(sent)
        cause = error if isinstance(error, InvalidBody) else f"it raised {type(error).__name__}"
        raise _Unfit((), f"would be refused by its own model ({cause}); {_AS_IT_IS}") from None


def _problem_of(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return _NOT_FINITE
    return _SECRET if isinstance(value, SECRETS) else None


def _refuse_unfit_values(value: object, path: Path = ()) -> None:
    """Name the cause, where a secret or a NaN is behind a fault."""
    if problem := _problem_of(value):
        raise _Unfit(path, problem) from None
    for name, part in parts(value).items() if len(path) < _DEEPEST_NAMED else ():
        _refuse_unfit_values(part, (*path, name))


def _find_unwritable(value: object, path: Path = ()) -> Path:
    for name, part in parts(value).items() if len(path) < _DEEPEST_NAMED else ():
        with suppress(PydanticSerializationError, UnicodeError):
            to_json(part)
            continue
        return _find_unwritable(part, (*path, name))
    return path
