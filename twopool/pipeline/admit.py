"""Stage 2: whether a job may run here and now. One that is early, expired or suspect is sent on."""

import asyncio
import logging
from collections.abc import Callable

from twopool.celery_format.headers import note_task
from twopool.clock import Clock
from twopool.envelope import Envelope, are_plain, is_plain
from twopool.headers import POOLS, QueueRole
from twopool.log_limit import LogLimit
from twopool.loop_budget import LoopBudget
from twopool.pipeline.consume import Repair
from twopool.pipeline.job import Job
from twopool.pipeline.quarantine import Quarantine
from twopool.pipeline.settle import Settler
from twopool.pipeline.spec import PoolSpec
from twopool.policy import dedup, ladder
from twopool.policy.admission import admit, with_absolute_times
from twopool.policy.labels import label_reader
from twopool.policy.moves import Move, Outcome, has_expired, put_back
from twopool.topology.names import STOPPED

log = logging.getLogger("twopool.worker")

LONGEST_PAUSE = 1.0
_PRIMARY, _SECONDARY = POOLS  # Python 3.11 is slow to look up an enum's member
_MOST_FRESH, _MOST_OPENED = 256, 64  # jobs admitted between two looks at the clock


class Admission:
    """Holds jobs that wait for a share of the event loop, and those that came a little early."""

    def __init__(
        self,
        spec: PoolSpec,
        settler: Settler,
        repair: Repair,
        quarantine: Quarantine,
        budget: LoopBudget,
        clock: Clock,
        on_jobs: Callable[[list[Job]], None],
    ) -> None:
        self.early: dict[Job, asyncio.TimerHandle] = {}
        self._loop = asyncio.get_running_loop()
        self._spec = spec
        self._settler = settler
        self._repair = repair
        self._quarantine = quarantine
        self._budget = budget
        self._clock = clock
        self._on_jobs = on_jobs
        self._inbox: list[Job] = []
        self._is_draining = False
        self._primary_queue = spec.names.queue(spec.name, QueueRole.PRIMARY)
        self._warnings = LogLimit(log)
        self._is_ordered = spec.route.order is not None
        self._folds = dedup.folds(spec.route)
        self._has_tasks = spec.route.format == "celery"  # their times are in Celery's headers
        self._read_group = label_reader(spec.route.group.key) if spec.route.group else None

    def add(self, jobs: list[Job]) -> None:
        self._inbox.extend(jobs)
        if not self._is_draining:
            self._drain()

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        removed = [job for job in (*self._inbox, *self.early) if unwanted(job)]
        self._inbox = [job for job in self._inbox if not unwanted(job)]
        for job in removed:
            self._open(job, self._clock.unix_ms())  # its release may need a copy
            if timer := self.early.pop(job, None):
                timer.cancel()
        return removed

    def _drain(self) -> None:
        self._is_draining = True
        while self._inbox and not self._budget.is_spent(self._clock.monotonic()):
            jobs, now_ms = self._inbox[:_MOST_FRESH], self._clock.unix_ms()
            if self._has_tasks or not _are_fresh(jobs, self._folds):
                del jobs[_MOST_OPENED:]
                for job in jobs:
                    is_fresh = job.role is _PRIMARY and not self._has_tasks
                    if not (is_fresh and is_plain(job.delivery, with_keys=self._folds)):
                        self._open(job, now_ms)
            del self._inbox[: len(jobs)]
            if (read_group := self._read_group) is not None:
                for job in jobs:
                    job.group = read_group(job.message())
            self._on_jobs(
                [job for job in jobs if job.envelope is None or self._examine(job, now_ms, True)]
            )
        self._is_draining = bool(self._inbox)
        if self._inbox:
            self._budget.then(self._drain)

    def _open(self, job: Job, now_ms: int) -> None:
        if job.envelope is None:
            demotable = job.role is _SECONDARY
            envelope = Envelope.open(job.delivery, self._primary_queue if demotable else None)
            if self._has_tasks:
                note_task(envelope)
            demote_after = self._repair.demote_after[self._spec.name]
            envelope.headers = with_absolute_times(envelope, now_ms, demote_after)
            job.envelope = envelope

    def _examine(self, job: Job, now_ms: int, is_first_look: bool) -> bool:
        if self._is_ordered:
            return self._examine_in_order(job, now_ms, is_first_look)
        envelope = job.open()
        if envelope.headers.position is not None:  # `order` was turned off
            envelope.headers = envelope.headers.replace(position=None)
        verdict = admit(envelope, job.role, now_ms)
        if isinstance(verdict, Move):
            if job.overflow == STOPPED and verdict.outcome is Outcome.SUSPECTED:
                # An operator's looks count as returns too. A copy's are all its own.
                verdict = put_back(envelope.headers, job.role)
            self._send_on(job, verdict, is_first_look)
            return False
        if move := self._quarantine.turn_away(job, verdict):
            self._settler.move(job, move)
            return False
        envelope.headers = verdict
        if verdict.key is not None and not self._folds:
            name = self._spec.name
            self._warnings.warning(f"route {name} gets a twopool-key, but does not fold")
        return True

    def _examine_in_order(self, job: Job, now_ms: int, is_first_look: bool) -> bool:
        """Whether it is suspect is left until its turn: see `order/suspects.py`."""
        envelope = job.open()
        headers, returns = envelope.headers, envelope.returns
        envelope.returns, envelope.headers = 0, headers.replace(crashes=None)
        if job.overflow is not None and headers.pool == QueueRole.SECONDARY:
            job.role = QueueRole.SECONDARY
        verdict = admit(envelope, job.role, now_ms)
        envelope.returns, envelope.headers = returns, headers
        is_awaited = headers.position is not None and has_expired(headers, now_ms)
        if isinstance(verdict, Move) and not is_awaited:  # that one is parked in its turn
            kept = verdict.headers.replace(crashes=headers.crashes)
            self._send_on(job, verdict._replace(headers=kept), is_first_look)
            return False
        if headers.crashes:
            job.role = QueueRole.SUSPECT
        return True

    def _send_on(self, job: Job, move: Move, is_first_look: bool) -> None:
        if move.outcome is Outcome.SUSPECTED and not move.headers.crashes:
            self._quarantine.stir()
        has_waited = job.delivery.exchange != self._spec.names.exchange
        if move.delay_ms and job.role is QueueRole.SECONDARY and has_waited and is_first_look:
            # Early: clocks differ, or a level is missing. Going straight back could be a hot loop.
            if move.delay_ms > ladder.TICK_MS:
                self._repair.request(self._spec.name)
            seconds = min(move.delay_ms / 1000, LONGEST_PAUSE) + 0.002
            self.early[job] = self._loop.call_later(seconds, self._look_again, job)
        else:
            self._settler.move(job, move)

    def _look_again(self, job: Job) -> None:
        del self.early[job]
        if self._examine(job, self._clock.unix_ms(), False):
            self._on_jobs([job])


def _are_fresh(jobs: list[Job], with_keys: bool) -> bool:
    unopened = [job.delivery for job in jobs if job.envelope is None and job.role is _PRIMARY]
    return len(unopened) == len(jobs) and are_plain(unopened, with_keys=with_keys)
