"""One stretch in which a worker runs an ordered route, from reading its journal to letting go."""

import asyncio
import itertools
import logging
import math
from collections.abc import Coroutine, Mapping
from hashlib import sha256
from typing import Any

from twopool.broker.port import Session
from twopool.clock import Clock
from twopool.errors import Unavailable
from twopool.headers import QueueRole
from twopool.pipeline.consume import Consumer
from twopool.pipeline.job import Job
from twopool.pipeline.order.journal import Entry, Journal, new_generation
from twopool.pipeline.order.pool import PREFETCH, OrderedPool
from twopool.pipeline.order.priorities import Priorities
from twopool.pipeline.order.readers import Reader
from twopool.pipeline.order.suspects import HEAD_START, Suspects
from twopool.pipeline.schedule.followers import CROWDED, Placement
from twopool.pipeline.schedule.order import Sequencer
from twopool.policy import moves
from twopool.policy.labels import label_reader
from twopool.policy.moves import Move
from twopool.waits import until_set
from twopool.wire.tables import raw_text

log = logging.getLogger("twopool.worker")

TICK, REVIEW_EVERY, CHECK_EVERY = 0.02, 0.01, 1.0
RETRY_GRACE_MS = 300_000  # the broker itself may hold a due message for 180 s
RETRY_AGAIN_MS = {False: 1000, True: 30_000}  # for one that must make room: by a stopped group
_LONGEST_NAME = 64


class Term:
    """It carries out what its sequencer decides. Any lost subscription ends it."""

    def __init__(
        self,
        pools: Mapping[QueueRole, OrderedPool],
        session: Session,
        journal: Journal,
        state: Entry,
        suspects: Suspects | None,
        clock: Clock,
    ) -> None:
        self._primary, self._secondary = pools[QueueRole.PRIMARY], pools[QueueRole.SECONDARY]
        spec = self._primary.spec
        assert spec.route.order is not None
        self._hold_limit = hold_limit = spec.config.hold_limit(spec.route)
        self.sequencer = Sequencer(state.generation, journal.term, state.keys)
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._session = session
        self._journal = journal
        self._suspects = suspects
        self._clock = clock
        self._read_key = label_reader(spec.route.order.key)
        self._priorities = Priorities(spec.name)
        self._keyless = (f"\0{journal.term:x}.{number}" for number in itertools.count())
        self._placement = Placement(self.sequencer, hold_limit)
        self._readers = [
            Reader(number, consumer, self.sequencer, session, hold_limit)
            for number, consumer in self._primary.stores.items()
        ]
        self._behind_overdue: list[Job] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_changes, self._has_work = asyncio.Event(), asyncio.Event()
        self._is_flush_due = False
        self._reviewed_at = self._checked_at = -math.inf
        self._retries_due_ms = 0.0  # no retry is overdue before this

    @property
    def is_settled(self) -> bool:
        pools = (self._primary, self._secondary)
        is_recorded = self.sequencer.is_recorded and not self._is_flush_due
        return is_recorded and not any(pool.is_running or pool.is_moving for pool in pools)

    @property
    def has_keys(self) -> bool:
        """Whether any has messages left, apart from those of stopped groups."""
        held = sum(map(len, self.sequencer.held_groups.values()))
        return len(self.sequencer.keys) > held

    def start(self) -> None:
        for pool in (self._primary, self._secondary):
            pool.term = pool.settler.order = self
            for consumer in pool.consumers:
                self._consume(consumer)
        for work in (self._write(), self._tick(), *self._secondary.overflow.tasks()):
            self._spawn(work)
        self._journal.subscription.ended.add_done_callback(lambda _: self._end(None))

    async def close(self) -> None:
        """Closing a channel is the one way to hand its deliveries back in their order."""
        for pool in (self._primary, self._secondary):
            pool.term = pool.settler.order = None
        self.ended.cancel()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    # What the pools and their settlers call.

    def add(self, jobs: list[Job]) -> None:
        jobs = [job for job in jobs if not job.is_lost]
        self._priorities.sample(jobs)
        self.sequencer.add(jobs, list(map(self._name, jobs)))
        self._flush_soon()

    def carry(self, job: Job, move: Move) -> Move:
        self.sequencer.now_ms = self._clock.unix_ms()
        self._retries_due_ms = min(self._retries_due_ms, self.sequencer.now_ms + move.delay_ms)
        return self.sequencer.carry(job, move)

    def finish(self, jobs: list[Job]) -> list[Job]:
        self._flush_soon()
        # A lost job comes again in the next term, so its key must not go on in this one.
        return self.sequencer.finish([job for job in jobs if not (job.sequence and job.is_lost)])

    def give_back(self, job: Job) -> bool:
        self._flush_soon()
        return job.sequence is None or self.sequencer.give_back(
            job, self._placement.queue_for(job.sequence)
        )

    def has_to_make_room(self, pool: OrderedPool) -> bool:
        consumer = pool.consumers[0]
        is_crowded = consumer.held >= PREFETCH / 2 or consumer.is_spooling
        return is_crowded and self._placement.has_room

    def make_room(self, pool: OrderedPool, excess: list[tuple[Job, bool]]) -> None:
        """These belong to noisy or stopped groups."""
        for job, is_stopped in excess:
            queue = self._placement.queue_for_group(job.group)
            if not self.sequencer.give_back(job, queue, holds_group=is_stopped):
                later = moves.demote(job.headers)._replace(delay_ms=RETRY_AGAIN_MS[is_stopped])
                pool.settler.move(job, later._replace(outcome=moves.Outcome.OVERFLOWED))
        self._flush_soon()

    def _name(self, job: Job) -> str:
        if (name := self._read_key(job.message())) is None:
            return next(self._keyless)
        if job.group is not None:
            name = f"{job.group}\0{name}"
        if len(name) <= _LONGEST_NAME:
            return name
        return f"{name[:30]}#{sha256(raw_text(name)).hexdigest()[:32]}"

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        if self.ended.done():
            return
        sequencer, now = self.sequencer, self._clock.monotonic()
        sequencer.now_ms = self._clock.unix_ms()
        if sequencer.waiting >= CROWDED and now - self._reviewed_at > REVIEW_EVERY:
            self._review(now)
        for reader in self._readers:
            if reader.is_needed:
                reader.step(now, self._consume)
        ready, copies, settled = sequencer.ready, sequencer.copies, sequencer.settled
        sequencer.ready, sequencer.copies, sequencer.settled = [], [], []
        self._primary.settler.recorded(settled)
        for job, move in copies:
            self._primary.settler.move(job, move)
        primary = QueueRole.PRIMARY
        ready = self._without_suspects(self._without_overlap(ready, now))
        fresh = [job for job in ready if job.role is primary]
        self._primary.schedule(fresh)
        if len(fresh) < len(ready):
            self._secondary.schedule([job for job in ready if job.role is not primary])
        if not sequencer.is_recorded:
            self._has_changes.set()
        self._has_work.set()

    def _without_overlap(self, ready: list[Job], now: float) -> list[Job]:
        """A thread outlives its timeout, and must not write after its key's later messages."""
        overdue = [self._primary.execution.overdue, self._secondary.execution.overdue]
        if not (any(overdue) or self._behind_overdue):
            return ready
        names = {self._name(job) for runs in overdue for run in runs.values() for job in run.jobs}
        free: list[Job] = []
        jobs, self._behind_overdue = self._behind_overdue + ready, []
        for job in jobs:
            must_wait = job.sequence.name in names and now - job.arrived < self._hold_limit / 2
            (self._behind_overdue if must_wait else free).append(job)
        return free

    def _without_suspects(self, ready: list[Job]) -> list[Job]:
        if self._suspects is None:
            return ready
        free = []
        for job in ready:
            if self._suspects.is_just_back(job):
                self._loop.call_later(HEAD_START, self._make_ready, job)
            elif move := self._suspects.judge(job):
                pool = self._primary if job.role is QueueRole.PRIMARY else self._secondary
                pool.settler.move(job, move)
            else:
                free.append(job)
        return free

    def _make_ready(self, job: Job) -> None:
        self.sequencer.ready.append(job)
        self._flush_soon()

    def _review(self, now: float) -> None:
        self._reviewed_at, pool = now, self._primary
        self._placement.review(now, pool.consumers[0].is_spooling, not pool.scheduler.ready)

    async def _write(self) -> None:
        sequencer, journal = self.sequencer, self._journal
        while True:
            self._has_changes.clear()
            if (changes := sequencer.take_record()) is not None:
                await journal.write(sequencer.generation, changes, sequencer.recorded)
                sequencer.confirm_record()
                self._flush_soon()
            elif (left := journal.renew_at - self._clock.monotonic()) <= 0:
                await journal.write(sequencer.generation, {}, sequencer.recorded)
            else:
                await until_set(self._has_changes, left + 0.001)

    async def _tick(self) -> None:
        for reader in self._readers:
            await reader.survey()
        while True:
            now = self._clock.monotonic()
            self._review(now)
            for reader in self._readers:
                reader.step(now, self._consume)
            for group in list(self.sequencer.held_groups):
                if not self._primary.is_stopped(group):
                    self.sequencer.resume_group(group)
            self._flush()
            if now - self._checked_at >= CHECK_EVERY:
                self._checked_at = now
                await self._look_for_missing(now)
            await self._rest()

    async def _rest(self) -> None:
        sequencer = self.sequencer
        self._has_work.clear()
        waits = (sequencer.followed, sequencer.held_groups, self._behind_overdue)
        if not (any(waits) or any(reader.task for reader in self._readers)):
            overdue_in = (self._retries_due_ms + RETRY_GRACE_MS - self._clock.unix_ms()) / 1000
            await until_set(self._has_work, max(overdue_in, CHECK_EVERY))
        await asyncio.sleep(TICK)

    async def _look_for_missing(self, now: float) -> None:
        for reader in self._readers:
            await reader.look_for_missing(now)
        deadline = self._clock.unix_ms() - RETRY_GRACE_MS
        if self._retries_due_ms >= deadline:
            return
        for consumer in self._secondary.consumers:
            ready, consumers = await self._session.count(consumer.queue)
            if ready or not consumers:
                return
        keys = self.sequencer.keys.values()
        dues = {key: (key.next_retry or key.retry) for key in keys}
        gone = [k for k in keys if k.retry and k.retry.due_ms < deadline and k.current is None]
        generation = new_generation()
        for key in gone:
            self.sequencer.give_up(key, generation)
            del dues[key]
        if gone:
            log.warning("the retries of %d keys are gone, so those keys go on", len(gone))
        self._retries_due_ms = min((r.due_ms for r in dues.values() if r), default=math.inf)
        self._flush_soon()

    def _consume(self, consumer: Consumer) -> asyncio.Task[None]:
        async def until_lost() -> None:
            await consumer.consume()
            raise Unavailable(f"lost queue {consumer.queue}")

        return self._spawn(until_lost())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._end(task.exception())

    def _end(self, fault: BaseException | None) -> None:
        if not self.ended.done():
            self.ended.set_exception(fault or Unavailable(f"lost queue {self._journal.queue}"))
