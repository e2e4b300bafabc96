"""How numbers, times and others' text read on a page."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel

from twopool.config import Rate, format_duration
from twopool.text import safe, without_passwords

UNKNOWN = "\N{EN DASH}"
FILTERS = (
    *("clip", "count", "rate", "duration", "plural"),
    *("when", "when_ms", "sparkline", "json_text", "sentence"),
)


def as_text(value: object) -> object:
    """Every value that a template prints passes through here, before it is escaped."""
    if isinstance(value, Markup | int):
        return value
    text = without_passwords(str(value))
    return text if text.isprintable() else "\n".join(map(safe, text.expandtabs(4).split("\n")))


def clip(value: object, length: int = 200) -> str:
    text = without_passwords(str(value))
    return text if len(text) <= length else text[: length - 1] + "…"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}".rstrip(".") + "."


def json_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def count(value: float | None) -> str:
    return UNKNOWN if value is None or math.isnan(value) else f"{value:,.0f}"


def rate(value: float | None) -> str:
    if value is None or math.isnan(value):
        return UNKNOWN
    return f"{value:.1f}/s" if 0 < value < 9.95 else f"{value:,.0f}/s"


def duration(seconds: float | None) -> str:
    if seconds is None or math.isnan(seconds):
        return UNKNOWN
    return (
        f"{max(seconds * 1000, 0.1):.1f}ms" if 0 < seconds < 0.00995 else format_duration(seconds)
    )


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def when(unix_seconds: float | None) -> Markup:
    """Such as "5m ago". The page's script keeps it current."""
    if unix_seconds is None:
        return Markup(UNKNOWN)
    ahead = unix_seconds - time.time()
    span = format_duration(round(abs(ahead)))
    text = "just now" if abs(ahead) < 1 else f"in {span}" if ahead > 0 else f"{span} ago"
    moment = datetime.fromtimestamp(unix_seconds, UTC)
    tag = Markup('<time datetime="{}" title="{:%Y-%m-%d %H:%M:%S} UTC">{}</time>')
    return tag.format(moment.isoformat(timespec="milliseconds"), moment, text)


def when_ms(unix_ms: int | None) -> Markup:
    return when(None if unix_ms is None else unix_ms / 1000)


def sparkline(values: Sequence[float], least_top: float) -> str:
    """The points of an SVG line, in a box of 100 by 20."""
    known = [(at, value) for at, value in enumerate(values) if not math.isnan(value)]
    top = max([least_top, *(value for _, value in known)])
    step = 100 / max(len(values) - 1, 1)
    return " ".join(f"{at * step:.0f},{19 - 18 * value / top:.1f}" for at, value in known)


def settings_of(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, str, bool]]:
    """Each key as twopool.toml has it, its value, and whether the file sets it."""
    for name, value in section:
        if isinstance(value, BaseModel) and not isinstance(value, Rate):
            yield from settings_of(value, f"{prefix}{name}.")
        else:
            is_time = isinstance(value, float) and name not in ("factor", "jitter")
            text = format_duration(value) if is_time else _setting(value)
            yield prefix + name, text, name in section.model_fields_set


def _setting(value: Any) -> str:
    match value:
        case None | ():
            return "off" if value is None else "none"
        case Rate():
            return f"{value.count}/{format_duration(value.period)}".replace("/1s", "/s")
        case tuple():
            return ", ".join(map(_setting, value))
        case BaseModel():
            return " ".join(str(item) for _, item in value if item)
        case int():
            return f"{value:,}"
    return str(value)
