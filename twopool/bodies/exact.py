"""Which models are sure to arrive equal, judged once from their schemas."""

from datetime import datetime, time
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

from twopool.bodies import schemas
from twopool.bodies.schemas import Node
from twopool.bodies.values import has_odd_offset

# Anything else may change on the way: validators, serializers, `Any`, unions, secrets and so on.
_EXACT = {"none", "bool", "int", "float", "decimal", "str", "uuid"}
_EXACT |= {"date", "time", "datetime", "timedelta", "list", "tuple", "set", "frozenset"}
_EXACT |= {"nullable", "definitions", "definition-ref", "model-field", "typed-dict-field"}
_CHANGES = (
    "serialization",
    "serialization_exclude",
    "serialization_exclude_if",
    "custom_init",
    "post_init",
    "missing",
)
_CHANGING_CONFIG = ("ser_json_", "val_", "str_", "validate_by_alias")


def exact_serializer(schema: Any) -> SchemaSerializer | None:
    """None for a model that might not arrive equal. It writes a NaN as `NaN`, to be noticed."""
    definitions = schema.get("definitions", [])
    nodes = schemas.nodes(schema)
    if not all(map(_is_exact, nodes)):
        return None
    if not all(_has_valid_default(n, definitions) for n in nodes if n["type"] == "default"):
        return None
    schema = schemas.rewrite(schemas.rewrite(schema, _show_nan), _fail_on_odd_offset)
    return SchemaSerializer(schema, _use_prebuilt=False)


def compares_every_field(schema: Any) -> bool:
    """A dataclass, or a model with its own `__eq__`, may leave some out."""
    classes = (n["cls"] for n in schemas.nodes(schema) if n["type"] in ("model", "dataclass"))
    return all(kind.__eq__ in (BaseModel.__eq__, RootModel.__eq__) for kind in classes)


def is_built_differently(schema: Any) -> bool:
    """Whether a standard dataclass does more than take each of its fields by name."""
    return any(
        node.get("post_init") or node.get("init") is False or "validation_alias" in node
        for node in schemas.nodes(schema)
        if node["type"] in ("dataclass", "dataclass-field")
    )


def _show_nan(node: Node) -> Node:
    if node["type"] not in ("model", "typed-dict"):
        return node
    return node | {"config": node.get("config", {}) | {"ser_json_inf_nan": "constants"}}


def _fail_on_odd_offset(node: Node) -> Node:
    def checked(moment: datetime | time) -> datetime | time:
        if has_odd_offset(moment):
            raise ValueError
        return moment

    if node["type"] not in ("datetime", "time"):
        return node
    as_usual: Any = {"type": node["type"]}
    check = core_schema.plain_serializer_function_ser_schema(checked, return_schema=as_usual)
    return node | {"serialization": check}


def _is_exact(node: Node) -> bool:
    if any(map(node.get, _CHANGES)) or not _has_plain_config(node):
        return False
    match node["type"]:
        case "model" | "default":
            return True
        case "model-fields" | "typed-dict":
            return all(
                schemas.lookups(name, field) == [[field.get("serialization_alias", name)]]
                for name, field in node["fields"].items()
            )
        case "dict":
            return node.get("keys_schema", {}).get("type") in ("str", "int", "uuid")
        case "literal":
            return all(type(value) in (str, int, bool) for value in node["expected"])
        case "enum":
            return all(type(member.value) in (str, int) for member in node["members"])
        case "tagged-union":
            return not callable(node["discriminator"])
    return node["type"] in _EXACT


def _has_plain_config(node: Node) -> bool:
    config = node.get("config", {})
    extra = node.get("extra_behavior") or config.get("extra_fields_behavior")
    if extra == "allow" or (extra == "forbid" and node.get("schema", node).get("computed_fields")):
        return False
    settings = (name for name in config if name.startswith(_CHANGING_CONFIG))
    return all(name == "validate_by_alias" and config[name] for name in settings)


def _has_valid_default(node: Node, definitions: list[Any]) -> bool:
    """A default such as `x: int = None` is first validated when it arrives."""
    if (factory := node.get("default_factory")) not in (None, list, dict, set, str, int):
        return True
    default = factory() if factory else node.get("default")
    schema = core_schema.definitions_schema(node["schema"], definitions)
    try:
        return bool(SchemaValidator(schema).validate_python(default) == default)
    except Exception:
        return False
