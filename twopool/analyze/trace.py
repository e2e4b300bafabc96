"""A trace: when each message came, a hash of its key, and its size. The file is a stored format."""

import codecs
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from msgspec import DecodeError, Meta, json
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from twopool.collector import collecting_every
from twopool.config import Kind
from twopool.config.route import KeySource
from twopool.errors import ConfigError
from twopool.policy.keys import DEFAULT_SOURCES

MOST_MESSAGES = 2_000_000  # 20 bytes each
LONGEST_SECONDS = 86_400
NO_KEY = 0  # the key could not be read, so the message never folds

_LONGEST_LINE = 65_536
_LINES_AT_ONCE = 1000


class Heading(BaseModel):
    """The first line of the file."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True)

    version: Literal[1] = Field(alias="twopool-trace")
    source: str
    route: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    kind: Kind | None = None
    by: tuple[KeySource, ...] = ()
    seconds: float = Field(ge=0, le=2 * LONGEST_SECONDS)
    messages: int = Field(ge=0, le=MOST_MESSAGES)
    missed: bool = False

    @property
    def key_kind(self) -> Kind:
        """With no kind known, messages are copies only if both routing key and body agree."""
        return self.kind or Kind.REFERENCE

    @property
    def key(self) -> Sequence[str]:
        return self.by or DEFAULT_SOURCES[self.key_kind]


@dataclass
class Trace:
    heading: Heading
    times: "array[int]" = field(default_factory=partial(array, "q"))  # microseconds from its start
    keys: "array[int]" = field(default_factory=partial(array, "Q"))
    sizes: "array[int]" = field(default_factory=partial(array, "I"))
    labels: dict[int, str] = field(default_factory=dict)  # what some keys were; never saved

    def __len__(self) -> int:
        return len(self.times)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.times, self.keys, self.sizes, strict=True)

    def first(self, count: int) -> "Trace":
        return Trace(self.heading, self.times[:count], self.keys[:count], self.sizes[:count])

    def add(self, time: int, key: int, size: int) -> None:
        self.times.append(time)
        self.keys.append(key)
        self.sizes.append(size)


_Row = tuple[
    Annotated[int, Meta(ge=0)],
    Annotated[str, Meta(min_length=1, max_length=16)] | None,
    Annotated[int, Meta(ge=0, lt=2**32)],
]
_decode_rows = json.Decoder(list[_Row], strict=False).decode
_is_hex = re.compile("[0-9a-fA-F]*").fullmatch


def save(trace: Trace, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        print(trace.heading.model_dump_json(by_alias=True), file=file)
        for time, key, size in trace:
            file.write(
                f"[{time},null,{size}]\n" if key == NO_KEY else f'[{time},"{key:016x}",{size}]\n'
            )


def load(path: Path) -> Trace:
    try:
        with path.open("rb") as file, collecting_every(100_000):
            return _read(file)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read(file: BinaryIO) -> Trace:
    lines = iter(partial(file.readline, _LONGEST_LINE), b"")
    filled = ((n, text) for n, line in enumerate(lines, start=1) if (text := _text(line)))
    number, first = next(filled, (1, b""))
    trace = Trace(_heading(first))
    while some := list(islice(lines, _LINES_AT_ONCE)):
        try:
            _add_rows(trace, list(filter(bytes.strip, some)))
        except ValueError:
            _add_singly(trace, some, number + 1)
        number += len(some)
    if len(trace) < trace.heading.messages:
        raise ValueError(f"it is cut short: {len(trace):,} of {trace.heading.messages:,} messages")
    return trace


def _text(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _add_singly(trace: Trace, lines: list[bytes], first_number: int) -> None:
    """Slowly, to name the line that is at fault."""
    for number, line in enumerate(lines, first_number):
        try:
            if text := _text(line):
                _add_rows(trace, [text])
        except ValueError as error:
            raise ValueError(f"line {number}{error}") from None


def _add_rows(trace: Trace, lines: list[bytes]) -> None:
    """All or none."""
    try:
        rows = _decode_rows(b"[%b]" % b",".join(lines))
    except (DecodeError, UnicodeError):
        rows = []
    times, keys, sizes = zip(*rows, strict=True) if rows else ((), (), ())
    if len(rows) != len(lines) or not _is_hex("".join(filter(None, keys))):
        raise ValueError(' should be [microseconds, "hash", bytes]')
    in_order = [*trace.times[-1:], *times, trace.heading.seconds * 1e6 + 1]
    if in_order != sorted(in_order):
        raise ValueError(": its time is out of order, or past the trace's end")
    if len(trace) + len(rows) > trace.heading.messages:
        raise ValueError(f": the first line says {trace.heading.messages:,} messages in all")
    trace.times.fromlist(list(times))
    trace.keys.fromlist([int(key, 16) if key else NO_KEY for key in keys])
    trace.sizes.fromlist(list(sizes))


def _heading(line: bytes) -> Heading:
    try:
        return Heading.model_validate_json(line, by_name=False)
    except ValidationError as error:
        fault = error.errors()[0]
    if fault["loc"] == ("twopool-trace",) and fault["type"] != "missing":
        raise ValueError("this twopool reads traces of version 1 only")
    if fault["loc"] in ((), ("twopool-trace",)) or b'"twopool-trace"' not in line:
        raise ValueError(
            "not a trace from `twopool analyze --save`, in UTF-8 with a line for each row"
        )
    raise ValueError(f"line 1: {fault['loc'][0]}: {fault['msg']}")
