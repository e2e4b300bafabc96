"""A queue or exchange that exists with other arguments, and how AMQP reveals one."""

import re
from dataclasses import dataclass, replace

from twopool.broker.port import Admin, Binding, Exchange, Queue
from twopool.errors import Rejected, TopologyError
from twopool.topology.plan import TTL, Item

_INEQUIVALENT = re.compile(
    r"inequivalent arg '([^']+)'(?:.* but current is (?:(none)|(?:the value )?'([^']*)'))?"
)
UNKNOWN = "another value"  # the broker cuts its reply at 255 bytes


@dataclass(frozen=True)
class Difference:
    argument: str
    current: object
    wanted: object

    def __str__(self) -> str:
        current, wanted = ("unset" if v is None else v for v in (self.current, self.wanted))
        setting = " (demote_after, in ms)" if self.argument == TTL else ""
        return f"{self.argument}{setting} is {current} on the broker, and should be {wanted}"


async def declare_or_compare(admin: Admin, item: Item) -> list[Difference]:
    """Declare an item. If it exists in another form, leave it and say how it differs."""
    try:
        await admin.declare(item)
    except Rejected as error:
        if error.code != 406 or isinstance(item, Binding):
            raise
        difference = _read(error, item)
        if difference.argument != TTL or difference.current == UNKNOWN:
            return [difference]
        # The broker names only the first difference, and a harmless one may hide others.
        arguments = {key: value for key, value in item.arguments.items() if key != TTL}
        if difference.current is not None:
            arguments[TTL] = int(str(difference.current))
        return [difference, *await declare_or_compare(admin, replace(item, arguments=arguments))]
    return []


def _read(error: Rejected, item: Exchange | Queue) -> Difference:
    found = _INEQUIVALENT.search(str(error))
    if not found:
        raise TopologyError(f"{item.name} cannot be declared: {error}")
    argument, unset, value = found.groups()
    wanted = {"durable": "true", "auto_delete": "false", "internal": "false", **item.arguments}
    if isinstance(item, Exchange):
        wanted["type"] = item.type
    current = None if unset else UNKNOWN if value is None else value
    return Difference(argument, current, wanted.get(argument))
