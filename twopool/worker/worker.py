"""A worker: the pools of every route, their connections, and an orderly stop."""

import asyncio
import logging
import math
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from twopool.broker.port import Broker, Session
from twopool.clock import Clock
from twopool.config import Config, Settings, vhost
from twopool.errors import ConfigError, TwopoolError
from twopool.executors.base import Executors
from twopool.fleet.cancels import CancelReader, open_reader
from twopool.fleet.failsafe import open_store
from twopool.fleet.ownership import Ownership
from twopool.fleet.peers import Peers
from twopool.headers import POOLS, QueueRole
from twopool.pipeline.consume import Pause
from twopool.pipeline.pool import Pool, Services
from twopool.pipeline.route import RoutePools
from twopool.pipeline.spec import PoolSpec
from twopool.topology.names import Names
from twopool.waits import until
from twopool.worker.control import Control
from twopool.worker.repair import TopologyRepair

log = logging.getLogger("twopool.worker")

STEP = 1.0  # the most that a stop waits at each of its steps, once its grace is over
SLOW_START = 30


@dataclass(frozen=True)
class Options:
    """The flags of `twopool run`. Slots and rates are multiplied by `processes`."""

    pools: tuple[QueueRole, ...] = POOLS
    grace: float = 25
    declare: bool = True
    processes: int = 1
    is_alone: bool = False  # as in the harness: there is no one to hear of


class Worker:
    """It reaches the outside only through the broker, the clock and the executors it is given."""

    def __init__(
        self,
        config: Config,
        settings: Settings,
        broker: Broker,
        clock: Clock,
        executors: Executors,
        options: Options,
        cancels: CancelReader | None = None,
    ) -> None:
        self.executors = executors
        self.routes: dict[str, RoutePools] = {}
        self.pools: list[Pool] = []
        self.sessions: dict[QueueRole, Session] = {
            pool: broker.session(pool, patient=True, gathers=pool is QueueRole.SECONDARY)
            for pool in options.pools
        }
        store_url = settings.dedup_url.get_secret_value() if settings.dedup_url else None
        self.store = open_store(store_url, clock)
        _refuse_one_pool(config, options, has_store=store_url is not None)
        self._config = config
        self._vhost = vhost(settings.urls[0])
        self._sender = broker.sender("publishing")
        self.peers = Peers(self.sessions[options.pools[0]], self._sender, Names(config.namespace))
        self._clock = clock
        self._options = options
        admin = self.sessions[options.pools[-1]]
        self._repair = TopologyRepair(admin, config, declare=options.declare)
        if store_url:
            cancels = open_reader(store_url, self._vhost, config.namespace)
        self.control = Control(
            config, admin, self._sender, self.peers, self._repair, cancels, clock
        )
        self.control.reporting.read_facts = self.facts
        loop = asyncio.get_running_loop()
        self.started: asyncio.Future[None] = loop.create_future()  # all that can consume does
        self._fault: asyncio.Future[None] = loop.create_future()

    def unready(self) -> list[str]:
        """Why it is not ready. Empty when every consumer is attached."""
        detached = [f"{pool.spec} is not consuming" for pool in self.pools if not pool.is_attached]
        if not self.pools:
            return ["starting"]
        parts = (self._repair.unready, self._ownership.unready, self.control.cancelling.unready)
        return [*(reason for part in parts for reason in part.values()), *detached]

    def facts(self) -> dict[str, dict[str, Any]]:
        """For operators: how each route stands here."""
        role = self._ownership.role
        return {name: {"role": role(name), **route.facts()} for name, route in self.routes.items()}

    async def run(self) -> None:
        """Until it is cancelled. It then stops in order, or at once if cancelled again."""
        # A stop is no error to the lifespan, which may have no `finally` around its `yield`.
        async with self.executors:
            with suppress(asyncio.CancelledError):
                await self._work()
        raise asyncio.CancelledError

    async def _work(self) -> None:
        sender = self._sender
        tasks: list[asyncio.Task[None]] = []
        async with AsyncExitStack() as stack:
            closers = [self.store.close, self.control.close, sender.close]
            closers += [session.close for session in self.sessions.values()]
            stack.push_async_callback(lambda: asyncio.gather(*(close() for close in closers)))
            for session in self.sessions.values():
                await session.connect()
            await self.store.connect()
            await self._repair.start()

            self._build_pools(
                Services(self.executors, sender, self._repair, self._clock, self._fail)
            )
            stack.push_async_callback(self._close, tasks)
            await self.control.start(self.pools)
            listening = [] if self._options.is_alone else [self.peers.run()]
            listening += self.control.work(is_alone=self._options.is_alone)
            consuming = [work for route in self.routes.values() for work in route.tasks()]
            consuming.append(self._ownership.run())
            for work in (self._repair.run(), self._announce(), *listening, *consuming):
                tasks.append(asyncio.create_task(work))
                tasks[-1].add_done_callback(self._check)
            stack.push_async_callback(self.control.finish)
            stack.push_async_callback(self._stop)
            await self._fault

    def _build_pools(self, services: Services) -> None:
        services.quarantine.stir()
        options, pools = self._options, []
        for name in self._config.routes:
            about = (self.executors.handlers[name], self._vhost, options.processes)
            specs = [PoolSpec(self._config, name, role, *about) for role in options.pools]
            self.routes[name] = RoutePools(specs, services, self.sessions, self.store)
            pools += self.routes[name].pools
        self._ownership = Ownership(
            {name: route for name, route in self.routes.items() if route.view.is_guarded},
            self.sessions[options.pools[0]],
            self.store,
            None if options.is_alone else self.peers,
            Names(self._config.namespace),
            self._clock.monotonic,
            may_own=QueueRole.PRIMARY in options.pools,
        )
        self.pools = pools  # last, since other threads take it to mean that all is built
        self.peers.on("groups", self._hear_of_groups)
        self.peers.on_connect.append(self._tell_of_groups)

    def _tell_of_groups(self) -> None:
        """A worker whose file has no groups yet, or no longer, must read their queues too."""
        if names := [name for name, route in self._config.routes.items() if route.group]:
            self.peers.send("groups", names)

    def _hear_of_groups(self, _: str, names: list[str]) -> None:
        for pool in self.pools:
            if pool.spec.name in names:
                pool.overflow.look_again()

    async def _announce(self) -> None:
        def is_attached() -> bool:
            return self._ownership.is_settled and all(pool.is_attached for pool in self.pools)

        await until(is_attached, SLOW_START)  # a route that is being migrated must wait
        self.started.set_result(None)
        await until(is_attached, math.inf)
        slots = [f"{p.spec.name} {p.spec.role} x{p.spec.slots}" for p in self.pools]
        log.info("ready: %s", ", ".join(slots))

    async def _stop(self) -> None:
        """Flush, pause, which hands back what waits, let runs finish, and cut the rest short."""
        pools, loop = self.pools, asyncio.get_running_loop()
        deadline = loop.time() + self._options.grace
        log.info("stopping: running handlers have %g s to finish", self._options.grace)
        self.executors.begin_stop()
        for pool in pools:
            pool.flush()
        await asyncio.sleep(0.01)  # for free slots to take what was flushed
        self._ownership.is_stopping = True
        for pool in pools:
            pool.pauses.set(Pause.STOPPING, True)
        grace = max(deadline - loop.time(), STEP / 4)
        await until(lambda: not any(pool.is_running for pool in pools), grace)
        for pool in pools:
            pool.cut_short()
        left = max(deadline - loop.time(), 0) + 1.5 * STEP
        await until(lambda: all(route.is_empty for route in self.routes.values()), left)
        if not self._options.is_alone:  # so that the next owner need not wait for our silence
            await until(lambda: not self._ownership.holds_locks, STEP / 2)
            await self.peers.flush(STEP / 10)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.executors.finish_hooks()

    async def _close(self, tasks: list[asyncio.Task[None]]) -> None:
        for pool in self.pools:
            pool.close()
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=STEP)

    def _check(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (fault := task.exception()):
            self._fail(fault)

    def _fail(self, fault: BaseException) -> None:
        """A worker that went on without one of its parts would be quietly deaf."""
        if not self._fault.done():
            if not isinstance(fault, TwopoolError):
                log.critical("the worker is stopping after a fault of its own: %r", fault)
            self._fault.set_exception(fault)


def _refuse_one_pool(config: Config, options: Options, *, has_store: bool) -> None:
    for name, route in config.routes.items():
        if len(options.pools) == 1 and route.order is not None:
            raise ConfigError(
                f"route {name} keeps order, so one worker runs both of its pools: "
                "drop --pool, or leave the route out with --route"
            )
        if len(options.pools) == 1 and route.needs_one_view and not has_store:
            raise ConfigError(
                f"route {name} needs one view of its keys, so one worker runs both of its pools: "
                "drop --pool, leave the route out with --route, or set TWOPOOL_DEDUP_URL"
            )
