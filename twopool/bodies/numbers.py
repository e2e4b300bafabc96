"""JSON numbers that a float cannot hold as they were written."""

import json
import re
from decimal import Decimal
from typing import Any, Self

_END = rb"\s*+(?:[,\]}]|\Z)"
_FRACTION = rb"\.[0-9]++(?:(?<=0)|(?<=[0-9.]{17}))"  # a trailing zero, or over 15 digits
_EXPONENT = rb"[-+]?[0-9]++"

may_lose_digits = re.compile(rb"(?:%b|e%b|E%b)%b" % (_FRACTION, _EXPONENT, _EXPONENT, _END)).search
"""Finds every number in a body that a float would change, and a few that it would not."""


EXACT_INTEGERS = 2.0**53  # from here on, a float stands for several


class WrittenFloat(float):
    """A float whose `str` is its JSON text, which is what pydantic makes a Decimal from."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text

    @property
    def is_rounded(self) -> bool:
        return Decimal(self._text) != Decimal(repr(self))


def parse_exactly(text: str | bytes) -> Any:
    return json.loads(text, parse_float=WrittenFloat)


def parse_large_exactly(text: str | bytes) -> Any:
    """Only the numbers that might be rounded integers keep their text."""

    def parse(written: str) -> float:
        return number if abs(number := float(written)) < EXACT_INTEGERS else WrittenFloat(written)

    return json.loads(text, parse_float=parse)


def as_written_integer(value: object) -> object:
    """For an `int` field. pydantic itself refuses a float past 64 bits."""
    if not (isinstance(value, WrittenFloat) and EXACT_INTEGERS <= abs(value) <= 2**63):
        return value
    written = Decimal(str(value))
    if written == Decimal(float(value)):
        return value
    return int(written) if written == int(written) else written


def rounded_floats(text: bytes) -> set[float]:
    """The floats that stand in for a number of this JSON that they do not equal."""
    numbers: list[WrittenFloat] = []
    if may_lose_digits(text):
        json.loads(text, parse_float=lambda number: numbers.append(WrittenFloat(number)))
    return {number for number in numbers if number.is_rounded}
