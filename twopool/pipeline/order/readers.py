"""Fetching stored followers: each overflow queue is read only while a key needs something in it."""

import asyncio
import logging
import math
from collections.abc import Callable

from twopool.broker.port import Session
from twopool.pipeline.consume import Consumer
from twopool.pipeline.job import Job
from twopool.pipeline.order.journal import new_generation
from twopool.pipeline.schedule.order import Sequencer

log = logging.getLogger("twopool.worker")

PREFETCH = 500
IDLE_FOR = 1.0  # seconds, after which a queue that no key needs is let go
MISSING_AFTER = 5.0  # seconds in which a needed queue is empty


class Reader:
    """One overflow queue. Followers that are in the way of a needed one go to its back."""

    def __init__(
        self, number: int, consumer: Consumer, sequencer: Sequencer, session: Session, hold: float
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self.unknown = 0  # the count of `strangers` once all that no record names have been read
        self._number = number
        self._consumer = consumer
        self._sequencer = sequencer
        self._session = session
        self._hold_limit = hold
        self._passed = 0  # since the longest wait began
        self._first_needy: object = None
        self._used_at = self._empty_since = math.inf
        self._received = 0
        self._is_closing = False

    @property
    def is_needed(self) -> bool:
        sequencer = self._sequencer
        return (
            bool(sequencer.needy[self._number]) or sequencer.strangers[self._number] < self.unknown
        )

    async def survey(self) -> None:
        """Groups, or a crash, may have left messages here."""
        if self.task is None:
            sequencer, (ready, _) = self._sequencer, await self._session.count(self._consumer.queue)
            self.unknown = (
                sequencer.strangers[self._number] + ready - sequencer.stored[self._number]
            )

    def step(self, now: float, start: Callable[[Consumer], asyncio.Task[None]]) -> None:
        sequencer, consumer = self._sequencer, self._consumer
        if self.task is not None and self.task.done():
            self.task, self._is_closing = None, False
        if self.task is None and self.is_needed:
            self.task, self._used_at = start(consumer), now
        if self.task is None or self._is_closing:
            return
        loaded, stuck = sequencer.loaded[self._number], sequencer.stuck(self._number)
        if self.is_needed or len(stuck) < consumer.held:
            self._used_at = now
        if self.is_needed and (len(loaded) >= PREFETCH * 0.9 or consumer.is_spooling):
            self._pass_over(stuck)
        elif now - self._used_at > min(IDLE_FOR, self._hold_limit / 2):
            self._is_closing = True
            sequencer.unload(self._number)
            self.task.cancel()
        if loaded and now - next(iter(loaded)).arrived > self._hold_limit:
            old = [job for job in loaded if now - job.arrived > self._hold_limit / 2]
            sequencer.pass_over([job for job in old if job.sequence is None])

    async def look_for_missing(self, now: float) -> None:
        consumer, received = self._consumer, self._received
        self._received = consumer.received
        is_still = consumer.received == received and consumer.prefetch and self.is_needed
        is_still = is_still and consumer.held == len(self._sequencer.loaded[self._number])
        ready, consumers = await self._session.count(consumer.queue) if is_still else (1, 0)
        if ready or not consumers or consumer.received != self._received:
            self._empty_since = math.inf
        elif now - self._empty_since > MISSING_AFTER:
            self._give_up(len(self._sequencer.needy[self._number]))
        else:
            self._empty_since = min(self._empty_since, now)

    def _pass_over(self, stuck: list[Job]) -> None:
        sequencer = self._sequencer
        first = next(iter(sequencer.needy[self._number]), None)
        waits_for = first and (first, first.segments[0].next)
        if waits_for != self._first_needy:
            self._first_needy, self._passed = waits_for, 0
        self._passed += len(stuck)
        strangers = max(self.unknown - sequencer.strangers[self._number], 0)
        if self._passed > 3 * (sequencer.stored[self._number] + strangers + PREFETCH):
            self._give_up(1)
        else:
            sequencer.pass_over(stuck)

    def _give_up(self, count: int) -> None:
        self.unknown, self._passed, self._empty_since = 0, 0, math.inf
        if keys := list(self._sequencer.needy[self._number])[:count]:
            log.warning("messages are gone from %s, so their keys go on", self._consumer.queue)
        generation = new_generation()
        for key in keys:
            self._sequencer.give_up(key, generation)
