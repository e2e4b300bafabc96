"""Creating what is missing, and sending stray messages back to their routes."""

from twopool.errors import TopologyError
from twopool.operate.live import LiveNamespace
from twopool.topology.declare import (
    MAKE_ROOM,
    MIGRATE,
    BindingRefused,
    NotReady,
    ensure_route,
    ensure_shared,
)
from twopool.topology.drift import Drift


async def declare(live: LiveNamespace, drift: Drift) -> None:
    """On a conflict, nothing is changed."""
    refuse_foreign(drift)
    if drift.unfinished:
        raise TopologyError(
            f"the migration of route {drift.unfinished[0]} is unfinished; {MIGRATE}"
        )
    if drift.outdated:
        raise TopologyError(f"{drift.outdated[0]}; {MIGRATE}")
    await ensure_all(live)


def refuse_foreign(drift: Drift) -> None:
    if drift.foreign:
        raise TopologyError(f"{drift.foreign[0]}; {MAKE_ROOM}")


async def ensure_all(live: LiveNamespace) -> None:
    await ensure_shared(live.session, live.names)
    refusals = []
    for name, route in live.config.routes.items():
        try:
            await ensure_route(live.session, live.names, name, route)
        except BindingRefused as refusal:
            refusals.append(str(refusal))
        except NotReady:
            continue  # the next survey tells, and the other routes need not wait
    if refusals:
        raise TopologyError("; ".join(refusals))


async def return_strays(live: LiveNamespace) -> int:
    """A stray fell due while its route had no secondary queue. Its routing key names the route."""
    homes = {route: live.secondary(route) for route in live.config.routes}
    return await live.move(live.names.stray, lambda delivery: homes.get(delivery.routing_key))
