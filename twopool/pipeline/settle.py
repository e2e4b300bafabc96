"""Stage 5: the only code that acknowledges, and it does so only with proof.

The proof is a success, a cancel, a duplicate that covers the delivery, or a confirmed copy.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

from twopool.broker.port import Sender, Subscription
from twopool.clock import Clock
from twopool.errors import AccessRefused, Rejected
from twopool.headers import QueueRole
from twopool.observe.meter import Meter
from twopool.pipeline.job import Job
from twopool.pipeline.spec import PoolSpec
from twopool.policy import moves
from twopool.policy.moves import Move, Outcome
from twopool.policy.volume import Volume
from twopool.topology.names import overflow

log = logging.getLogger("twopool.worker")

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8
_PARKED, _RETRIED = Outcome.PARKED, Outcome.RETRIED  # Python 3.11 is slow to look these up


def ack_superseded(source: Subscription, tags: list[int]) -> None:
    """Entries of an ordered route's journal, once a later snapshot is confirmed."""
    source.ack(*tags)


class Order(Protocol):
    """On an ordered route, an ack may have to wait until the journal knows of its cause."""

    def carry(self, job: Job, move: Move) -> Move: ...

    def finish(self, jobs: list[Job]) -> list[Job]: ...

    def give_back(self, job: Job) -> bool: ...


class Settler:
    """Acknowledges deliveries, and holds those whose copies are not confirmed yet."""

    def __init__(
        self,
        spec: PoolSpec,
        sender: Sender,
        meter: Meter,
        clock: Clock,
        repair: Callable[[str], None],
        on_parked: Callable[[Job, Move], None],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.moving: dict[Job, tuple[Move, asyncio.Future[None] | asyncio.TimerHandle]] = {}
        self.order: Order | None = None
        self._names = spec.names
        self._route = spec.name
        self._is_ordered = spec.route.order is not None
        self._sender = sender
        self._volume = Volume()
        self._unix_ms = clock.unix_ms
        self._meter = meter
        self._outcomes = meter.outcomes
        self._repair = repair
        self._on_parked = on_parked
        self._on_fault = on_fault

    def succeeded(self, jobs: list[Job]) -> None:
        self._ack(jobs, Outcome.SUCCEEDED)

    def folded(self, jobs: list[Job]) -> None:
        self._ack(jobs, Outcome.FOLDED)

    def cancelled(self, jobs: list[Job]) -> None:
        self._ack(jobs, Outcome.CANCELLED)

    def recorded(self, jobs: list[Job]) -> None:
        """The journal has what their copies or their runs have made of them."""
        _acknowledge(jobs)

    def release(self, job: Job) -> None:
        """Hand a delivery back, spending no attempt and raising no suspicion."""
        if job.sequence is not None:  # a nack would put it behind its followers
            if self.order is not None and not self.order.give_back(job):
                self.move(job, moves.put_back(job.headers, QueueRole.SECONDARY))
            return
        move = moves.release(job.headers, job.role, job.open().returns)
        if move is not None:
            self.move(job, move)
        else:
            job.source.nack(job.delivery.tag, requeue=True)
            self._outcomes[Outcome.RELEASED] += 1

    def lost(self, job: Job) -> None:
        """Its channel is gone. The broker delivers it again, or else a copy stands in."""
        if job.source.has_stranded(job.delivery.tag):
            self.move(job, moves.put_back(job.headers, job.role))

    def move(self, job: Job, move: Move, pause: float = FIRST_PAUSE) -> None:
        if _is_moot(job, move):
            self.moving.pop(job, None)
            return
        if job.sequence is not None and self.order is not None:
            move = self.order.carry(job, move)
        route = self._route if move.overflow is None else overflow(self._route, move.overflow)
        keeps_order = move.outcome is not _RETRIED
        last = self._volume.add(route, move.delay_ms, self._unix_ms(), keeps_order=keeps_order)
        exchange, key, marks = self._names.target(route, move.role, move.delay_ms, last)
        home = (self._names.namespace, route) if marks else None
        copy = self._sender.send(exchange, key, *job.open().seal(move.headers, marks, home))
        copy.add_done_callback(partial(self._copied, job, move, pause))
        self.moving[job] = (move, copy)

    def abandon(self, *, everything: bool = False) -> None:
        """Stop copying deliveries that the broker has taken back."""
        for job, (move, pending) in list(self.moving.items()):
            if everything or _is_moot(job, move):
                del self.moving[job]
                pending.cancel()

    def _ack(self, jobs: list[Job], outcome: Outcome) -> None:
        if jobs:
            self._outcomes[outcome] += len(jobs)
            if self.order is not None:
                jobs = self.order.finish(jobs)
            elif self._is_ordered:  # its term is over, and the next has other records
                return
            _acknowledge(jobs)

    def _copied(self, job: Job, move: Move, pause: float, copy: asyncio.Future[None]) -> None:
        was_awaited = self.moving.pop(job, None) is not None
        if copy.cancelled():
            return
        if (fault := copy.exception()) is None:
            self._ack([job], move.outcome)
            if was_awaited and move.outcome is _PARKED:
                self._meter.was_parked(job.about(), move)
                self._on_parked(job, move)
        elif was_awaited:
            self._not_copied(job, move, pause, fault)

    def _not_copied(self, job: Job, move: Move, pause: float, fault: BaseException) -> None:
        if isinstance(fault, AccessRefused):
            self._on_fault(fault)
        elif isinstance(fault, Rejected) and fault.code == 406:
            log.error("the broker refuses a copy, and is left to move the original: %s", fault)
            job.source.nack(job.delivery.tag, requeue=False)
            if self.order is not None:
                self.order.finish([job])
        else:
            self._repair(str(fault))
            again = partial(self.move, job, move, min(pause * 2, LONGEST_PAUSE))
            self.moving[job] = (move, asyncio.get_running_loop().call_later(pause, again))


def _acknowledge(jobs: list[Job]) -> None:
    if len(jobs) == 1:  # as after each copy
        jobs[0].source.ack(jobs[0].delivery.tag)
        return
    while jobs:
        source = jobs[0].source
        tags = [job.delivery.tag for job in jobs if job.source is source]
        source.ack(*tags)
        jobs = [job for job in jobs if job.source is not source] if len(tags) < len(jobs) else []


def _is_moot(job: Job, move: Move) -> bool:
    """The broker delivers it again anyway. But that run may be over, so a rerun is still due."""
    comes_back = job.is_lost and not job.source.has_stranded(job.delivery.tag)
    return comes_back and move.outcome is not Outcome.RERUN
