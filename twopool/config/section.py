"""The base of every table of settings, and how a wrong setting is told."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from twopool.errors import ConfigError

_brief = reprlib.Repr()
_brief.maxstring = 80

_MOST_CHOICES = 40

_PLAINER = {
    "model_type": "should be a table, such as { key = value }",
    "dict_type": "should be a table",
    "tuple_type": "should be a list, in [ ]",
}


class BadSetting(ConfigError):
    """A fault and the keys that lead to it. Each table it passes through adds its own key."""

    def __init__(self, path: Iterable[str | int], problem: str) -> None:
        self.path, self.problem = tuple(path), problem
        super().__init__(".".join(map(_shown, self.path)) + problem)


def _shown(key: str | int) -> str:
    text = str(key)
    return text if text.isprintable() and len(text) <= _brief.maxstring else _brief.repr(text)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            # A misspelt key is also a missing one, and the misspelling says more.
            first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            raise _explain(first, type(self).model_fields) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest spelling, or else all of them."""
    known = list(known)
    if nearest := difflib.get_close_matches(word.lower()[:80], known, n=1):
        return f"did you mean {nearest[0]!r}?"
    more = ", ..." if len(known) > _MOST_CHOICES else ""
    return f"choose from {', '.join(known[:_MOST_CHOICES])}{more}"


def _suggest_key(key: str, fields: Mapping[str, FieldInfo]) -> str:
    """A key may be spelt right, and belong one table further down."""
    for name, field in fields.items():
        if key in getattr(field.annotation, "model_fields", ()):
            return f"did you mean '{name}.{key}'?"
    return suggest(key, fields)


def _explain(error: ErrorDetails, fields: Mapping[str, FieldInfo]) -> BadSetting:
    path = tuple(key for key in error["loc"] if key != "[key]")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, BadSetting):
        return BadSetting(path + cause.path, cause.problem)
    if error["type"] == "missing":
        return BadSetting(path, " is required")
    if error["type"] == "extra_forbidden":
        # The value is left out: a key such as `url` or `password` would bring a secret with it.
        return BadSetting(path, f": unknown key; {_suggest_key(str(path[-1]), fields)}")
    rule = cause or _PLAINER.get(error["type"]) or error["msg"].removeprefix("Input ")
    return BadSetting(path, f" = {_brief.repr(error['input'])}: {rule}")
