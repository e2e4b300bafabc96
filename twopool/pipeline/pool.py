"""One pool of one route: its stages, joined. A route's two pools share nothing that can fill up."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from twopool.broker.port import Sender, Session
from twopool.clock import Clock
from twopool.executors.base import Executors, RunnerId
from twopool.fleet.view import View
from twopool.headers import QueueRole
from twopool.loop_budget import LoopBudget
from twopool.observe.meter import Meter
from twopool.pipeline.admit import Admission
from twopool.pipeline.claims import Claims
from twopool.pipeline.consume import Consumer, Pause, Pauses, Repair
from twopool.pipeline.demand import DemandMeter, prefetch_for
from twopool.pipeline.dispatch import CancelLookup, Dispatcher
from twopool.pipeline.execute import Execution
from twopool.pipeline.holding import Holder, Holding
from twopool.pipeline.job import Job
from twopool.pipeline.leases import Leases
from twopool.pipeline.outcomes import Outcomes
from twopool.pipeline.overflow import Overflow
from twopool.pipeline.quarantine import Quarantine
from twopool.pipeline.schedule import Scheduler, fold
from twopool.pipeline.schedule.fair import FairQueue
from twopool.pipeline.settle import Settler
from twopool.pipeline.spec import PoolSpec
from twopool.policy import dedup
from twopool.policy.buffer import Trigger
from twopool.policy.moves import Move
from twopool.policy.prefetch import Prefetch
from twopool.policy.throttle import Throttle

log = logging.getLogger("twopool.worker")

TICK = 0.05
# A flood must find room at once, unless quiet groups are waiting, and the pool is simply full.
ROOM_FOR_A_FLOOD, QUIET_WAIT = 100, 1.0
QUICK_RUNS = 0.25  # seconds; their acks would be lost behind a flood of releases


@dataclass(frozen=True)
class Services:
    """What all of a worker's pools use."""

    executors: Executors
    sender: Sender
    repair: Repair
    clock: Clock
    on_fault: Callable[[BaseException], None]  # the worker cannot go on
    quarantine: Quarantine = field(default_factory=Quarantine)
    secondary_budget: LoopBudget = field(default_factory=LoopBudget)


class Pool:
    """It has the one timer for all that depends on time, which runs only while it holds a job."""

    def __init__(
        self, spec: PoolSpec, services: Services, session: Session, view: View, throttle: Throttle
    ) -> None:
        self.spec = spec
        self.throttle = throttle
        self.pauses = Pauses()
        self.meter = Meter(spec.name, spec.role, spec.handler.batch, services.clock)
        self._services = services
        self._loop = asyncio.get_running_loop()
        self._ticker: asyncio.Handle | None = None
        self._paused_at = math.inf
        self._demand = DemandMeter(spec.role, self.meter.outcomes, services.clock.monotonic())
        self._build_stages(view)
        self._add_consumers(session)
        self.overflow = Overflow(
            spec,
            session,
            self.settler,
            lambda number: self._consumer(session, spec.role, prefetch_for(spec), number),
            lambda: self.scheduler.groups is not None and self.scheduler.groups.has_stopped_groups,
            services.clock.monotonic,
        )
        self.pauses.listeners.append(self._pauses_changed)
        view.on_released.append(self._limits_freed)

    def _build_stages(self, view: View) -> None:
        """From the last to the first, since each is given the next."""
        spec, services, clock = self.spec, self._services, self._services.clock
        repair = partial(services.repair.request, spec.name)
        self.settler = settler = Settler(
            spec, services.sender, self.meter, clock, repair, self._tell_hooks, services.on_fault
        )
        outcomes = Outcomes(spec, settler, self.meter, self.throttle.breaker, clock)

        runner = RunnerId(spec.name, spec.role)
        self.execution = Execution(
            services.executors, runner, spec.slots, spec.route.timeout, clock
        )
        self.execution.on_change = self._executor_changed

        groups = None
        if (group := spec.route.group) is not None:
            is_limited = spec.route.has_fleet_limits or self.throttle.limits(spec.role)
            groups = FairQueue(spec.slots, group.concurrency, is_limited)
        counts_runs = bool(group or spec.route.has_fleet_limits or self.throttle.breaker)
        self.scheduler = Scheduler(
            spec.role,
            spec.buffer,
            spec.handler.batch,
            self.throttle,
            groups,
            in_series=not counts_runs,
        )
        self._dispatcher = Dispatcher(
            self.scheduler,
            Leases(spec, view) if Leases.are_needed(spec) else None,
            self.execution,
            outcomes,
            lambda: not self.pauses.reasons and view.is_open,
            clock,
            services.on_fault,
        )

        self._schedule, self._claims = self._dispatcher.add, None
        if dedup.folds(spec.route):
            self._claims = Claims(
                spec, services.executors, view.store, clock, self._schedule, outcomes.conclude
            )
            self._schedule = self._claims.add
        budget = services.secondary_budget if spec.is_secondary else LoopBudget()
        self._admission = Admission(
            spec, settler, services.repair, services.quarantine, budget, clock, self._admitted
        )

        stages: list[Holder] = [self.scheduler, *filter(None, [self._claims]), self._admission]
        self._holding = Holding(spec, stages, self.scheduler, settler, self.throttle)
        self._dispatcher.after_dispatch = self._move_excess

    def _add_consumers(self, session: Session) -> None:
        self.consumers = [self._consumer(session, self.spec.role, prefetch_for(self.spec))]
        if self.spec.is_secondary:
            self._read_when_calm(self._consumer(session, QueueRole.SUSPECT, Prefetch.fixed(1)))

    def _read_when_calm(self, suspects: Consumer) -> None:
        quarantine = self._services.quarantine
        quarantine.listeners.append(lambda: suspects.want(quarantine.is_calm))
        suspects.want(quarantine.is_calm)
        self.consumers.append(suspects)

    def _consumer(
        self,
        session: Session,
        role: QueueRole,
        sizing: Prefetch,
        number: int | None = None,
        pauses: Pauses | None = None,
    ) -> Consumer:
        repair, now = self._services.repair, self._services.clock.monotonic
        consumer = Consumer(
            self.spec, role, session, repair, pauses or self.pauses, sizing, now, number
        )
        consumer.on_jobs, consumer.on_loss = self._receive, self._holding.forget_lost
        return consumer

    @property
    def is_attached(self) -> bool:
        is_able = not self.pauses.reasons & {Pause.STOPPING, Pause.NO_EXECUTOR}
        read = self._all_consumers() if self.overflow.is_used else self.consumers
        return is_able and all(consumer.is_attached for consumer in read)

    @property
    def is_consuming(self) -> bool:
        return any(consumer.prefetch for consumer in self._all_consumers())

    @property
    def is_running(self) -> bool:
        reads_keys = self._claims and self._claims.execution.runs
        return bool(self.execution.runs or self._dispatcher.trips or reads_keys)

    @property
    def is_empty(self) -> bool:
        held = any(consumer.held for consumer in self._all_consumers())
        return not (held or self.is_running or self.settler.moving)

    @property
    def has_backlog(self) -> bool:
        """Whether messages that it has moved aside are about to come back."""
        return self.overflow.is_sweep_due

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [*(consumer.run() for consumer in self.consumers), *self.overflow.tasks()]

    def set_paused_groups(self, names: Collection[str]) -> None:
        if self.scheduler.groups is not None:
            self.scheduler.groups.advance(self._services.clock.monotonic())
            self.scheduler.groups.pause(frozenset(names))
            self.overflow.look_again()
            self._dispatcher.dispatch_soon()

    def look_up_cancels(self, cancels: CancelLookup) -> None:
        self._dispatcher.cancels = cancels

    def flush(self) -> None:
        self.scheduler.flush(Trigger.STOP)
        self._dispatcher.dispatch()

    def cut_short(self) -> None:
        """Cancel the runs. Their jobs spend no attempt."""
        executions = [self.execution, *([self._claims.execution] if self._claims else [])]
        for run in (run for execution in executions for run in execution.cut_short()):
            if run.jobs:  # or else they were lost with their channel
                self.meter.cut_short(run.jobs[0].about(), len(run.jobs))

    def close(self) -> None:
        self.pauses.set(Pause.STOPPING, True)
        self.execution.close()
        if self._claims is not None:
            self._claims.execution.close()
        self._dispatcher.close()
        self._holding.remove()
        self.settler.abandon(everything=True)
        self.meter.close()
        if self._ticker is not None:
            self._ticker.cancel()

    def _all_consumers(self) -> list[Consumer]:
        return [*self.consumers, *self.overflow.consumers.values()]

    def _admitted(self, jobs: list[Job]) -> None:
        if self.overflow.consumers:
            self.overflow.received(jobs)
        self._schedule(jobs)

    def _move_excess(self) -> None:
        self._holding.shed(partial(self.execution.room, ahead=False))
        if excess := self.scheduler.take_excess(self._services.clock.monotonic()):
            self.overflow.move(excess)

    def _limits_freed(self, ended: Sequence[str], recovered: Sequence[str]) -> None:
        self._dispatcher.freed(ended, recovered)
        if recovered:
            self.overflow.look_again()

    def _receive(self, jobs: list[Job]) -> None:
        try:
            self._admission.add(jobs)
            if self.consumers[0].is_outgrown and not self.pauses.reasons:
                self._follow_demand(self._services.clock.monotonic())
        except Exception as fault:
            self._services.on_fault(fault)
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        self._ticker = self._ticker or self._loop.call_soon(self._tick)

    def _tell_hooks(self, job: Job, move: Move) -> None:
        facts = (str(move.headers.reason), move.headers.error, move.headers.attempts or 0)
        self._services.executors.parked(self.spec.name, self.spec.role, job.pack(), facts)

    def _executor_changed(self) -> None:
        trouble = self.execution.executor.trouble
        if trouble and Pause.NO_EXECUTOR not in self.pauses.reasons:
            log.error("%s %s. It leaves its messages to other workers.", self.spec, trouble)
        self.pauses.set(Pause.NO_EXECUTOR, trouble is not None)
        self._dispatcher.dispatch_soon()

    def _pauses_changed(self) -> None:
        if self.pauses.reasons:
            self._paused_at = min(self._paused_at, self._services.clock.monotonic())
            self._loop.call_soon(self.execution.recall)
        else:
            self._paused_at = math.inf
            self._services.repair.request(self.spec.name)  # no consumer would have noticed damage
            self.overflow.look_again()
            self._dispatcher.dispatch_soon()

    def _tick(self) -> None:
        try:
            self._pass_time(self._services.clock.monotonic())
        except Exception as fault:
            self._services.on_fault(fault)
        self._ticker = None if self.is_empty else self._loop.call_later(TICK, self._tick)

    def _pass_time(self, now: float) -> None:
        self.execution.tick(now)
        if self._claims is not None:
            self._claims.tick(now)
        self._executor_changed()
        if not self.pauses.reasons:
            self._follow_demand(now)
            self._holding.tick(now, self.consumers[0])
        elif not self.is_running or now - self._paused_at > QUICK_RUNS:
            self._release_all()

    def _release_all(self) -> None:
        if not self.is_consuming:  # or else a delivery would come straight back
            self._holding.release()

    def _follow_demand(self, now: float) -> None:
        scheduler, consumer = self.scheduler, self.consumers[0]
        busy: float | None = self.execution.take_busy_time()
        is_limited = self.throttle.limits(self.spec.role) or self.spec.route.has_fleet_limits
        if scheduler.ready and is_limited:
            busy = None
        aside = scheduler.aside + scheduler.held_back + len(self._admission.early)
        if scheduler.groups is not None and now - scheduler.ready_since < QUIET_WAIT:
            aside += ROOM_FOR_A_FLOOD
        aside = min(aside, fold.MOST_ASIDE)
        self.overflow.tick(now)
        consumer.adjust(self._demand.read(now, busy, aside, len(self.settler.moving)))
        if consumer.aim <= self.spec.slots + scheduler.aside:
            scheduler.hurry(now)
