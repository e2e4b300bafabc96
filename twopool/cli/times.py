"""Moments, as they are typed on a command line."""

from datetime import datetime

from twopool.config import parse_duration
from twopool.errors import ConfigError

A_TIME = "a time with its zone, such as 2030-01-31T09:00:00+01:00"


def parse_time(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{text[:80]!r}: write {A_TIME}") from None
    if moment.utcoffset() is None:
        raise ConfigError(f"{text!r} has no time zone: write {A_TIME}")
    return moment


def parse_duration_or_time(text: str) -> float | datetime:
    return parse_time(text) if "-" in text[1:] else parse_duration(text)
