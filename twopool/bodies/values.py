"""Looking inside users' values: their parts by name, and where two of them differ."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

Path = tuple[object, ...]

SECRETS = (Secret, SecretStr, SecretBytes)


def is_model(kind: type) -> bool:
    """A pydantic model or a pydantic dataclass."""
    return "__pydantic_serializer__" in vars(kind)


def has_odd_offset(moment: datetime | time) -> bool:
    """Its JSON text has whole minutes. Most zones had other offsets before the 1930s."""
    if moment.tzinfo is UTC or not (offset := moment.utcoffset()):
        return False
    return bool(offset.seconds % 60 or offset.microseconds)


def attributes(value: Any) -> dict[str, Any] | None:
    """All that a model or a dataclass holds, whether or not its JSON would show it."""
    if isinstance(value, BaseModel):
        held = vars(value)  # it may also have cached properties
        fields = {name: held[name] for name in type(value).model_fields if name in held}
        return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    return None


def parts(value: Any) -> Mapping[Any, Any]:
    """By name, key or position. A single value has none."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else attributes(value) or {}


def first_change(sent: Any, arrived: Any, path: Path = ()) -> tuple[Path, object] | None:
    """The path to the first part that did not arrive equal, and what was sent there."""
    ours, theirs = parts(sent), parts(arrived)
    if isinstance(sent, (set, frozenset)) or not (ours or theirs):
        return None if _is_same_value(sent, arrived) else (path, sent)
    if type(sent) is not type(arrived) and not is_equal(sent, arrived):
        return path, sent
    for name in (*ours, *(name for name in theirs if name not in ours)):
        if name not in ours or name not in theirs:
            return (*path, name), ours.get(name)
        if change := first_change(ours[name], theirs[name], (*path, name)):
            return change
    return None


def is_equal(sent: Any, arrived: Any) -> bool:
    try:
        return bool(sent == arrived)
    except Exception:  # an array has no single answer
        return False


def _is_same_value(sent: Any, arrived: Any) -> bool:
    """Some values differ by `==` even from a faithful copy."""
    if is_equal(sent, arrived):
        return True
    if type(sent) is not type(arrived):
        return False
    if not any("__eq__" in vars(base) for base in type(sent).__mro__[:-1]):
        return is_equal(getattr(sent, "__dict__", None), getattr(arrived, "__dict__", None))
    if isinstance(sent, datetime):  # in the hour that a change of the clocks repeats
        with suppress(TypeError):
            return not sent - arrived
    if hasattr(sent, "tolist"):  # an array
        return is_equal(sent.tolist(), arrived.tolist())
    return bool(sent != sent and arrived != arrived)  # NaN
