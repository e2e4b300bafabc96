"""The queues in which a noisy group's excess waits, out of the way of the others."""

import asyncio
import math
import zlib
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from twopool.broker.port import Session
from twopool.errors import AccessRefused, BrokerError
from twopool.headers import QueueRole
from twopool.pipeline.consume import Consumer
from twopool.pipeline.job import Job
from twopool.pipeline.settle import Settler
from twopool.pipeline.spec import PoolSpec
from twopool.policy.moves import Move, Outcome
from twopool.policy.prefetch import Demand
from twopool.topology.names import OVERFLOW_QUEUES, STOPPED
from twopool.waits import until_set
from twopool.wire.tables import raw_text

VACANT_AFTER = 1.0  # seconds in which a queue was given nothing and held nothing
MOST_TENANTS = 1000  # groups that are remembered for each queue
LOOK_AFTER = {True: 1.0, False: 60.0}  # between looks at the stopped queue: with messages, without
SWEEP_AFTER, SWEEP_RATE = 300, 100  # it is gone through unasked no sooner, and no faster a second


class Assignment:
    """Which overflow queue each group uses. Up to eight have one each, and more share."""

    def __init__(self) -> None:
        self._queues: dict[str, int] = {}
        self._tenants: list[dict[str, None]] = [{} for _ in range(OVERFLOW_QUEUES)]
        self._backlogs = [0] * OVERFLOW_QUEUES  # as far as this worker knows
        self._used_at = [-math.inf] * OVERFLOW_QUEUES

    def sent(self, group: str, now: float) -> int:
        if (number := self._queues.get(group)) is None:
            first = zlib.crc32(raw_text(group))  # so that workers choose alike
            order = [(first + step) % OVERFLOW_QUEUES for step in range(OVERFLOW_QUEUES)]
            number = min(order, key=lambda n: (bool(self._tenants[n]), self._backlogs[n]))
        self._note(group, number, +1, now)
        return number

    def received(self, group: str, number: int, now: float) -> None:
        self._note(group, number, -1, now)

    def vacate(self, number: int, now: float) -> None:
        """The queue's consumer holds nothing."""
        if self._tenants[number] and now - self._used_at[number] > VACANT_AFTER:
            for group in list(self._tenants[number]):
                self._forget(group, number)
            self._backlogs[number] = 0

    def _note(self, group: str, number: int, change: int, now: float) -> None:
        self._used_at[number] = now
        self._backlogs[number] = max(self._backlogs[number] + change, 0)
        if group not in (tenants := self._tenants[number]):
            tenants[group] = None
            self._queues.setdefault(group, number)
            if len(tenants) > MOST_TENANTS:
                self._forget(next(iter(tenants)), number)

    def _forget(self, group: str, number: int) -> None:
        del self._tenants[number][group]
        if self._queues.get(group) == number:
            del self._queues[group]


class Overflow:
    """One pool's overflow queues: it moves jobs there, and has their consumers.

    A stopped group would block whoever shared its queue, so all such groups wait in one more. That
    is read only to find the groups that may go on.
    """

    def __init__(
        self,
        spec: PoolSpec,
        session: Session,
        settler: Settler,
        new_consumer: Callable[[int], Consumer],
        has_stopped_groups: Callable[[], bool],
        now: Callable[[], float],
    ) -> None:
        self._spec = spec
        self._session = session
        self._settler = settler
        self._new_consumer = new_consumer
        self._has_stopped_groups = has_stopped_groups
        self._now = now
        self._assignment = Assignment()
        self._numbers = range(OVERFLOW_QUEUES + spec.is_secondary)
        self._settled = [0] * len(self._numbers)
        self._measured = now()
        self._wanted = asyncio.Event()
        self.is_used = spec.route.group is not None and spec.route.order is None
        self.consumers = {n: new_consumer(n) for n in self._numbers if self.is_used}
        if STOPPED in self.consumers:
            self.consumers[STOPPED].want(False)

    @property
    def is_sweep_due(self) -> bool:
        return STOPPED in self.consumers and (
            self._wanted.is_set() or self.consumers[STOPPED].is_wanted
        )

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        if not self.is_used:
            return [self._drain_leftovers()]
        sweeping = [self._sweep(self.consumers[STOPPED])] if self._spec.is_secondary else []
        return [*(consumer.run() for consumer in self.consumers.values()), *sweeping]

    def move(self, excess: list[tuple[Job, bool]]) -> None:
        now = self._now()
        for job, is_stopped in excess:
            role = QueueRole.SECONDARY if is_stopped else self._spec.role
            number = STOPPED if is_stopped else self._assignment.sent(job.group or "", now)
            self._settler.move(job, Move(Outcome.OVERFLOWED, role, job.headers, overflow=number))

    def received(self, jobs: list[Job]) -> None:
        now = self._now()
        for job in jobs:
            if job.overflow == STOPPED:
                job.overflow = None  # it has not waited for a turn yet
            elif job.overflow is not None and job.group is not None:
                self._assignment.received(job.group, job.overflow, now)

    def look_again(self) -> None:
        """A stopped group may go on; or, with no groups here, another worker has them."""
        self._wanted.set()

    def tick(self, now: float) -> None:
        elapsed, self._measured = min(now - self._measured, 1), now
        for number, consumer in self.consumers.items():
            settled, before = consumer.received - consumer.held, self._settled[number]
            self._settled[number] = settled
            if consumer.held or settled != before:
                consumer.adjust(Demand(max(settled - before, 0), elapsed, 0, elapsed, 0, 0))
            elif number != STOPPED:
                self._assignment.vacate(number, now)

    async def _sweep(self, consumer: Consumer) -> None:
        swept_at, is_asked, is_owed = -math.inf, True, False
        while True:
            count, readers = await self._counts(consumer.queue)
            # What an operator's command holds now is swept once it is back.
            is_held = readers > 0 and not consumer.held
            is_wanted = is_asked or (is_owed and not is_held)
            is_owed = is_held and (is_asked or is_owed)
            is_due = self._now() - swept_at > max(SWEEP_AFTER, count / SWEEP_RATE)
            if count and (is_wanted or is_due or not self._has_stopped_groups()):
                await self._read(consumer, count)
                swept_at = self._now()
            is_in_use = bool(count or readers) or self._has_stopped_groups()
            is_asked = await self._is_asked(LOOK_AFTER[is_in_use])

    async def _is_asked(self, seconds: float) -> bool:
        await until_set(self._wanted, seconds)
        if is_asked := self._wanted.is_set():
            await asyncio.sleep(0.1)  # for the copies that were on their way
        self._wanted.clear()
        return is_asked

    async def _read(self, consumer: Consumer, count: float) -> None:
        consumer.want(True, count)
        while consumer.is_wanted and await self._count(consumer.queue):
            await asyncio.sleep(0.05)
        consumer.want(False)

    async def _drain_leftovers(self) -> None:
        """The route has no groups now, but it may have had, or may have on another worker."""
        queues = [self._new_consumer(number) for number in self._numbers[:1]]
        while True:
            exists = await self._count(queues[0].queue, if_missing=-1) >= 0
            if exists and len(queues) == 1:
                queues += map(self._new_consumer, self._numbers[1:])
            await asyncio.gather(
                *map(partial(self._drain, queues), self._numbers if exists else ())
            )
            await self._is_asked(5 if exists else math.inf)

    async def _drain(self, queues: list[Consumer], number: int) -> None:
        """It lets go of the queue afterwards, so that a migration can remove that."""
        if await self._count((consumer := queues[number]).queue):
            self.consumers[number] = consumer
            reading = asyncio.create_task(consumer.run())
            try:
                await self._read(consumer, math.inf)
                while consumer.held or consumer.prefetch:
                    await asyncio.sleep(0.05)
            finally:
                reading.cancel()
                del self.consumers[number]

    async def _count(self, queue: str, if_missing: int = 0) -> int:
        return (await self._counts(queue, if_missing))[0]

    async def _counts(self, queue: str, if_missing: int = 0) -> tuple[int, int]:
        try:
            return await self._session.count(queue)
        except AccessRefused:
            raise
        except BrokerError:
            return if_missing, 0
