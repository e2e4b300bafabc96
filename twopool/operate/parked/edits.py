"""Lines of an export, chosen or changed by another program, that stand in for their originals."""

import json
import sqlite3
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, Self

from twopool.envelope import Envelope
from twopool.errors import ConfigError, InvalidBody, TwopoolError
from twopool.headers import Headers
from twopool.operate.messages.message import ref_of
from twopool.operate.parked import export_line
from twopool.operate.publish import numbered_lines, read_json


class Edits:
    """They are kept in a temporary database, so that any number fit."""

    def __init__(self) -> None:
        self._lines = sqlite3.connect("")
        self._lines.execute("CREATE TABLE lines (ref TEXT, line TEXT)")
        self._lines.execute("CREATE INDEX by_ref ON lines (ref)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()

    def __len__(self) -> int:
        """How many have not been taken."""
        return int(self._lines.execute("SELECT count(*) FROM lines").fetchone()[0])

    def load(self, stream: BufferedReader, route: str | None) -> None:
        """All of it is checked before anything is replayed."""
        try:
            self._lines.executemany("INSERT INTO lines VALUES (?, ?)", _rows(stream, route))
        except sqlite3.Error as error:
            raise TwopoolError(f"the lines cannot be kept in a temporary file: {error}") from None

    def take(self, ref: str) -> tuple[Envelope, Headers] | None:
        """Each line stands in for one message."""
        query = "SELECT rowid, line FROM lines WHERE ref = ? LIMIT 1"
        if (row := self._lines.execute(query, (ref,)).fetchone()) is None:
            return None
        self._lines.execute("DELETE FROM lines WHERE rowid = ?", row[:1])
        envelope = export_line.read(json.loads(row[1]))
        return envelope, envelope.headers


def _rows(stream: BufferedReader, route: str | None) -> Iterator[tuple[str, str]]:
    for lines in numbered_lines(stream):
        for number, line in lines:
            try:
                if line.strip():
                    value = read_json(line, "write one export on each line, as `jq -c` does")
                    yield _ref(value, route), json.dumps(value)
            except InvalidBody as error:
                raise ConfigError(f"line {number}: {error}. Nothing was replayed.") from None


def _ref(line: Any, route: str | None) -> str:
    if not export_line.is_marked(line):
        raise InvalidBody("it is not a line of `twopool parked export`")
    envelope = export_line.read(line, advice="keep the other keys when you edit one")
    match line:
        case {"about": {"ref": str(ref)}}:
            return ref
    if route is None:
        raise InvalidBody("it has no about.ref, so the command needs the route's name")
    return ref_of(route, envelope, envelope.headers.parked, None)
