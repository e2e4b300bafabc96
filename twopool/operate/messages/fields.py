"""Reading one field of a message as text, for `--where` and `--by`."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache

from twopool.errors import ConfigError
from twopool.message import Message
from twopool.operate.messages.message import StoredMessage, readable
from twopool.policy.keys import source_reader

SOURCES = "header:NAME, json:PATH, exchange or routing_key"


def check_source(source: str) -> None:
    kind, _, name = source.partition(":")
    if not (kind in ("header", "json") and name) and source not in ("exchange", "routing_key"):
        raise ConfigError(f"{source[:80]!r} is not a field of a message: write {SOURCES}")


@lru_cache(maxsize=64)
def field_reader(source: str) -> Callable[[StoredMessage], str | None]:
    """As a route's keys read it. What is not text is written as JSON; what is missing is None."""
    read = source_reader(source)

    def text(message: StoredMessage) -> str | None:
        try:
            value = read(Message(message.delivery, message.opened[0]))
        except Exception:  # any body may be here, and one that is not JSON has no such field
            return None
        plain = str(value) if isinstance(value, Decimal) else readable(value)
        return plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"))

    return text
