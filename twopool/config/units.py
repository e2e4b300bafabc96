"""Durations, rates and counts, as people write them."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from twopool.errors import LONGEST_WAIT, ConfigError

_SPELLINGS = {
    86400.0: "d day days",
    3600.0: "h hr hrs hour hours",
    60.0: "m min mins minute minutes",
    1.0: "s sec secs second seconds",
    0.001: "ms millisecond milliseconds",
}
_UNITS = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split()}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,20})?"
_PART = rf"({_NUMBER}) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))})"
_DURATION = rf"^(?:{_NUMBER}|(?:{_PART} ?)+)$"
_RATE = r"^([1-9][0-9]{0,8}) ?/ ?([0-9a-z. ]+)$"
_SIZE = rf"^({_NUMBER}) ?([kKMGT]i?B|B)?$"
_BYTES = {"b": 1} | {
    f"{prefix}{binary}b": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for binary in ("", "i")
}
_HOW_LONG = 'write a duration such as "250ms", "30s" or "1h30m", or a number of seconds'


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `count` runs in `period` seconds."""

    count: int
    period: float

    def __str__(self) -> str:
        return f"{self.count}/{self.period:f}"


def parse_duration(text: str) -> float:
    """Seconds, from "250ms", "1h30m" or a bare number of seconds."""
    try:
        return _seconds(text)
    except ValueError as error:
        raise ConfigError(f"{text[:80]!r}: {error}") from None


def format_duration(seconds: float) -> str:
    """The two largest units, such as "1h30m", in a form that `parse_duration` reads."""
    if seconds < 1:
        return f"{round(seconds * 1000)}ms" if seconds > 0 else "0s"
    if seconds < 60:
        return f"{seconds:.3g}s"
    left = round(seconds)
    parts: list[tuple[int, str]] = []
    for unit in "dhms":
        count, left = divmod(left, int(_UNITS[unit]))
        if count or parts:
            parts.append((count, unit))
    return "".join(f"{count}{unit}" for count, unit in parts[:2] if count)


def _seconds(value: object) -> float:
    if isinstance(value, str) and re.match(_DURATION, value.strip()):
        parts = re.findall(_PART, value) or [(value, "s")]
        value = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(_HOW_LONG)
    if not 0 <= value <= LONGEST_WAIT:
        raise ValueError("should be between zero and 1,000 years")
    return float(value)


def _duration(value: object) -> float:
    if (seconds := _seconds(value)) < 0.001:
        raise ValueError("should be at least 1ms")
    return seconds


def _rate(value: object) -> Rate:
    if isinstance(value, Rate):
        value = str(value)
    if isinstance(value, str) and (match := re.match(_RATE, value.strip())):
        count, period = match.groups()
        if period in _UNITS or re.match(_DURATION, period):
            return Rate(int(count), _UNITS.get(period) or _duration(period))
    raise ValueError('write a rate such as "200/s", "30/m" or "5/10s": a whole count, and a time')


def _size(value: object) -> int:
    if isinstance(value, str) and (match := re.match(_SIZE, value.strip(), re.IGNORECASE)):
        value = float(match[1]) * _BYTES[(match[2] or "b").lower()]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 2**60:
        raise ValueError('write a size such as "500MB" or "2GiB", or a number of bytes')
    return int(value)


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def optional(kind: Any) -> BeforeValidator:
    """TOML has no null, so `false` turns off what `[defaults]` turned on."""
    return BeforeValidator(
        lambda value: None if value is False or value == "false" else value,
        json_schema_input_type=kind | Literal[False],
    )


_DurationText = Annotated[str, Field(pattern=_DURATION)] | Annotated[float, Field(gt=0)]
_RateText = Annotated[str, Field(pattern=_RATE)]

Duration = Annotated[float, PlainValidator(_duration, json_schema_input_type=_DurationText)]
WrittenRate = Annotated[Rate, PlainValidator(_rate, json_schema_input_type=_RateText)]
_SizeText = Annotated[str, Field(pattern=_SIZE)] | Annotated[int, Field(gt=0)]
Size = Annotated[int, PlainValidator(_size, json_schema_input_type=_SizeText)]
OptionalDuration = Annotated[Duration | None, optional(Duration)]
OptionalRate = Annotated[WrittenRate | None, optional(WrittenRate)]
Number = BeforeValidator(_not_bool)
