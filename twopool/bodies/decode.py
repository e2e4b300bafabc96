"""From a body to `message.data`."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema, from_json, to_json

from twopool.bodies import schemas
from twopool.bodies.content import NO_PROPERTIES, as_utf8
from twopool.bodies.numbers import may_lose_digits, parse_exactly
from twopool.bodies.schemas import Node
from twopool.errors import ConfigError, InvalidBody

Decoder = Callable[[bytes, bytes], Any]
"""Takes a body and its delivery's raw properties. Raises `InvalidBody`."""

_FAULTS_SHOWN = 10
_MOST_FAULTS_READ = 1000
_LARGE_BODY = 64 << 10

_COLLECTIONS = {"list", "tuple", "set", "frozenset", "deque"}
_MAPPINGS = {"dict", "frozendict", "ordered-dict", "counter"}
_EXACT_NUMBERS = {"decimal", "fraction"}
# JSON has no such values, so even a strict model makes them from its text, numbers and lists.
_NOT_IN_JSON = {"date", "time", "datetime", "timedelta", "bytes", "uuid", "enum", "complex"}
_NOT_IN_JSON |= {"url", "multi-host-url", "named-tuple"} | _EXACT_NUMBERS | _COLLECTIONS | _MAPPINGS


def decode_json(body: bytes, properties: bytes = NO_PROPERTIES) -> Any:
    text = as_utf8(body, properties)
    try:
        return from_json(text)
    except ValueError as error:
        raise InvalidBody(f"the body is not JSON: {error}") from None


def decode_bytes(body: bytes, properties: bytes) -> bytes:
    return body


def decoder_for(body_type: Any) -> Decoder:
    """Raises `ConfigError` for a type that no body could fit."""
    if body_type is bytes:
        return decode_bytes
    title = getattr(body_type, "__name__", str(body_type))
    schema = schemas.rewrite(_schema_of(body_type), _stop_at_first_fault)
    validator = _validator(schema)
    validate = validator.validate_json
    # Each fault holds its own copy of the JSON around it, so a large body is given only one.
    validate_large = _validator(_with_one_fault(schema)).validate_json
    validate_exactly = None
    if any(node["type"] in _EXACT_NUMBERS for node in schemas.nodes(schema)):
        validate_exactly = _exact_validator(schema)

    def decode(body: bytes, properties: bytes) -> Any:
        text = as_utf8(body, properties)
        try:
            if validate_exactly and may_lose_digits(text):
                return validate_exactly(text)
            return validate(text) if len(text) < _LARGE_BODY else validate_large(text)
        except ValidationError as error:
            faults = _name_faults(error)
        if faults == "body: large":
            faults = _find_faults(validator, text)
        raise InvalidBody(f"the body is not a valid {title}: {faults}")

    return decode


def _schema_of(body_type: Any) -> Any:
    try:
        adapter = TypeAdapter(body_type)
        adapter.rebuild(raise_errors=True)  # or an undefined name would fail every message
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise ConfigError(error.message.partition("\n")[0].partition(". ")[0]) from None
    for node in schemas.nodes(adapter.core_schema):
        match node:  # pydantic takes such a model's `validate` for a validator of its own
            case {"function": {"function": MethodType(__self__=type() as model)}}:
                if any(base.__module__ == "pydantic.v1.main" for base in model.__mro__):
                    advice = "derive it from pydantic.BaseModel"
                    raise ConfigError(f"{model.__name__} is a pydantic.v1 model; {advice}")
    return adapter.core_schema


def _validator(schema: Any) -> SchemaValidator:
    # By default pydantic would reuse each model's own validator, and ignore the rewritten schema.
    return SchemaValidator(schema, _use_prebuilt=False)


def _stop_at_first_fault(node: Node) -> Node:
    return node | {"fail_fast": True} if node["type"] in _COLLECTIONS | _MAPPINGS else node


def _with_one_fault(schema: Any) -> Any:
    return core_schema.custom_error_schema(schema, "large", custom_error_message="invalid")


def _exact_validator(schema: Any) -> Callable[[bytes], Any]:
    """pydantic's parser rounds a number to a float before any field sees it, so use Python's."""
    parsed = schemas.rewrite(schema, _accept_parsed_json)
    validator = _validator(core_schema.no_info_before_validator_function(parse_exactly, parsed))

    def validate(text: bytes) -> Any:
        decode_json(text)  # for the same limits and errors as any other body
        return validator.validate_json(to_json(text))  # as a string, to stay in JSON mode

    return validate


def _accept_parsed_json(node: Node) -> Node:
    if node.get("keys_schema", {}).get("type") in ("int", "float", "bool"):
        node["keys_schema"] |= {"strict": False}
    return node | {"strict": False} if node["type"] in _NOT_IN_JSON else node


def _find_faults(validator: SchemaValidator, text: bytes) -> str:
    """Faults in parsed JSON share it, where faults in JSON text would each copy it."""
    try:
        validator.validate_python(from_json(text), strict=False)
    except ValidationError as error:
        return _name_faults(error)
    return "a strict field has a value of another type"


def _name_faults(error: ValidationError) -> str:
    """Fields and rules only: pydantic's own texts may quote the values."""
    if error.error_count() > _MOST_FAULTS_READ:
        return f"{error.error_count():,} fields are unknown or wrong"
    faults = error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]
    return "; ".join(f"{'.'.join(map(str, f['loc'])) or 'body'}: {f['type']}" for f in faults)
