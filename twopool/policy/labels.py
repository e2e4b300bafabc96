"""A message's group and its order key, as text. No code of the user's is run to read them."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from twopool.message import Message
from twopool.policy.keys import source_reader
from twopool.wire import tables

LONGEST = 200  # characters; the end of a longer one is replaced by its digest

Reader = Callable[[Message[Any]], str | None]


def label_reader(sources: Sequence[str]) -> Reader:
    """With no sources, it reads the producer's group. It gives None for a key that is missing."""
    parts = list(map(source_reader, sources)) or [_producers_group]

    def read(message: Message[Any]) -> str | None:
        try:
            if len(parts) == 1 and type(value := parts[0](message)) in (str, int):
                label = str(value)
            else:
                label = "/".join([_text(part(message)) for part in parts])
        except Exception:
            return None
        if len(label) <= LONGEST:
            return label
        return f"{label[: LONGEST - 17]}#{sha256(tables.raw_text(label)).hexdigest()[:16]}"

    return read


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return tables.text(value)
    return value if isinstance(value, str) else to_json(value).decode()


def _producers_group(message: Message[Any]) -> str:
    if not (group := message.group) or group.isspace():
        raise LookupError
    return group
