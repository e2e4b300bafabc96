"""A pool of an ordered route. Jobs pass the route's sequencer between admission and scheduling."""

from collections.abc import Coroutine
from typing import Any, Protocol

from twopool.broker.port import Session
from twopool.headers import QueueRole
from twopool.pipeline.consume import Consumer, Pause, Pauses
from twopool.pipeline.job import Job
from twopool.pipeline.order import readers
from twopool.pipeline.pool import Pool
from twopool.policy.prefetch import Prefetch
from twopool.topology.names import OVERFLOW_QUEUES

# It never changes: the broker keeps the order of what it takes back only if the next consumer can
# take all of that at once.
PREFETCH = 2000


class Sequencing(Protocol):
    """What a pool asks of its route's term."""

    @property
    def has_keys(self) -> bool: ...

    def add(self, jobs: list[Job]) -> None: ...

    def has_to_make_room(self, pool: "OrderedPool") -> bool: ...

    def make_room(self, pool: "OrderedPool", excess: list[tuple[Job, bool]]) -> None: ...


class OrderedPool(Pool):
    """Its consumers never pause, and are run by the route's term: that ends instead."""

    term: Sequencing | None = None
    is_waiting_for_others = False  # workers that do not keep order still read its queues

    def _add_consumers(self, session: Session) -> None:
        def consumer(role: QueueRole, prefetch: int, number: int | None = None) -> Consumer:
            return self._consumer(session, role, Prefetch.fixed(prefetch), number, Pauses())

        self.consumers = [consumer(self.spec.role, PREFETCH)]
        self.stores: dict[int, Consumer] = {}
        if self.spec.is_secondary:
            self._read_when_calm(consumer(QueueRole.SUSPECT, 1))
        else:
            numbers = range(OVERFLOW_QUEUES)
            self.stores = {n: consumer(self.spec.role, readers.PREFETCH, n) for n in numbers}

    @property
    def is_attached(self) -> bool:
        reasons = self.pauses.reasons
        if reasons & {Pause.STOPPING, Pause.NO_EXECUTOR}:
            return False
        is_resting = self.is_waiting_for_others or bool(reasons - {Pause.RECOVERING})
        return is_resting or (not reasons and all(each.is_attached for each in self.consumers))

    @property
    def has_backlog(self) -> bool:
        return self.term is None or self.term.has_keys

    @property
    def is_moving(self) -> bool:
        return bool(self.settler.moving)

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return []

    def schedule(self, jobs: list[Job]) -> None:
        if jobs:
            self._schedule(jobs)
            self._keep_ticking()

    def is_stopped(self, group: str | None) -> bool:
        return self.scheduler.groups is not None and self.scheduler.groups.is_stopped(group)

    def _all_consumers(self) -> list[Consumer]:
        return [*super()._all_consumers(), *self.stores.values()]

    def _admitted(self, jobs: list[Job]) -> None:
        if self.term is not None:
            self.term.add(jobs)

    def _move_excess(self) -> None:
        if self.term is not None and self.scheduler.groups is not None:
            is_crowded = self.term.has_to_make_room(self)
            now = self._services.clock.monotonic()
            if self.spec.is_secondary and not is_crowded:
                return
            if excess := self.scheduler.take_excess(now, only_stopped=not is_crowded):
                self.term.make_room(self, excess)

    def _follow_demand(self, now: float) -> None:
        """The prefetch is fixed."""

    def _release_all(self) -> None:
        """The end of the term does that."""

    @property
    def is_empty(self) -> bool:
        return super().is_empty and not self.scheduler.ready
