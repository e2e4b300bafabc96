"""Checking what a person typed for an analysis. `name` is what they know the option as."""

from twopool.config import Dedup, format_duration, parse_duration
from twopool.config.section import BadSetting
from twopool.errors import ConfigError


def key_sources(name: str, by: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return Dedup(key=by).key
    except BadSetting as error:
        raise ConfigError(f"{name}{error.problem}") from None


def duration_up_to(name: str, text: str, most: float) -> float:
    if not 0 < (seconds := parse_duration(text)) <= most:
        raise ConfigError(
            f"{name} {text}: should be above zero, and at most {format_duration(most)}"
        )
    return seconds
