"""One line of `twopool parked export`, written and read back. It is a stored format."""

import base64
import json
from typing import Any

from pydantic_core import to_json

from twopool.envelope import Envelope
from twopool.errors import InvalidBody
from twopool.operate.messages.message import StoredMessage
from twopool.operate.messages.rewriter import Rewriter
from twopool.wire import frames
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties

MARK = "twopool-export"
VERSION = 1

_FRAME = {MARK, "about", "properties_base64"}


def write(message: StoredMessage) -> bytes:
    """`about` is for people and for jq. The properties, with the headers, are what is read back."""
    about = message.about()
    properties, _ = _REWRITER.copy(message)
    line = {
        MARK: VERSION,
        "about": about,
        **message.body_as_json(),
        "properties_base64": base64.b64encode(properties).decode(),
    }
    # The quick encoder leaves what is not ASCII unescaped, and a terminal may obey some of that.
    text = to_json(line)
    return (text if text.isascii() else json.dumps(line, separators=(",", ":")).encode()) + b"\n"


def _with_all_headers(message: StoredMessage) -> tuple[bytes, bytes]:
    envelope, headers = message.opened
    sent = envelope.properties
    return Properties(sent.fields, sent.headers + headers.entries()).encode(), envelope.body


_REWRITER = Rewriter(_with_all_headers)


def is_marked(value: object) -> bool:
    return isinstance(value, dict) and MARK in value


def read(line: dict[str, Any], advice: str = "--verbatim sends such lines as bodies") -> Envelope:
    """A marked line that is not wholly an export is refused: nothing is guessed."""
    try:
        properties, body = _contents(line)
        Properties.parse(properties)  # opening would drop them without a word
    except (ValueError, TypeError) as error:
        raise InvalidBody(
            f'it has the key "{MARK}", but is not an export that can be read: {error}; {advice}'
        ) from None
    return Envelope.open(Delivery(0, False, frames.address("", ""), properties, body))


def _contents(line: dict[str, Any]) -> tuple[bytes, bytes]:
    if line[MARK] != VERSION:
        raise ValueError(f"this twopool reads version {VERSION} only")
    match {name: value for name, value in line.items() if name not in _FRAME}:
        case {"body": str(text), **others} if not others:
            body = text.encode()
        case {"body_base64": str(text), **others} if not others:
            body = base64.b64decode(text, validate=True)
        case _:
            raise ValueError("it needs either body or body_base64, as text, and no unknown key")
    properties = base64.b64decode(line.get("properties_base64", ""), validate=True)
    return properties, body
