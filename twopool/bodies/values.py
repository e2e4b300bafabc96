"""Looking inside users' values: their parts by name, and where two of them differ."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

Path = tuple[object, ...]

SECRETS = (Secret, SecretStr, SecretBytes)


def is_model(kind: type) -> bool:
    """A pydantic model or a pydantic dataclass."""
    return issubclass(kind, BaseModel) or "__pydantic_serializer__" in vars(kind)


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
    try:
        if sent == arrived:
            return None
    except Exception:  # as arrays do: they have no single answer
        if not parts(sent) and type(sent) is type(arrived):
            return None
    ours, theirs = parts(sent), parts(arrived)
    if type(sent) is not type(arrived) or isinstance(sent, set | frozenset):
        return path, sent
    if not ours and not theirs:
        return None if _is_same_value(sent, arrived) else (path, sent)
    for name in (*ours, *(name for name in theirs if name not in ours)):
        if name not in ours or name not in theirs:
            return (*path, name), ours.get(name)
        if change := first_change(ours[name], theirs[name], (*path, name)):
            return change
    return None


def _is_same_value(sent: Any, arrived: Any) -> bool:
    """For two values of one type that `==` calls different, even if one is a copy of the other."""
    kind: Any = type(sent)
    if kind.__eq__ is object.__eq__:
        return getattr(sent, "__dict__", None) == getattr(arrived, "__dict__", None)
    if isinstance(sent, datetime):  # in the hour that a change of the clocks repeats
        with suppress(TypeError):
            return not sent - arrived
    return bool(sent != sent and arrived != arrived)  # NaN
