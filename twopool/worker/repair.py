"""Keeping the topology in place under a running worker."""

import asyncio
import logging
import math
from collections.abc import Iterable

from twopool.broker.port import Admin, Queue
from twopool.config import Config, format_duration
from twopool.errors import (
    AccessRefused,
    BrokerError,
    ConfigError,
    Rejected,
    TopologyError,
    TwopoolError,
)
from twopool.log_limit import LogLimit
from twopool.topology import plan
from twopool.topology.declare import (
    NotReady,
    demote_after_in_force,
    ensure_route,
    ensure_shared,
    if_permitted,
    is_migrating,
)
from twopool.topology.names import Names
from twopool.waits import until_set

log = logging.getLogger("twopool.worker")

SHORTEST_GAP, LONGEST_GAP = 1, 5

_Faults = type[TwopoolError] | tuple[type[TwopoolError], ...]


class TopologyRepair:
    """Declares at the start, and again when a pool finds something missing."""

    def __init__(self, admin: Admin, config: Config, *, declare: bool) -> None:
        self.unready: dict[str, str] = {}  # each route, and why
        self.demote_after = {name: r.primary.demote_after for name, r in config.routes.items()}
        self._admin = admin
        self._config = config
        self._names = Names(config.namespace)
        self._declare = declare
        self._suspected: set[str] = set()
        self._requested = asyncio.Event()
        self._checking = asyncio.Lock()
        self._clear_until: dict[str, float] = {}
        self._warn = LogLimit(log, most_kinds=1000).warning  # each route has texts of its own

    async def start(self) -> None:
        """Raises on what waiting cannot mend."""
        await self._check_holds()
        if not self._declare:
            await self._verify()
            return
        try:
            await ensure_shared(self._admin, self._names)
            for name in self._config.routes:
                await self._ensure(name, tolerated=NotReady)
        except AccessRefused:
            raise
        except BrokerError as fault:
            if isinstance(fault, Rejected) and fault.code == 403:
                advice = "declare as another user, and run with --no-declare"
                raise Rejected(f"{fault}: {advice}", 403) from None
            # Such as a race with another worker's declaring.
            self._failed(self._config.routes, fault)

    def request(self, route: str, fault: str | None = None) -> None:
        """Something of this route, or of the ladder, may be missing."""
        if fault is not None:
            self._warn(
                f"cannot move a message of route {route}, which stays unacknowledged: {fault}"
            )
        if self._declare:
            self._suspected.add(route)
            self._requested.set()

    async def check_may_consume(self, route: str) -> None:
        """The usual answer costs a channel, so a route's consumers share it. Routes take turns."""
        async with self._checking:
            now = asyncio.get_running_loop().time()
            if now < self._clear_until.get(route, 0):
                return
            if await is_migrating(self._admin, self._names, route):
                raise NotReady(f"route {route} is being migrated")
            self._clear_until[route] = now + SHORTEST_GAP

    async def run(self) -> None:
        while True:
            await until_set(self._requested, LONGEST_GAP if self.unready else math.inf)
            self._requested.clear()
            suspected, self._suspected = self._suspected, set()
            await self._repair(suspected)
            await asyncio.sleep(SHORTEST_GAP)

    async def _repair(self, suspected: set[str]) -> None:
        """A route that cannot be repaired is unready, and holds up no other."""
        left = suspected.union(self.unready)
        try:
            if suspected:
                await ensure_shared(self._admin, self._names)
            for name in sorted(left):
                await self._ensure(name, tolerated=(TopologyError, Rejected))
                left.remove(name)
        except AccessRefused:
            raise
        except TwopoolError as fault:
            self._failed(left, fault)

    def _failed(self, routes: Iterable[str], fault: TwopoolError) -> None:
        self._warn(reason := f"cannot repair the topology: {fault}")
        for name in routes:
            self.unready[name] = reason
            self.request(name)

    async def _ensure(self, name: str, tolerated: _Faults) -> None:
        about = (self._admin, self._names, name, self._config.routes[name])
        try:
            warnings = await ensure_route(*about)
            self.demote_after[name] = await demote_after_in_force(*about)
            for text in warnings:
                self._warn(text)
        except tolerated as fault:
            self.unready[name] = str(fault)
            self._warn(str(fault))
        else:
            self.unready.pop(name, None)

    async def _check_holds(self) -> None:
        """A broker that took a running message back would have it run twice at once."""
        stated = self._config.ack_timeout
        for name, route in self._config.routes.items():
            needed = self._config.longest_hold(route)
            if needed > stated and not await self._admin.takes_consumer_timeout():
                raise ConfigError(
                    f"route {name} may hold a message for {format_duration(needed)}, but before "
                    f"4.3 RabbitMQ takes it back after its consumer_timeout, which ack_timeout "
                    f"says is {format_duration(stated)}. Set consumer_timeout = "
                    f"{math.ceil(needed * 1000)} in rabbitmq.conf, and then ack_timeout = "
                    f'"{format_duration(needed)}" in twopool.toml; or lower the timeout'
                )

    async def _verify(self) -> None:
        for name, route in self._config.routes.items():
            if await is_migrating(self._admin, self._names, name):
                continue
            items = plan.for_route(self._names, name, route)
            for queue in (item.name for item in reversed(items) if isinstance(item, Queue)):
                if await if_permitted(self._admin.has_queue(queue)) is False:
                    raise TopologyError(f"queue {queue} does not exist: run `twopool declare`")
