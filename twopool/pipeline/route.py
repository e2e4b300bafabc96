"""One route in one worker: its pools, and the little that they share."""

from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from twopool.broker.port import Session
from twopool.fleet.reports import MOST_LISTED
from twopool.fleet.store import Store
from twopool.fleet.view import View
from twopool.headers import QueueRole
from twopool.pipeline.consume import Pause
from twopool.pipeline.order.ordering import Ordering
from twopool.pipeline.order.pool import OrderedPool
from twopool.pipeline.pool import Pool, Services
from twopool.pipeline.spec import PoolSpec
from twopool.policy.throttle import Throttle


class RoutePools:
    """What ownership and operators steer. A route that needs one view begins by standing by."""

    def __init__(
        self,
        specs: Sequence[PoolSpec],
        services: Services,
        sessions: Mapping[QueueRole, Session],
        store: Store,
    ) -> None:
        route = specs[0].route
        self.needs_owner = route.order is not None
        self.is_capped = route.is_capped
        self.view = View(specs[0].name, store, is_guarded=route.needs_one_view)
        self.throttle = Throttle(route, specs[0].processes)
        shared = (self.view, self.throttle)
        self.ordering: Ordering | None = None
        self.pools: list[Pool]
        if route.order is None:
            self.pools = [Pool(spec, services, sessions[spec.role], *shared) for spec in specs]
        else:
            # With the lock on the same connection, nothing can be acknowledged once that is lost.
            session = sessions[QueueRole.PRIMARY]
            pools = {spec.role: OrderedPool(spec, services, session, *shared) for spec in specs}
            self.pools, self.ordering = list(pools.values()), Ordering(pools, session, services)
        self.stand_by(route.needs_one_view)

    @property
    def is_running(self) -> bool:
        lingers = self.ordering is not None and any(pool.execution.overdue for pool in self.pools)
        return lingers or any(pool.is_running for pool in self.pools)

    @property
    def is_empty(self) -> bool:
        if self.ordering is not None and self.ordering.is_open:
            return False
        return all(pool.is_empty and not pool.is_consuming for pool in self.pools)

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        if self.ordering is not None:
            return [self.ordering.run()]
        return [work for pool in self.pools for work in pool.tasks()]

    def stand_by(self, stands_by: bool) -> None:
        for pool in self.pools:
            pool.pauses.set(Pause.STANDBY, stands_by)

    def lost(self) -> None:
        """Unless it keeps order, its runs go on. One that ends late is followed by another."""
        if self.ordering is not None:
            self.ordering.lose()

    def facts(self) -> dict[str, Any]:
        """For operators."""
        noisy = dict.fromkeys(name for pool in self.pools for name in pool.scheduler.noisy_groups())
        return {
            "breaker_open": self.throttle.is_open,
            "open_groups": list(self.view.open_breakers)[:MOST_LISTED],
            "open_group_count": len(self.view.open_breakers),
            "noisy_groups": list(noisy)[:MOST_LISTED],
            "noisy_group_count": len(noisy),
            **(self.ordering.facts() if self.ordering else {}),
        }
