"""Walking pydantic's core schemas, so that what a type needs is decided once."""

from collections.abc import Callable
from typing import Any

Node = dict[str, Any]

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
