"""Declaring what is missing, as a worker does when it starts or repairs. Nothing is deleted."""

from twopool.broker.port import Admin, Binding, Queue
from twopool.config import Route
from twopool.errors import TopologyError
from twopool.headers import QueueRole
from twopool.topology import plan
from twopool.topology.conflict import declare_or_compare
from twopool.topology.names import Names

MIGRATE = "stop the route's workers and run `twopool declare --migrate`"
MAKE_ROOM = "remove it once it is empty and unused, or choose another namespace"


class NotReady(TopologyError):
    """The route cannot run yet, but may later with no change to the configuration."""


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
    return await admin.has_exchange(names.marker(route))


async def _subscribe(admin: Admin, route: str, bindings: list[Binding]) -> None:
    missing = set()
    for binding in bindings:
        if await admin.has_exchange(binding.exchange):
            await admin.declare(binding)
        else:
            missing.add(binding.exchange)
    if missing:
        exchanges = ", ".join(sorted(missing))
        raise NotReady(f"route {route} binds an exchange that does not exist yet: {exchanges}")
