"""Telling quickly that plain data has nothing in it that JSON would change."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from gc import get_referents, is_tracked
from typing import Any
from uuid import UUID

from twopool.bodies.values import has_odd_offset

SIMPLE = frozenset({str, int, bool, type(None), bytes, date, timedelta, Decimal, UUID})
_LEAVES = SIMPLE | {float}  # a NaN shows in the body
_CONTAINERS = frozenset({dict, list, tuple})
_DISTINCT_KEYS: tuple[set[type], ...] = ({str}, {int}, {UUID}, set())

_PLUS, _MINUS = b"+-"
_ahead = re.compile(rb'\+\d\d:\d\d"').search  # two, since a fixed first byte is quick to find
_behind = re.compile(rb'-\d\d:\d\d"').search


def is_ordinary(data: Any, body: bytes) -> bool:
    """False means only that it needs a closer look.

    The garbage collector lists a whole level's contents in one call. It lists a dict's keys only
    if they are not all text, so a count tells whether any need checking. And what it does not track
    holds only single values, of which only a time with an offset matters.
    """
    has_offset = (_PLUS in body and _ahead(body)) or (_MINUS in body and _behind(body))
    contents = [data]
    if type(data) is dict and len(values := get_referents(data)) == len(data):
        if not (has_offset or is_tracked(data)):
            return True
        contents = values
    deeper = get_referents(*contents)
    while deeper or (has_offset and contents):
        level, size = [], 0
        for value in contents:
            if type(value) in _LEAVES:
                continue
            if type(value) in _CONTAINERS:
                level.append(value)
                size += len(value)
            elif not _is_harmless(value):
                return False
        if len(deeper) != size:  # there are keys among them, or the insides of a harmless object
            deeper = get_referents(*level)
            if len(deeper) != size and not all(map(has_distinct_keys, level)):
                return False
        contents, deeper = deeper, get_referents(*deeper)
    return True


def has_distinct_keys(value: Any) -> bool:
    """Whether their type is enough to tell that no two are the same in JSON."""
    return isinstance(value, list | tuple) or set(map(type, value)) in _DISTINCT_KEYS


def _is_harmless(value: object) -> bool:
    if isinstance(value, (datetime, time)):
        return not has_odd_offset(value)
    return isinstance(value, Enum)
