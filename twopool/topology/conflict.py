"""A queue or exchange that exists with other arguments, and how AMQP reveals one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from twopool.broker.port import Admin, Binding, Exchange, Queue
from twopool.errors import Rejected, TopologyError
from twopool.topology.plan import TTL, Item, without_ttl

_INEQUIVALENT = re.compile(
    r"inequivalent arg '([^']+)'(?:.* but current is (?:(none)|(?:the value )?'([^']*)'))?"
)
_UNKNOWN = "another value"  # the broker cuts its reply at 255 bytes


@dataclass(frozen=True)
class Difference:
    argument: str
    current: object
    wanted: object

    @property
    def is_ttl(self) -> bool:
        return self.argument == TTL and self.current != _UNKNOWN

    def __str__(self) -> str:
        current, wanted = ("unset" if v is None else v for v in (self.current, self.wanted))
        return f"{self.argument} is {current} on the broker, and should be {wanted}"


@dataclass(frozen=True)
class Conflict:
    item: Exchange | Queue
    differences: tuple[Difference, ...]

    def __str__(self) -> str:
        kind = type(self.item).__name__.lower()
        return f"{kind} {self.item.name}: {'; '.join(map(str, self.differences))}"


def compare(item: Exchange | Queue, current: Mapping[str, object]) -> Conflict | None:
    """`current` has the same keys as `fixed` gives."""
    wanted = fixed(item)
    keys = (key for key in {**wanted, **current} if wanted.get(key) != current.get(key))
    differences = tuple(Difference(key, current.get(key), wanted.get(key)) for key in keys)
    return Conflict(item, differences) if differences else None


def fixed(item: Exchange | Queue) -> dict[str, object]:
    """All that the broker will not change once the item exists."""
    own = {"type": item.type, "internal": False} if isinstance(item, Exchange) else {}
    return {"durable": True, "auto_delete": False, **own, **item.arguments}


async def declare_or_compare(admin: Admin, item: Item) -> Conflict | None:
    """Declare an item. If it exists in another form, leave it and say how it differs."""
    try:
        await admin.declare(item)
    except Rejected as error:
        if error.code != 406 or isinstance(item, Binding):
            raise
        first = _read(error, item)
        hidden = await _behind(admin, item, first)
        return Conflict(item, (first, *(hidden.differences if hidden else ())))
    return None


async def _behind(admin: Admin, item: Exchange | Queue, first: Difference) -> Conflict | None:
    """The broker names only the first difference, and a harmless one may hide others."""
    if not first.is_ttl:
        return None
    arguments = without_ttl(item.arguments)
    if first.current is not None:
        arguments[TTL] = int(str(first.current))
    return await declare_or_compare(admin, replace(item, arguments=arguments))


def _read(error: Rejected, item: Exchange | Queue) -> Difference:
    found = _INEQUIVALENT.search(str(error))
    if not found:
        raise TopologyError(f"{item.name} cannot be declared: {error}")
    argument, unset, value = found.groups()
    current = None if unset else _UNKNOWN if value is None else value
    return Difference(argument, current, fixed(item).get(argument))
