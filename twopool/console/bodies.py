"""A message's body, as text for a page."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from twopool.bodies.content import as_utf8
from twopool.errors import InvalidBody
from twopool.operate.messages.message import StoredMessage
from twopool.text import without_passwords

TEXT_SHOWN = 100_000  # characters
BINARY_SHOWN = 1024
PREVIEW = 160
MOST_INDENTS = 20

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+')


class Body(NamedTuple):
    form: str
    text: str
    is_cut: bool


def shown(message: StoredMessage) -> Body:
    try:
        text = as_utf8(message.body, message.opened[0].properties.encode()).decode()
    except (InvalidBody, UnicodeDecodeError):
        start = message.body[:BINARY_SHOWN]
        lines = (f"{at:04x}  {start[at : at + 16].hex(' ')}" for at in range(0, len(start), 16))
        return Body("binary", "\n".join(lines), len(message.body) > BINARY_SHOWN)
    if len(text) <= TEXT_SHOWN and _is_json(text):
        return Body("JSON", "".join(_indented(text)), False)
    return Body("text", _start_of(text, TEXT_SHOWN), len(text) > TEXT_SHOWN)


def preview(message: StoredMessage) -> str:
    """It unpacks nothing, since a page has many."""
    text = message.body[: 20 * PREVIEW].decode(errors="replace")
    if "\0" in text or "\ufffd" in text[:PREVIEW]:
        return f"({len(message.body):,} bytes)"
    return " ".join(_start_of(text, PREVIEW).split())


def _start_of(text: str, length: int) -> str:
    """Passwords go first: one that is cut short no longer looks like one."""
    return without_passwords(text[: length + 4096].replace("\\/", "/"))[:length]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _indented(text: str) -> Iterator[str]:
    """Token by token, so that long numbers and repeated keys stay as they were sent."""
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, MOST_INDENTS)
        if token in ("{", "[", ","):
            yield token + new_line
        elif token in ("}", "]"):
            yield new_line + token
        elif token.startswith('"'):
            yield json.dumps(json.loads(token), ensure_ascii=False)
        else:
            yield ": " if token == ":" else token
