"""A worker: the pools of every route, their connections, and an orderly stop."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from twopool.broker.port import Broker, Session
from twopool.clock import Clock
from twopool.config import Config
from twopool.handler import Handler
from twopool.headers import QueueRole
from twopool.observe.address import Address
from twopool.policy.throttle import Throttle
from twopool.runtime.hooks import ParkHook, ParkHooks
from twopool.runtime.pool import Pool
from twopool.runtime.site import Shared, Site
from twopool.runtime.watchdog import Watchdog
from twopool.stores.base import Store
from twopool.topology.names import Names
from twopool.worker.repair import TopologyRepair

log = logging.getLogger("twopool.worker")

POOLS = (QueueRole.PRIMARY, QueueRole.SECONDARY)
STEP = 1.0  # the most that a stop waits for the broker, at each of its steps
SLOW_START = 30


@dataclass(frozen=True)
class Options:
    pools: tuple[QueueRole, ...] = POOLS
    grace: float = 25
    declare: bool = True
    http: Address | None = None


@dataclass(frozen=True)
class Surroundings:
    """All that a worker reaches outside itself."""

    broker: Broker
    vhost: str
    store: Store
    clock: Clock


class Worker:
    def __init__(
        self,
        config: Config,
        handlers: Mapping[str, Handler],
        outside: Surroundings,
        options: Options,
        on_park: Sequence[ParkHook] = (),
    ) -> None:
        self.http = options.http
        self.park_hooks = ParkHooks(on_park)
        self.pools: list[Pool] = []
        self.sessions: dict[QueueRole, Session] = {
            pool: outside.broker.session(pool, patient=True) for pool in options.pools
        }
        self.watchdog = Watchdog(self.pools)
        self._config = config
        self._handlers = handlers
        self._outside = outside
        self._options = options
        self._upkeep = TopologyRepair(
            self.sessions[options.pools[-1]], config, declare=options.declare
        )
        loop = asyncio.get_running_loop()
        self.started: asyncio.Future[None] = loop.create_future()  # all that can consume does
        self._fault: asyncio.Future[None] = loop.create_future()

    def unready(self) -> list[str]:
        """Why it is not ready. Empty when every consumer is attached."""
        detached = [
            f"the {pool.site.pool} pool of route {pool.site.name} is not consuming"
            for pool in self.pools
            if not pool.is_attached
        ]
        return [*self._upkeep.unready.values(), *detached] if self.pools else ["starting"]

    async def run(self, state: object) -> None:
        """Until it is cancelled. It then stops in order, or at once if cancelled again."""
        sender = self._outside.broker.sender("publishing")
        tasks: list[asyncio.Task[None]] = []
        async with AsyncExitStack() as stack:
            closers = [self._outside.store.close, sender.close]
            closers += [session.close for session in self.sessions.values()]
            stack.push_async_callback(lambda: asyncio.gather(*(close() for close in closers)))
            for session in self.sessions.values():
                await session.connect()
            await self._outside.store.connect()
            await self._upkeep.start()

            names = Names(self._config.namespace)
            shared = Shared(
                names=names,
                scope=f"{self._outside.vhost}:{names.namespace}",
                clock=self._outside.clock,
                state=state,
                sender=sender,
                store=self._outside.store,
                upkeep=self._upkeep,
                park_hooks=self.park_hooks,
                on_fault=self._fail,
            )
            shared.quarantine.stir()
            self._build_pools(shared)
            stack.enter_context(self.watchdog)
            stack.push_async_callback(self._close, tasks)
            feeds = [feed.run() for pool in self.pools for feed in pool.feeds]
            for work in (self._upkeep.run(), self.park_hooks.run(state), self._announce(), *feeds):
                tasks.append(asyncio.create_task(work))
                tasks[-1].add_done_callback(self._check)
            stack.push_async_callback(self._stop)
            await self._fault

    def _build_pools(self, shared: Shared) -> None:
        for name, route in self._config.routes.items():
            throttle, hold_limit = Throttle(route), self._config.hold_limit(route)
            for pool, session in self.sessions.items():
                handler = self._handlers[name]
                site = Site(shared, name, route, handler, throttle, hold_limit, pool, session)
                self.pools.append(Pool(site))

    async def _announce(self) -> None:
        def is_attached() -> bool:
            return all(pool.is_attached for pool in self.pools)

        await _until(is_attached, SLOW_START)  # a route that is being migrated must wait
        self.started.set_result(None)
        await _until(is_attached, math.inf)
        slots = [f"{p.site.name} {p.site.pool} x{p.site.concurrency}" for p in self.pools]
        log.info("ready: %s", ", ".join(slots))

    async def _stop(self) -> None:
        """Flush, stop consuming, release what waits, let the rest finish, release that too."""
        pools, loop = self.pools, asyncio.get_running_loop()
        deadline = loop.time() + self._options.grace
        log.info("stopping: running handlers have %g s to finish", self._options.grace)
        for pool in pools:
            pool.flush()
        await asyncio.sleep(0.01)  # for free slots to take what was flushed
        for pool in pools:
            pool.pause()
        # Released any sooner, a delivery would come straight back.
        await _until(lambda: not any(feed.prefetch for p in pools for feed in p.feeds), STEP)
        # Quick runs go first: their acks would be lost behind a flood of releases.
        await _until(lambda: not any(pool.is_running for pool in pools), STEP / 4)
        for pool in pools:
            pool.release()
        await _until(lambda: not any(pool.is_running for pool in pools), deadline - loop.time())
        for pool in pools:
            pool.release_running()
            pool.release()
        left = max(deadline - loop.time(), STEP)
        await _until(lambda: not any(pool.is_moving for pool in pools), left)
        await _until(lambda: not self.park_hooks.waiting, deadline - loop.time())

    async def _close(self, tasks: list[asyncio.Task[None]]) -> None:
        for pool in self.pools:
            pool.close()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=STEP)

    def _check(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (fault := task.exception()):
            self._fail(fault)

    def _fail(self, fault: BaseException) -> None:
        """A worker that went on without one of its parts would be quietly deaf."""
        if not self._fault.done():
            log.critical("the worker is stopping after a fault of its own: %r", fault)
            self._fault.set_exception(fault)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not condition() and loop.time() < deadline:
        await asyncio.sleep(0.02)
