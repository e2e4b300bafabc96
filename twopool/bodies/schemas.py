"""Walking pydantic's core schemas, so that what a type needs is decided once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic._internal import _generate_schema

from twopool.errors import ConfigError

Node = dict[str, Any]

_switching = threading.RLock()

# The keys under which one schema holds others. Other keys may hold the user's own dicts.
_CHILDREN = frozenset(
    {
        "schema",
        "items_schema",
        "keys_schema",
        "values_schema",
        "extras_schema",
        "extras_keys_schema",
        "lax_schema",
        "strict_schema",
        "json_schema",
        "python_schema",
        "arguments_schema",
        "var_args_schema",
        "var_kwargs_schema",
        "choices",
        "steps",
        "fields",
        "definitions",
    }
)


def of(body_type: Any) -> Any:
    """Raises `ConfigError`, with the cause, for a type that no body could fit."""
    try:
        with _any_typed_dict():
            adapter = TypeAdapter(body_type)
            adapter.rebuild(raise_errors=True)  # or an undefined name would fail every message
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        raise ConfigError(error.message.partition("\n")[0].partition(". ")[0]) from None
    for node in nodes(adapter.core_schema):
        match node:  # pydantic takes such a model's `validate` for a validator of its own
            case {"function": {"function": MethodType(__self__=type() as model)}}:
                if any(base.__module__ == "pydantic.v1.main" for base in model.__mro__):
                    advice = "derive it from pydantic.BaseModel"
                    raise ConfigError(f"{model.__name__} is a pydantic.v1 model; {advice}")
    return adapter.core_schema


@contextmanager
def _any_typed_dict() -> Iterator[None]:
    """pydantic refuses Python 3.11's own TypedDict, which does not remember its bases.

    All that is lost with them is a base's pydantic config and its type arguments.
    """
    switches, name = vars(_generate_schema), "_SUPPORTS_TYPEDDICT"
    with _switching:
        before, switches[name] = switches.get(name), True
        try:
            yield
        finally:
            switches[name] = before


def rewrite(schema: Any, change: Callable[[Node], Node]) -> Any:
    """A copy of the schema, in which `change` has had each node, the innermost first."""
    if isinstance(schema, list | tuple):
        return type(schema)(rewrite(each, change) for each in schema)
    if not isinstance(schema, dict):
        return schema  # the label of a union's choice
    if isinstance(schema.get("type"), str):
        return change({k: rewrite(v, change) if k in _CHILDREN else v for k, v in schema.items()})
    if isinstance(schema.get("name"), str):  # a parameter
        return schema | {"schema": rewrite(schema["schema"], change)}
    return {name: rewrite(each, change) for name, each in schema.items()}


def nodes(schema: Any) -> list[Node]:
    found: list[Node] = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    rewrite(schema, note)
    return found


def fields_of(node: Node) -> dict[str, Node]:
    """Those of a model, a typed dict or a dataclass, by name."""
    if node["type"] == "dataclass-args":
        return {field["name"]: field for field in node["fields"]}
    return node["fields"] if node["type"] in ("model-fields", "typed-dict") else {}


def lookups(name: str, field: Node) -> list[list[str | int]]:
    """The paths in a JSON object at which a field is looked for, in order."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return [[alias]]
    return alias if isinstance(alias[0], list) else [alias]


def inner_models(schema: Any) -> tuple[type, ...]:
    """The classes of the models that a model's fields may hold."""
    models = [node["cls"] for node in nodes(schema) if node["type"] == "model"]
    return tuple(models[:-1] if schema["type"] == "model" else models)
