"""Publishing through the outbox, in the current transaction."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django import db
from django.apps import apps
from django.db import transaction

from twopool.django import conf
from twopool.errors import ConfigError
from twopool.outbox.flush import deliver
from twopool.outbox.rows import TABLE, NewRow, as_read, new_row, new_rows
from twopool.outbox.table import Table, check_vendor
from twopool.publisher import Options, stand_in


def publish(
    route: str,
    data: object,
    *,
    using: str | None = None,
    namespace: str | None = None,
    **options: Unpack[Options],
) -> str:
    """Write a message to the outbox of the database `using`, and return its id.

    A relay publishes it if and when the transaction commits. `namespace` names another service's.
    """
    message_id, row = new_row(_namespace(namespace, route), route, data, options)
    _write([row], using)
    return message_id


def publish_many(
    route: str,
    items: Iterable[object],
    *,
    using: str | None = None,
    namespace: str | None = None,
    **options: Unpack[Options],
) -> int:
    """The same for each item. Returns how many."""
    rows = new_rows(_namespace(namespace, route), route, items, options)
    _write(rows, using)
    return len(rows)


async def apublish(
    route: str,
    data: object,
    *,
    using: str | None = None,
    namespace: str | None = None,
    **options: Unpack[Options],
) -> str:
    """`publish` for async code."""
    return await sync_to_async(publish)(route, data, using=using, namespace=namespace, **options)


def table(using: str | None) -> Table:
    """As a relay uses it."""
    connection = db.connections[_alias(using)]
    return Table(_Database(connection), connection.ops.quote_name(TABLE))


def _namespace(other: str | None, route: str) -> str:
    if other:
        return other
    config = conf.config()
    config.route(route)  # a typo is better found here than by the relay
    return config.namespace


def _write(rows: list[NewRow], using: str | None) -> None:
    model, alias = _model(), _alias(using)
    check_vendor(db.connections[alias].vendor)
    if world := stand_in.current:
        transaction.on_commit(partial(deliver, list(map(as_read, rows)), "", world), alias)
    elif len(rows) == 1:
        model.objects.using(alias).create(**rows[0])
    else:
        model.objects.using(alias).bulk_create([model(**row) for row in rows], batch_size=1000)


def _alias(using: str | None) -> str:
    alias = using or db.router.db_for_write(_model())
    if alias not in db.connections:
        raise ConfigError(f"settings.DATABASES has no {alias!r}")
    return alias


def _model() -> Any:
    if not apps.is_installed("twopool.django"):
        raise ConfigError('add "twopool.django" to INSTALLED_APPS, and migrate')
    return apps.get_model("twopool", "OutboxMessage")


class _Database:
    """A relay's view of a Django connection."""

    errors = (db.Error,)

    def __init__(self, connection: Any) -> None:
        self.vendor: str = connection.vendor
        self.close = connection.close
        self._connection = connection

    def run(self, sql: str, *parameters: object) -> Sequence[Sequence[Any]]:
        connection = self._connection
        if not connection.get_autocommit():
            connection.set_autocommit(True)
        # Not `cursor()`, which under DEBUG would log and keep a hundred polls a second.
        with connection.wrap_database_errors:
            cursor = connection.make_cursor(connection.create_cursor())
        with cursor:
            cursor.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []
