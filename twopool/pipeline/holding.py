"""What a pool should not hold: jobs that it hands back to the broker, or on to the other pool."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from twopool.pipeline.consume import Consumer
from twopool.pipeline.job import Job
from twopool.pipeline.schedule import Scheduler
from twopool.pipeline.settle import Settler
from twopool.pipeline.spec import PoolSpec
from twopool.policy import moves
from twopool.policy.throttle import Throttle

SURPLUS_AFTER = 2.0  # seconds for which a pool may hold far more than its prefetch aims for


class Holder(Protocol):
    """A stage in which jobs wait."""

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]: ...


class Holding:
    """It takes jobs that have not started out of the stages, and has them settled."""

    def __init__(
        self,
        spec: PoolSpec,
        stages: Sequence[Holder],
        scheduler: Scheduler,
        settler: Settler,
        throttle: Throttle,
    ) -> None:
        route = spec.route
        self._stages = stages
        self._scheduler = scheduler
        self._settler = settler
        self._breaker = None if spec.is_secondary else throttle.breaker
        self._limit = spec.config.hold_limit(route)
        self._swept = -math.inf
        self._demote_after = math.inf
        if route.primary.demote_after and not spec.is_secondary:
            buffered = route.buffer.max_wait if route.buffer else 0  # that time was asked for
            self._demote_after = route.primary.demote_after + buffered

    def remove(self, unwanted: Callable[[Job], bool] = lambda _: True) -> list[Job]:
        return [job for stage in self._stages for job in stage.remove(unwanted)]

    def release(self, unwanted: Callable[[Job], bool] = lambda _: True) -> None:
        for job in self.remove(unwanted):
            self._settler.release(job)

    def forget_lost(self) -> None:
        """The broker delivers them again, and the new deliveries must not fold into the old."""
        for job in self.remove(lambda job: job.is_lost):
            self._settler.lost(job)
        self._settler.abandon()

    def shed(self, free_slots: Callable[[], int]) -> None:
        """While the breaker says so, what finds no free slot goes to the secondary pool."""
        if self._breaker is not None and self._breaker.sheds:  # so there are no series
            self._demote(self._scheduler.remove_last(self._scheduler.ready - free_slots()))

    def tick(self, now: float, consumer: Consumer) -> None:
        waited = now - self._scheduler.ready_since
        if waited > self._demote_after:  # the broker leaves prefetched messages alone
            stale = now - self._demote_after
            self._demote(self._scheduler.remove_ready(lambda job: job.arrived < stale))
        # A handler that has slowed down must leave its backlog to other workers.
        if waited > SURPLUS_AFTER and consumer.prefetch <= consumer.aim < consumer.held / 2:
            surplus = consumer.held - len(self._settler.moving) - consumer.aim
            for job in self._scheduler.remove_last(surplus):
                self._settler.release(job)
        if now - self._swept > self._limit / 4:  # the broker's ack timeout would close the channel
            self._swept = now
            self.release(lambda job: now - job.arrived > self._limit)

    def _demote(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._settler.move(job, moves.demote(job.headers))
