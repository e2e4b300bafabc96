"""A trace: when each message came, a hash of its key, and its size. The file is a stored format."""

import codecs
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from twopool.config import Kind
from twopool.config.route import KeySource
from twopool.errors import ConfigError
from twopool.policy.keys import DEFAULT_SOURCES

MOST_MESSAGES = 2_000_000  # 20 bytes each
LONGEST_SECONDS = 86_400
NO_KEY = 0  # the key could not be read, so the message never folds

_LONGEST_LINE = 65_536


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


_ROW = TypeAdapter(
    tuple[
        Annotated[int, Field(ge=0)],
        Annotated[str, Field(pattern=r"^[0-9a-fA-F]{1,16}$")] | None,
        Annotated[int, Field(ge=0, lt=2**32)],
    ]
)


def save(trace: Trace, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        print(trace.heading.model_dump_json(by_alias=True), file=file)
        for time, key, size in trace:
            file.write(
                f"[{time},null,{size}]\n" if key == NO_KEY else f'[{time},"{key:016x}",{size}]\n'
            )


def load(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            return _read(_lines(file))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), start=1):
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, text


def _read(lines: Iterator[tuple[int, bytes]]) -> Trace:
    trace = Trace(_heading(next(lines, (1, b""))[1]))
    expected, latest, end = trace.heading.messages, 0, trace.heading.seconds * 1e6 + 1
    for number, line in lines:
        try:
            time, key, size = _ROW.validate_json(line)
        except ValidationError:
            raise ValueError(f'line {number} should be [microseconds, "hash", bytes]') from None
        if not latest <= time <= end:
            raise ValueError(f"line {number}: its time is out of order, or past the trace's end")
        if len(trace) == expected:
            raise ValueError(f"line {number}: the first line says {expected:,} messages in all")
        trace.add(latest := time, int(key, 16) if key else NO_KEY, size)
    if len(trace) < expected:
        raise ValueError(f"it is cut short: {len(trace):,} of {expected:,} messages")
    return trace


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
