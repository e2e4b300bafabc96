"""Declaring what is missing, as a worker does when it starts or repairs. Nothing is deleted."""

from collections.abc import Awaitable

from twopool.broker.port import Admin, Binding, Queue
from twopool.config import Route
from twopool.errors import Rejected, TopologyError
from twopool.headers import QueueRole
from twopool.topology import plan
from twopool.topology.conflict import declare_or_compare
from twopool.topology.names import Names

MIGRATE = "stop the route's workers and run `twopool declare --migrate`"
MAKE_ROOM = "remove it once it is empty and unused, or choose another namespace"


class NotReady(TopologyError):
    """The route cannot run yet, but may later with no change to the configuration."""


class BindingRefused(NotReady):
    """The broker will not make a binding. The rest of the route is declared."""


async def ensure_shared(admin: Admin, names: Names) -> None:
    for item in plan.shared(names):
        if conflict := await declare_or_compare(admin, item):
            raise TopologyError(f"{conflict}; {MAKE_ROOM}")


async def ensure_route(admin: Admin, names: Names, name: str, route: Route) -> list[str]:
    """Returns a warning for each difference that is safe to run on."""
    if await is_migrating(admin, names, name):
        raise NotReady(
            f"route {name} is being migrated; if that was cut short, "
            "`twopool declare --migrate` finishes it"
        )
    warnings = []
    for item in plan.for_route(names, name, route):
        if conflict := await declare_or_compare(admin, item):
            is_primary = conflict.item.name == names.queue(name, QueueRole.PRIMARY)
            if not (is_primary and all(each.is_ttl for each in conflict.differences)):
                raise TopologyError(f"{conflict}; {MIGRATE}")
            warnings.append(f"{conflict}; for the new demote_after to apply, {MIGRATE}")
    await _subscribe(admin, name, plan.subscriptions(names, name, route))
    return warnings


async def demote_after_in_force(
    admin: Admin, names: Names, name: str, route: Route
) -> float | None:
    """Until a change is migrated, the primary queue keeps the TTL that it was made with."""
    primary = names.queue(name, QueueRole.PRIMARY)
    for item in plan.for_route(names, name, route):
        is_primary = isinstance(item, Queue) and item.name == primary
        if is_primary and (conflict := await declare_or_compare(admin, item)):
            current = conflict.differences[0].current
            return None if current is None else int(str(current)) / 1000
    return route.primary.demote_after


async def is_migrating(admin: Admin, names: Names, route: str) -> bool:
    """False also for a user who may not look. A migration stops when it meets a consumer."""
    return await if_permitted(admin.has_exchange(names.marker(route))) is True


async def if_permitted(lookup: Awaitable[bool]) -> bool | None:
    """None if the user may not ask, as from RabbitMQ 4.2.6 without a permission on the name."""
    try:
        return await lookup
    except Rejected as refusal:
        if refusal.code != 403:
            raise
        return None


async def _subscribe(admin: Admin, route: str, bindings: list[Binding]) -> None:
    """One binding that cannot be made does not keep the route from its others."""
    missing, refused = set(), []
    for binding in bindings:
        if await if_permitted(admin.has_exchange(binding.exchange)) is False:
            missing.add(binding.exchange)
            continue
        try:
            await admin.declare(binding)
        except Rejected as refusal:
            if refusal.code == 403:
                raise
            refused.append(f"cannot bind {binding.exchange} with key {binding.key!r}: {refusal}")
    if refused:
        raise BindingRefused(f"route {route} {'; and '.join(refused)}")
    if missing:
        exchanges = ", ".join(sorted(missing))
        raise NotReady(f"route {route} binds an exchange that does not exist yet: {exchanges}")
