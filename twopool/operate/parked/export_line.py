"""One line of `twopool parked export`, written and read back. It is a stored format."""

import base64
from binascii import b2a_base64
from typing import Any

from twopool.envelope import Envelope
from twopool.errors import InvalidBody
from twopool.operate.messages.message import StoredMessage
from twopool.operate.messages.rewriter import Rewriter
from twopool.operate.parked.about_form import about_as_json, as_json
from twopool.wire import frames
from twopool.wire.frames import Delivery
from twopool.wire.properties import Properties

MARK = "twopool-export"
VERSION = 1

_FRAME = {MARK, "about", "properties_base64"}
_LINE = b'{"%b":%d,' % (MARK.encode(), VERSION) + b'"about":%b,%b,"properties_base64":"%b"}\n'


def write(message: StoredMessage) -> bytes:
    """`about` is for people and for jq. The properties, with the headers, are what is read back."""
    about = about_as_json(message)
    properties, _ = _REWRITER.copy(message)
    body = as_json(message.body_as_json())[1:-1]
    return _LINE % (about, body, b2a_base64(properties, newline=False))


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
