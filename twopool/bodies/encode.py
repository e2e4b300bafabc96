"""From a caller's data to a body. What would arrive changed is refused, by the field's name."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time
from functools import lru_cache
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from twopool.bodies import schemas
from twopool.bodies.decode import Decoder, decoder_for
from twopool.bodies.exact import compares_every_field, exact_serializer, is_built_differently
from twopool.bodies.ordinary import SIMPLE, has_distinct_keys, is_ordinary
from twopool.bodies.values import (
    SECRETS,
    Path,
    first_change,
    has_odd_offset,
    is_equal,
    is_model,
    parts,
)
from twopool.errors import ConfigError, InvalidBody
from twopool.wire.properties import NO_PROPERTIES

JSON = b"application/json"
BINARY = b"application/octet-stream"

_DEEPEST_NAMED = 20
_N, _I = b"NI"  # looking for one byte is far quicker than looking for a word

_NOT_FINITE = "is NaN or infinite, which JSON cannot hold; send None or text"
_SECRET = "is a secret, which would arrive as asterisks; to send it, use get_secret_value()"
_ODD_OFFSET = "has a time-zone offset with seconds, which would be cut off; convert it to UTC"
_SAME_KEYS = 'has keys that are the same in JSON, as 1 and "1" are'
_DUMP_MODEL = 'model_dump(mode="json", by_alias=True)'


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
    elif not is_ordinary(data, body):
        _check_parts(data, ())
    return body


def _may_hold_nan(body: bytes) -> bool:
    return (_N in body and body.find(b"NaN") >= 0) or (_I in body and body.find(b"Infinity") >= 0)


def _check_parts(value: Any, path: Path) -> None:
    if problem := _problem_of(value):
        raise _Unfit(path, problem)
    if check := _checker_for(value.__class__):
        try:
            check(value)
        except _Unfit as unfit:
            raise _Unfit(path + unfit.path, unfit.problem) from None
        return
    for name, part in parts(value).items():
        if type(part) not in SIMPLE:
            _check_parts(part, (*path, name))


@lru_cache(maxsize=1024)
def _checker_for(kind: type) -> Callable[[Any], object] | None:
    """For a class whose instances can only be judged whole."""
    if is_model(kind):
        return _encoder_for(kind)
    with suppress(ConfigError):  # then no handler can ask for it as its type
        if dataclasses.is_dataclass(kind) and is_built_differently(schemas.of(kind)):
            decode = decoder_for(kind)

            def check(data: object) -> None:
                _require_equal(data, _read_back(data, to_json(data), decode))

            return check
    return None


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
        if not (trusts_equals and is_equal(data, arrived)):
            _require_equal(data, arrived)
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


def _require_equal(sent: object, arrived: object) -> None:
    if change := first_change(sent, arrived):
        path, value = change
        raise _Unfit(path, _problem_of(value) or f"would not arrive equal; {_advice(sent)}")


def _advice(sent: object) -> str:
    as_dict = _DUMP_MODEL if hasattr(sent, "model_dump") else "dataclasses.asdict() of it"
    return f"change the model, or publish {as_dict} to send it anyway"


def _read_back(sent: object, body: bytes, decode: Decoder) -> object:
    try:
        return decode(body, NO_PROPERTIES)
    except Exception as error:  # a model's validators are the user's code
        _refuse_unfit_values(sent)
        cause = error if isinstance(error, InvalidBody) else f"it raised {type(error).__name__}"
        raise _Unfit((), f"would be refused by its own model ({cause}); {_advice(sent)}") from None


def _problem_of(value: object) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return _NOT_FINITE
    if isinstance(value, (datetime, time)):
        return _ODD_OFFSET if has_odd_offset(value) else None
    if isinstance(value, Mapping):
        return None if has_distinct_keys(value) else _problem_of_keys(value)
    return _SECRET if isinstance(value, SECRETS) else None


def _problem_of_keys(mapping: Mapping[object, object]) -> str | None:
    for key in mapping:
        for part in key if isinstance(key, tuple) else (key,):
            if not isinstance(part, float) and (problem := _problem_of(part)):
                return f"has a key that {problem}"
    with suppress(PydanticSerializationError):  # only a model's own serializer can write them
        if len(from_json(to_json(dict.fromkeys(mapping)))) < len(mapping):
            return _SAME_KEYS
    return None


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
