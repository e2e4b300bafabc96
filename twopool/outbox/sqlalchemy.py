"""The outbox for SQLAlchemy, plain and async."""

import asyncio
import inspect
import itertools
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import greenlet_spawn

from twopool.config import load_config
from twopool.errors import ConfigError
from twopool.outbox.flush import flush
from twopool.outbox.rows import TABLE, NewRow, new_row, new_rows
from twopool.outbox.table import Table
from twopool.publisher import Options

if TYPE_CHECKING:  # these need greenlet, which only async users install
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

    Async = AsyncSession | AsyncConnection | async_scoped_session[Any]
    Plain = Session | sa.Connection | scoped_session[Any]

T = TypeVar("T")


class Outbox:
    """Adds its table to your `metadata`. With no `namespace`, rows go to that of the relay."""

    def __init__(
        self, metadata: sa.MetaData, namespace: str | None = None, *, table: str = TABLE
    ) -> None:
        if not isinstance(metadata, sa.MetaData):
            raise ConfigError("Outbox takes a MetaData, such as Base.metadata")
        self.namespace = namespace or ""
        self.table = sa.Table(
            table,
            metadata,
            sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
            sa.Column("state", sa.String(16), nullable=False),
            sa.Column("error", sa.Text),
            sa.Column("created_ms", sa.BigInteger, nullable=False),
            sa.Column("namespace", sa.String(60), nullable=False),
            sa.Column("route", sa.String(60), nullable=False),
            sa.Column("pool", sa.String(16), nullable=False),
            sa.Column("message_id", sa.String(255), nullable=False),
            sa.Column("properties", sa.LargeBinary, nullable=False),
            sa.Column("body", sa.LargeBinary, nullable=False),
            sa.Index(f"{table}_state", "state", "id"),
            sqlite_autoincrement=True,
        )
        self._insert = self.table.insert().inline()

    @overload
    def publish(
        self, session: "Plain", route: str, data: object, **options: Unpack[Options]
    ) -> str: ...

    @overload
    def publish(
        self, session: "Async", route: str, data: object, **options: Unpack[Options]
    ) -> Coroutine[Any, Any, str]: ...

    def publish(self, session: Any, route: str, data: object, **options: Unpack[Options]) -> object:
        """Write a message in the session's transaction, and return its id.

        With an async session or connection, await it.
        """
        message_id, row = new_row(self.namespace, route, data, options)
        return self._write(session, [row], message_id)

    @overload
    def publish_many(
        self, session: "Plain", route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> int: ...

    @overload
    def publish_many(
        self, session: "Async", route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> Coroutine[Any, Any, int]: ...

    def publish_many(
        self, session: Any, route: str, items: Iterable[object], **options: Unpack[Options]
    ) -> object:
        """The same for each item. Returns how many."""
        rows = new_rows(self.namespace, route, items, options)
        return self._write(session, rows, len(rows))

    def flush(self, session: Session | sa.Connection) -> None:
        """For tests: hand the rows that this session sees to the open `Harness`."""
        if not isinstance(session, sa.Connection):
            session = session.connection({"clause": self._insert})
        database = _Database(session.dialect, lambda: session)
        flush(self._table(database), self.namespace or load_config().namespace)

    def lend(self, url: str, use: Callable[[Table], None]) -> None:
        """Call `use` with the table in this database. It may block, also with an async driver."""
        try:
            engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        except ImportError as error:
            raise ConfigError(f"TWOPOOL_OUTBOX_URL names a missing driver: {error}") from None
        except (ArgumentError, ValueError):  # their text may hold the password
            example = "postgresql+psycopg://USER:PASSWORD@HOST/NAME"
            raise ConfigError(f"TWOPOOL_OUTBOX_URL should look like {example}") from None
        database = _Database(engine.dialect, engine.connect)

        def run() -> None:
            try:
                use(self._table(database))
            finally:
                database.close()

        asyncio.run(greenlet_spawn(run)) if engine.dialect.is_async else run()

    def _table(self, database: "_Database") -> Table:
        return Table(database, database.dialect.identifier_preparer.format_table(self.table))

    def _write(self, session: Any, rows: list[NewRow], result: T) -> T | Awaitable[T]:
        if not hasattr(session, "execute"):
            kind = type(session).__name__
            raise ConfigError(f"the outbox takes a session or a connection first, not {kind}")
        # With no rows, an INSERT would write one of defaults.
        nothing = sa.select(self.table.c.id).where(sa.false())
        written = session.execute(self._insert, rows) if rows else session.execute(nothing)
        return _after(written, result) if inspect.isawaitable(written) else result


async def _after(writing: Awaitable[object], result: T) -> T:
    await writing
    return result


class _Database:
    """A relay's view of an SQLAlchemy connection."""

    def __init__(self, dialect: sa.Dialect, connect: Callable[[], sa.Connection]) -> None:
        self.dialect = dialect
        self.vendor = dialect.name
        self.errors: tuple[type[Exception], ...] = (SQLAlchemyError,)
        self._connect = connect
        self._connection: sa.Connection | None = None

    def run(self, sql: str, *parameters: object) -> Sequence[Sequence[Any]]:
        if self._connection is None:
            try:
                self._connection = self._connect()
            except Exception as error:  # asyncpg's come through unwrapped
                raise SQLAlchemyError(str(getattr(error, "orig", error))) from None
        numbers = itertools.count(1)
        mark = _MARKS.get(self.dialect.paramstyle, "%s")
        sql = re.sub("%s", lambda _: mark.format(next(numbers)), sql)
        result = self._connection.exec_driver_sql(sql, parameters)
        return result.all() if result.returns_rows else []

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()
            connection.close()


_MARKS = {"qmark": "?", "numeric_dollar": "${}"}
