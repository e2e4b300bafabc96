"""From a body to `message.data`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, cast

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema, from_json, to_json

from twopool.bodies import schemas
from twopool.bodies.content import as_utf8
from twopool.bodies.numbers import (
    EXACT_INTEGERS,
    as_written_integer,
    may_lose_digits,
    parse_exactly,
    parse_large_exactly,
)
from twopool.bodies.schemas import Node
from twopool.bodies.values import is_model
from twopool.errors import InvalidBody
from twopool.wire.properties import NO_PROPERTIES

Decoder = Callable[[bytes, bytes], Any]
"""Takes a body and its delivery's raw properties. Raises `InvalidBody`."""

_FAULTS_SHOWN = 10
_MOST_FAULTS_READ = 1000
_LARGE_BODY = 16 << 10

_COLLECTIONS = {"list", "tuple", "set", "frozenset", "deque"}
_MAPPINGS = {"dict", "frozendict", "ordered-dict", "counter"}
_EXACT_NUMBERS = {"decimal", "fraction"}
# JSON has no such values, so even a strict model makes them from its text, numbers and lists.
_NOT_IN_JSON = {"date", "time", "datetime", "timedelta", "bytes", "uuid", "enum", "complex"}
_NOT_IN_JSON |= {"url", "multi-host-url", "named-tuple"} | _EXACT_NUMBERS | _COLLECTIONS | _MAPPINGS


def decode_json(body: bytes, properties: bytes = NO_PROPERTIES) -> Any:
    text = as_utf8(body, properties)
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise InvalidBody(f"the body is not JSON: {error}") from None


def decode_bytes(body: bytes, properties: bytes) -> bytes:
    return body


def decoder_for(body_type: Any) -> Decoder:
    """Raises `ConfigError` for a type that no body could fit."""
    if body_type is bytes:
        return decode_bytes
    title = getattr(body_type, "__name__", str(body_type))
    schema = schemas.rewrite(schemas.of(body_type), _stop_at_first_fault)
    schema = schemas.rewrite(schemas.rewrite(schema, _accept_own_aliases), _accept_field_names)
    has_decimals = any(node["type"] in _EXACT_NUMBERS for node in schemas.nodes(schema))
    parse = parse_exactly if has_decimals else parse_large_exactly
    validate_parsed = _parsing_first(schema, parse)
    watchful = schemas.rewrite(schema, _give_up_if_rounded)
    validate, validate_large = _by_size(watchful)
    plain = None if watchful == schema else _by_size(schema)

    def explain(text: bytes, error: ValidationError) -> ValidationError:
        """Watching for rounded numbers adds faults of its own."""
        try:
            if plain is not None:
                plain[len(text) >= _LARGE_BODY](text)
        except ValidationError as clearer:
            return clearer
        return error

    def decode(body: bytes, properties: bytes) -> Any:
        text = as_utf8(body, properties)
        try:
            # pydantic's parser rounds a number to a float before any field sees it.
            if not (has_decimals and may_lose_digits(text)):
                try:
                    return validate(text) if len(text) < _LARGE_BODY else validate_large(text)
                except ValidationError as error:
                    with suppress(_GiveUp):
                        raise explain(text, error) from None
                except _GiveUp:
                    pass
            return validate_parsed(text)
        except ValidationError as error:
            faults = name_faults(error)
        raise InvalidBody(f"the body is not a valid {title}: {faults}")

    return decode


def _by_size(schema: Any) -> tuple[Callable[[bytes], Any], Callable[[bytes], Any]]:
    """For each missing field pydantic would copy all the JSON around it. Parsed JSON is shared."""
    for_large = schemas.rewrite(schema, _give_up_if_missing)
    return _validator(schema).validate_json, _validator(for_large).validate_json


def _validator(schema: Any) -> SchemaValidator:
    # By default pydantic would reuse each model's own validator, and ignore the rewritten schema.
    return SchemaValidator(schema, _use_prebuilt=False)


def _stop_at_first_fault(node: Node) -> Node:
    return node | {"fail_fast": True} if node["type"] in _COLLECTIONS | _MAPPINGS else node


def _accept_own_aliases(node: Node) -> Node:
    """A field is sent under its `serialization_alias`, so it must be found there too."""
    fields = schemas.fields_of(node)
    taken = {path[0] for name, field in fields.items() for path in schemas.lookups(name, field)}
    for name, field in fields.items():
        if (alias := field.get("serialization_alias", name)) not in (name, *taken):
            field["validation_alias"] = [*schemas.lookups(name, field), [alias]]
    return node


def _accept_field_names(node: Node) -> Node:
    """A standard dataclass knows nothing of pydantic, so it is sent without its aliases."""
    if node["type"] == "dataclass" and not is_model(node["cls"]):
        fields = schemas.fields_of(node["schema"])
        taken = {path[0] for name, each in fields.items() for path in schemas.lookups(name, each)}
        for name in fields.keys() - taken:
            fields[name]["validation_alias"] = [*schemas.lookups(name, fields[name]), [name]]
    return node


class _GiveUp(BaseException):
    """Ends a validation at once. As a `BaseException`, it passes through users' validators."""


def _give_up_if_missing(node: Node) -> Node:
    def give_up() -> NoReturn:
        raise _GiveUp

    for field in schemas.fields_of(node).values():
        is_required = field.pop("required", node.get("total", True)) and field.get("init", True)
        if is_required and field["schema"]["type"] != "default":
            field["schema"] = core_schema.with_default_schema(
                field["schema"], default_factory=give_up
            )
        if node["type"] == "typed-dict":
            field["required"] = False
    return node


def _give_up_if_rounded(node: Node) -> Node:
    """A JSON integer passes the first choice, and so costs no call of Python."""

    def check(value: object) -> object:
        if type(value) is float and abs(value) >= EXACT_INTEGERS:
            raise _GiveUp
        return value

    if node["type"] != "int" or node.get("strict"):
        return node
    ref, lax = node.pop("ref", None), cast(Any, node)
    choices = [lax | {"strict": True}, core_schema.no_info_before_validator_function(check, lax)]
    return dict(core_schema.union_schema(choices, mode="left_to_right", ref=ref))


def _keep_every_digit(node: Node) -> Node:
    if node["type"] != "int" or node.get("strict"):
        return node
    ref, lax = node.pop("ref", None), cast(Any, node)
    return dict(core_schema.no_info_before_validator_function(as_written_integer, lax, ref=ref))


def _parsing_first(schema: Any, parse: Callable[[str], Any]) -> Callable[[bytes], Any]:
    """A validator that has `parse` make Python values first, yet keeps to the rules for JSON."""
    parsed = schemas.rewrite(schemas.rewrite(schema, _accept_parsed_json), _keep_every_digit)
    validator = _validator(core_schema.no_info_before_validator_function(parse, parsed))

    def validate(text: bytes) -> Any:
        decode_json(text)  # for the same limits and errors as any other body
        return validator.validate_json(to_json(text))  # the whole body, as one JSON string

    return validate


def _accept_parsed_json(node: Node) -> Node:
    if node.get("keys_schema", {}).get("type") in ("int", "float", "bool"):
        node["keys_schema"] |= {"strict": False}
    return node | {"strict": False} if node["type"] in _NOT_IN_JSON else node


def name_faults(error: ValidationError) -> str:
    """Fields and rules only: pydantic's own texts may quote the values."""
    if error.error_count() > _MOST_FAULTS_READ:
        return f"{error.error_count():,} fields are unknown or wrong"
    faults = error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]
    return "; ".join(f"{'.'.join(map(str, f['loc'])) or 'body'}: {f['type']}" for f in faults)
