"""All the SQL of a relay, for PostgreSQL and SQLite, through Django or through SQLAlchemy."""

import fcntl
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from twopool.errors import ConfigError
from twopool.outbox.rows import Row, State, storable

MOST_ROWS = 1000
MOST_BYTES = 8 << 20

_LOCK_CLASS = 0x74776F70  # "twop"; the table's oid is the lock's other half
_FROZEN_AFTER = "30s"  # PostgreSQL then takes the turn away from a relay that has stopped


class Database(Protocol):
    """One connection. It opens when first used, and again after `close`."""

    @property
    def vendor(self) -> str: ...

    @property
    def errors(self) -> tuple[type[Exception], ...]:
        """What `run` raises when the database fails."""

    def run(self, sql: str, *parameters: object) -> Sequence[Sequence[Any]]:
        """One statement, with `%s` for each parameter. A relay's connection commits each."""

    def close(self) -> None: ...


def check_vendor(vendor: str) -> None:
    if vendor not in ("postgresql", "sqlite"):
        raise ConfigError(f"the outbox needs PostgreSQL or SQLite, not {vendor}")


class Table:
    """The outbox as a relay uses it. `name` is quoted as its database needs."""

    def __init__(self, database: Database, name: str) -> None:
        check_vendor(database.vendor)
        self.database = database
        self._name = name

    def has_ready(self) -> bool:
        return bool(self._first(State.READY, "id", 1))

    def blocked(self) -> dict[int, tuple[str, str]]:
        """The id of each blocked row, with its namespace and route."""
        found = self._first(State.BLOCKED, "id, namespace, route", 2**31 - 1)
        return {row_id: (namespace, route) for row_id, namespace, route in found}

    def read(self, blocked: Sequence[int] = ()) -> list[Row]:
        """These blocked rows, and a batch of the oldest that are ready.

        No position is kept, so a row whose transaction commits late is found like any other.
        """
        ids, size = [*blocked], 0
        for row_id, length in self._first(State.READY, "id, length(body)", MOST_ROWS):
            ids.append(row_id)
            if (size := size + length) >= MOST_BYTES:
                break
        found = self._run(f"SELECT {', '.join(Row._fields)} FROM @ WHERE {_among(ids)} ORDER BY id")
        return [Row._make((*row[:-2], bytes(row[-2]), bytes(row[-1]))) for row in found]

    def delete(self, ids: Sequence[int]) -> None:
        if ids:
            self._run(f"DELETE FROM @ WHERE {_among(ids)}")

    def mark(self, ids: Sequence[int], state: State, error: str | None = None) -> None:
        if ids:
            sql = f"UPDATE @ SET state = '{state}', error = %s WHERE {_among(ids)}"
            self._run(sql, error and storable(error))

    def release(self) -> None:
        """Make ready the rows that no longer have a blocked one in front of them."""
        blocked = f"SELECT namespace, route FROM @ WHERE state = '{State.BLOCKED}'"
        self._run(
            f"UPDATE @ SET state = '{State.READY}' "
            f"WHERE state = '{State.BEHIND}' AND (namespace, route) NOT IN ({blocked})"
        )

    def count(self) -> dict[str, tuple[int, int]]:
        """For each state, how many rows it has, and when its oldest was written."""
        found = self._run("SELECT state, count(*), min(created_ms) FROM @ GROUP BY state")
        return {state: (count, oldest) for state, count, oldest in found}

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Whether this relay alone may move rows inside the block. It never waits for another."""
        if self.database.vendor == "sqlite":
            with self._file_lock() as taken:
                yield taken
            return
        # A transaction's lock, unlike a session's, also works through PgBouncer.
        with self._transaction("BEGIN ISOLATION LEVEL READ COMMITTED"):
            yield self._run(
                f"SELECT pg_try_advisory_xact_lock({_LOCK_CLASS}, "
                "CAST(CAST(CAST(CAST(%s AS text) AS regclass) AS oid) AS integer)), "
                f"set_config('idle_in_transaction_session_timeout', '{_FROZEN_AFTER}', true)",
                self._name,
            )[0][0]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Changes that take effect together, inside a turn."""
        if self.database.vendor == "sqlite":
            with self._transaction("BEGIN IMMEDIATE"):
                yield
        else:
            yield

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        self._run(begin)
        try:
            yield
        except BaseException:
            with suppress(*self.database.errors):
                self._run("ROLLBACK")
            raise
        self._run("COMMIT")

    @contextmanager
    def _file_lock(self) -> Iterator[bool]:
        """SQLite's own lock would make the application's writers wait for the broker."""
        path = self._run("PRAGMA database_list")[0][2]
        if not path:
            raise ConfigError("a relay cannot share an SQLite database that is in memory")
        with open(f"{path}-twopool.lock", "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True

    def _first(self, state: State, columns: str, most: int) -> Sequence[Sequence[Any]]:
        return self._run(
            f"SELECT {columns} FROM @ WHERE state = '{state}' ORDER BY id LIMIT {most}"
        )

    def _run(self, sql: str, *parameters: object) -> Sequence[Sequence[Any]]:
        return self.database.run(sql.replace("@", self._name), *parameters)


def _among(ids: Iterable[int]) -> str:
    return f"id IN ({','.join(map(str, ids)) or 'NULL'})"
