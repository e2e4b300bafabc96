"""In a test, rows go straight to the harness, and no relay runs."""

from twopool.errors import ConfigError
from twopool.headers import QueueRole
from twopool.outbox.rows import Row
from twopool.outbox.table import Table
from twopool.policy.volume import Volume
from twopool.publisher import stand_in
from twopool.publisher.blocking import finish
from twopool.topology.names import Names


def flush(table: Table, namespace: str) -> None:
    """All that the table's connection sees. What a relay would set aside raises its error."""
    if stand_in.current is None:
        raise ConfigError("flush is for tests, and needs an open Harness: run `twopool relay`")
    while rows := table.read():
        table.delete([row.id for row in rows])
        deliver(rows, namespace, stand_in.current)


def deliver(rows: list[Row], namespace: str, world: stand_in.StandIn) -> None:
    async def send() -> None:
        sender, volume = world.broker.sender("relay"), Volume()
        for row in rows:
            names = Names(row.namespace or namespace)
            await sender.require(names.queue(row.route, QueueRole(row.pool)))
            await sender.send(*row.seal(names, world.clock.unix_ms(), volume))

    finish(send())
