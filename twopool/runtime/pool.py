"""One pool of one route. Each route has two, and they share nothing that can fill up.

A message goes one way: feed, intake, line, a slot's runner, settler.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from twopool.broker.port import Subscription
from twopool.headers import QueueRole
from twopool.observe import tracing
from twopool.observe.meter import Meter
from twopool.policy import dedup, moves
from twopool.policy.buffer import Trigger, buffer_for
from twopool.runtime.feed import Feed
from twopool.runtime.gate import Gate
from twopool.runtime.intake import Intake
from twopool.runtime.job import Job
from twopool.runtime.line import Line
from twopool.runtime.pacer import Pacer
from twopool.runtime.runner import Runner
from twopool.runtime.settle import Settler
from twopool.runtime.site import Site
from twopool.runtime.slots import Slots
from twopool.runtime.threads import Threads
from twopool.runtime.turn import Turn
from twopool.wire.frames import Delivery

log = logging.getLogger("twopool.worker")

TICK = 0.05


class Pool:
    def __init__(self, site: Site) -> None:
        shared, route, handler = site.shared, site.route, site.handler
        secondary = site.pool is QueueRole.SECONDARY
        intake_turn, run_turn = shared.secondary_turns if secondary else (Turn(), Turn())
        buffer = buffer_for(route, secondary=secondary, batch=handler.batch)
        decode = handler.decoder()
        self.site = site
        self.meter = Meter(
            site.name, site.pool, handler.batch, shared.clock, shared.park_hooks.tell
        )
        self._loop = asyncio.get_running_loop()
        self._now = shared.clock.monotonic
        self._threads = None
        call = cast(Callable[[Any], Awaitable[object]], handler.function)
        if not handler.is_async:
            self._threads = Threads(handler.function, f"twopool {site.name} {site.pool}")
            call = self._threads.call

        repair = partial(shared.upkeep.request, site.name)
        self._settler = Settler(shared.names, shared.sender, self.meter, repair)
        self._line = Line(buffer, handler.batch, self._settler, self.meter, shared.clock)
        self._intake = Intake(site, self._line, self._settler, intake_turn, decode)
        rules = dedup.Rules.of(route, secondary=secondary)
        self._gate = None
        if dedup.folds(route):
            self._gate = Gate(shared.store, rules, self._line, self._settler, shared.on_fault)
        self.runner = Runner(
            pool=site.pool,
            call=tracing.handling(
                call,
                site.name,
                site.pool,
                namespace=shared.names.namespace,
                queue=shared.names.queue(site.name, site.pool),
            ),
            batch=handler.batch,
            decode=decode,
            state=shared.state,
            schedule=route.retry,
            gate=self._gate,
            throttle=site.throttle,
            settler=self._settler,
            meter=self.meter,
            clock=shared.clock,
        )
        self.slots = Slots(
            site.concurrency, self._line.ready, self.runner, run_turn, shared.on_fault
        )
        self._line.on_ready = self._dispatch
        roles = (QueueRole.SECONDARY, QueueRole.SUSPECT) if secondary else (QueueRole.PRIMARY,)
        self.feeds = [Feed(site, role, self._receive, self._forget_lost) for role in roles]
        self._pacer = Pacer(site, buffer, self.feeds[0], self.meter)

        self._ticker: asyncio.Handle | None = None
        self._swept = -math.inf
        self._was_stuck = False
        shared.quarantine.listeners.append(self._follow_quarantine)

    @property
    def is_attached(self) -> bool:
        takes_work = self.slots.is_open and not self.is_stuck
        return takes_work and all(feed.is_attached for feed in self.feeds)

    @property
    def is_stuck(self) -> bool:
        return self.slots.capacity == 0

    @property
    def is_running(self) -> bool:
        return bool(self.slots.active or (self._gate and self._gate.is_busy))

    @property
    def is_moving(self) -> bool:
        return bool(self._settler.moving)

    def flush(self) -> None:
        self._line.flush(Trigger.STOP)
        self.slots.wake()

    def pause(self) -> None:
        """Start no more runs, and stop consuming."""
        self.slots.is_open = False
        for feed in self.feeds:
            feed.want(0)

    def release(self, unwanted: Callable[[Job], bool] = lambda _: True) -> None:
        """Hand back jobs that have not started."""
        for job in self._intake.remove(unwanted) + self._line.remove(unwanted):
            self._settler.release(job)

    def release_running(self) -> None:
        for run in self.slots.give_up(math.inf):
            for job in run.jobs:
                self._settler.release(job)

    def close(self) -> None:
        self.slots.give_up(math.inf)  # so that no cancelled run counts as a failure
        self.slots.close()
        if self._gate is not None:
            self._gate.close()
        self._intake.remove(lambda _: True)
        self._line.remove(lambda _: True)
        self._settler.abandon(everything=True)
        self.meter.close()
        if self._threads is not None:
            self._threads.close()

    def _receive(self, role: QueueRole, source: Subscription, deliveries: list[Delivery]) -> None:
        self._intake.receive(role, source, deliveries)
        if role is not QueueRole.SUSPECT:
            self._pacer.weigh(deliveries)
        if self._ticker is None:
            self._ticker = self._loop.call_soon(self._tick)

    def _forget_lost(self) -> None:
        """The broker delivers them again, and the new deliveries must not fold into the old."""
        for job in self._intake.remove(_is_lost) + self._line.remove(_is_lost):
            self._settler.lost(job)
        self._settler.abandon()

    def _dispatch(self) -> None:
        breaker, ready = self.site.throttle.breaker, self._line.ready
        if breaker is not None and breaker.sheds and self.site.pool is QueueRole.PRIMARY:
            free = max(self.slots.capacity - self.slots.in_use, 0)
            while len(ready) > free:
                self._demote_first()
        self.slots.wake()

    def _demote_first(self) -> None:
        for job in self._line.remove_first():
            self._settler.move(job, moves.demote(job.headers))

    def _tick(self) -> None:
        """All that depends on time passing. It runs only while the pool holds something."""
        now = self._now()
        try:
            self._time_out(now)
            if self.slots.is_open:
                self._limit_waiting(now)
                self._follow_capacity()
                self._dispatch()
        except Exception as fault:
            self.site.shared.on_fault(fault)
        is_idle = not (any(feed.held for feed in self.feeds) or self.is_running or self._was_stuck)
        self._ticker = None if is_idle else self._loop.call_later(TICK, self._tick)

    def _time_out(self, now: float) -> None:
        timeout = self.site.route.timeout
        # A thread cannot be cancelled: its slot waits for it, out of the way.
        in_threads = self._threads.waiting if self._threads else ()
        for run in self.slots.give_up(now - timeout, in_threads):
            error = TimeoutError(f"the handler took longer than {timeout:g} s")
            self.runner.conclude(run, error)

    def _limit_waiting(self, now: float) -> None:
        ready, limit = self._line.ready, self.site.hold_limit
        demote_after = self.site.route.primary.demote_after
        if demote_after and self.site.pool is QueueRole.PRIMARY:
            # The broker leaves prefetched messages alone. Time in the buffer was asked for.
            buffer = self.site.route.buffer
            stale = now - demote_after - (buffer.max_wait if buffer else 0)
            while ready and ready[0][0].arrived < stale:
                self._demote_first()
        if now - self._swept > limit / 4:  # the broker's ack timeout would close the channel
            self._swept = now
            self.release(lambda job: now - job.arrived > limit)

    def _follow_capacity(self) -> None:
        stuck = self.is_stuck
        if stuck and not self._was_stuck:
            log.error(
                "the %s pool of route %s is stuck: %d runs of %s hang past their timeout. "
                "It leaves its messages to other workers until one of them returns.",
                self.site.pool,
                self.site.name,
                len(self.slots.overrun),
                self.site.handler.name,
            )
        self._was_stuck = stuck
        self._follow_quarantine()
        if not stuck:
            aside = len(self._line.aside) + len(self._intake.paused)
            busy = self.slots.take_busy_time()
            moving = len(self._settler.moving)
            room = self._pacer.adjust(busy, bool(self._line.ready), aside, moving)
            if room <= self.site.concurrency + len(self._line.aside):
                self._line.hurry()
        else:
            self.feeds[0].want(0)
            if not any(feed.prefetch for feed in self.feeds):
                self.release()

    def _follow_quarantine(self) -> None:
        may_try = self.site.shared.quarantine.is_calm and self.slots.is_open and not self.is_stuck
        for suspects in self.feeds[1:]:
            suspects.want(1 if may_try else 0)


def _is_lost(job: Job) -> bool:
    return job.source.ended.done()
