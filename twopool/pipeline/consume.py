"""Stage 1: reading a pool's queues. It alone sets a prefetch, and keeps the reasons to pause."""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from enum import StrEnum
from typing import Protocol

from twopool.broker.backoff import keep_trying
from twopool.broker.port import Session, Subscription
from twopool.errors import BrokerError
from twopool.headers import QueueRole
from twopool.pipeline.job import Job
from twopool.pipeline.spec import PoolSpec
from twopool.policy.prefetch import Demand, Prefetch
from twopool.topology.names import overflow
from twopool.wire.frames import Delivery

log = logging.getLogger("twopool.worker")

TURNOVER = 4  # a prefetch that is used up so many times is adjusted before the next tick


class Pause(StrEnum):
    """Why a pool takes no work. It goes on once no reason is left."""

    STOPPING = "the worker is stopping"
    STANDBY = "another worker owns its route"
    RECOVERING = "it does not know yet which keys must wait"
    NO_EXECUTOR = "it has nowhere to run its handler"
    OPERATOR = "an operator has paused it"
    NO_CANCELS = "it cannot tell which messages are cancelled"


class Pauses:
    """The reasons that a pool has now."""

    def __init__(self) -> None:
        self.reasons: set[Pause] = set()
        self.listeners: list[Callable[[], None]] = []

    def set(self, reason: Pause, holds: bool) -> None:
        if holds != (reason in self.reasons):
            self.reasons ^= {reason}
            for listener in self.listeners:
                listener()


class Repair(Protocol):
    """What a pool asks of those who look after the topology."""

    demote_after: dict[str, float | None]

    def request(self, route: str, fault: str | None = None) -> None: ...

    async def check_may_consume(self, route: str) -> None: ...


class Consumer:
    """Stays subscribed to one queue, and hands its deliveries on as jobs."""

    def __init__(
        self,
        spec: PoolSpec,
        role: QueueRole,
        session: Session,
        repair: Repair,
        pauses: Pauses,
        sizing: Prefetch,
        now: Callable[[], float],
        number: int | None = None,
    ) -> None:
        """With a `number`, it reads that overflow queue in place of the role's own."""
        named_for = spec.name if number is None else overflow(spec.name, number)
        self.queue = spec.names.queue(named_for, role)
        self.received = self._adjusted_at = 0
        self._until: float = math.inf
        self._number = number
        self.on_jobs: Callable[[list[Job]], None] = lambda _: None
        self.on_loss: Callable[[], None] = lambda: None
        self.prefetch = 0  # as the broker has it; 0 while there is no consumer
        self.is_attached = False  # consuming, or able to and not asked to
        self._spec = spec
        self._role = role
        self._session = session
        self._repair = repair
        self._pauses = pauses
        self._sizing = sizing
        self._now = now
        self._subscription: Subscription | None = None
        self._changed = asyncio.Event()
        pauses.listeners.append(self._changed.set)

    @property
    def held(self) -> int:
        return self._subscription.held if self._subscription else 0

    @property
    def is_wanted(self) -> bool:
        return self.received < self._until

    @property
    def is_spooling(self) -> bool:
        """Whether it holds all the bytes that it may, so that further deliveries wait on disk."""
        return self._subscription is not None and self._subscription.spooled > 0

    @property
    def is_outgrown(self) -> bool:
        """Whether its prefetch has been used up several times since it was last adjusted."""
        return self.received - self._adjusted_at > TURNOVER * self._sizing.count

    @property
    def aim(self) -> int:
        """How many deliveries it should hold."""
        return self._sizing.count

    def want(self, is_wanted: bool, count: float = math.inf) -> None:
        """Whether to read this queue, apart from the pool's pauses, and about how many at most."""
        self._until = self.received + count if is_wanted else 0
        self._changed.set()

    def adjust(self, demand: Demand) -> None:
        self._adjusted_at = self.received
        self._sizing.follow(demand, self.held)
        if self._wanted() != self.prefetch:
            self._changed.set()

    async def run(self) -> None:
        while True:
            await keep_trying(f"consume {self.queue}")(self.consume)
            await asyncio.sleep(random.uniform(0.1, 0.3))

    def _wanted(self) -> int:
        return self._sizing.asked if self.is_wanted and not self._pauses.reasons else 0

    async def consume(self) -> None:
        """Until the subscription is lost, or this is cancelled."""

        def receive(deliveries: list[Delivery]) -> None:
            self._sizing.weigh(len(deliveries), subscription.weight)
            role, arrived = self._role, self._now() - subscription.waited
            jobs = [Job(each, subscription, role, arrived) for each in deliveries]
            for job in jobs if self._number is not None else ():
                job.overflow = self._number
            self.received += len(jobs)
            if not self.is_wanted:
                self._changed.set()
            self.on_jobs(jobs)

        spec = self._spec
        await self._repair.check_may_consume(spec.name)
        longest_hold = spec.config.longest_hold(spec.route)
        subscription = await self._session.subscribe(
            self.queue, receive, longest_hold=longest_hold, at_least=spec.slots + 1
        )
        subscription.ended.add_done_callback(self._ended)
        self._subscription = subscription
        try:
            await self._follow(subscription)
            log.warning("lost queue %s: %s", self.queue, subscription.ended.result())
            # A deleted queue takes its bindings with it, even if someone else makes it again.
            self._repair.request(spec.name)
        except BrokerError:
            self._repair.request(spec.name)
            raise
        finally:
            self._subscription, self.prefetch, self.is_attached = None, 0, False
            await subscription.close()

    async def _follow(self, subscription: Subscription) -> None:
        while not subscription.ended.done():
            self._changed.clear()
            if (wanted := self._wanted()) != self.prefetch:
                self.prefetch = self.prefetch or wanted  # deliveries may come before the answer
                await subscription.set_prefetch(wanted)
                self.prefetch = wanted
            else:
                self.is_attached = True
                await self._changed.wait()

    def _ended(self, _: object) -> None:
        self._changed.set()
        self.on_loss()
