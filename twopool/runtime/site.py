"""What a pool is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field

from twopool.broker.port import Sender, Session
from twopool.clock import Clock
from twopool.config import Route
from twopool.handler import Handler
from twopool.headers import QueueRole
from twopool.policy.throttle import Throttle
from twopool.runtime.hooks import ParkHooks
from twopool.runtime.quarantine import Quarantine
from twopool.runtime.turn import Turn
from twopool.stores.base import Store
from twopool.topology.names import Names
from twopool.worker.repair import TopologyRepair


@dataclass(frozen=True, slots=True)
class Shared:
    """The same for every pool of a worker."""

    names: Names
    scope: str  # the vhost and the namespace
    clock: Clock
    state: object
    sender: Sender
    store: Store
    upkeep: TopologyRepair
    park_hooks: ParkHooks
    on_fault: Callable[[BaseException], None]  # for a bug in twopool itself
    quarantine: Quarantine = field(default_factory=Quarantine)
    # All secondary pools together get one share of the loop to admit, and one to run.
    secondary_turns: tuple[Turn, Turn] = field(default_factory=lambda: (Turn(), Turn()))


@dataclass(frozen=True, slots=True)
class Site:
    """One pool of one route."""

    shared: Shared
    name: str
    route: Route
    handler: Handler
    throttle: Throttle  # the route's other pool has the same one
    hold_limit: float
    pool: QueueRole
    session: Session

    @property
    def concurrency(self) -> int:
        route = self.route
        return (route.primary if self.pool is QueueRole.PRIMARY else route.secondary).concurrency
