"""Duplicates within one pool. Until a job's run starts, later ones with its key fold into it."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator

from twopool.headers import QueueRole
from twopool.pipeline.job import Job, Run
from twopool.policy.dedup import Claim, Covered, Ticket, Verdict, Wait

MOST_ASIDE = 10_000  # past this many waiting keys, duplicates run early
MOST_ASIDE_BYTES = 16 << 20
TIMER_SLACK = 0.001


class Deduplicator:
    """A key has one run at a time. A job that must wait, for that or a window, is set aside."""

    def __init__(self) -> None:
        self.folded: list[Job] = []  # they need no run; the caller empties this
        self.aside: dict[Job, float] = {}  # and until when; for ever behind a run of its key
        self._survivors: dict[bytes, Job] = {}
        self._running: set[bytes] = set()
        self._behind: dict[bytes, list[Job]] = {}  # the jobs that wait for a key's run
        self._timers: list[tuple[float, int, Job]] = []
        self._order = itertools.count()

    @property
    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def fold(self, job: Job) -> Job | None:
        """The job that this one has folded into, if any."""
        if job.claim is None:
            return None
        survivor = self._survivors.setdefault(job.claim.key, job)
        # Losers are acknowledged at once, so a survivor must be certain to run.
        if survivor is job or job.can_expire or job.is_lost:
            return None
        if survivor.can_expire or survivor.is_lost:
            self._survivors[job.claim.key] = job
            return None
        survivor.absorb(job)
        self.folded.append(job)
        return survivor

    def close(self, job: Job) -> None:
        """Nothing more folds into it: a later duplicate may be newer than what its run reads."""
        if job.claim is not None and self._survivors.get(job.claim.key) is job:
            del self._survivors[job.claim.key]

    def claim(self, runs: list[Run]) -> list[Claim]:
        """What to ask the store before these runs."""
        claims, survivors, running = [], self._survivors, self._running
        for run in runs:
            for job in run.jobs:
                if (claim := job.claim) is not None:
                    if survivors.get(key := claim.key) is job:  # `close`, without the call
                        del survivors[key]
                    claim.behind = key in running
                    running.add(key)
                    if self.aside and self._is_full(job):
                        claim.hurried = True
                    claims.append(claim)
        return claims

    def decide(self, runs: list[Run], verdicts: Iterator[Verdict], now: float) -> list[Job]:
        """Leave in each run the jobs that may start. Returns others that no longer wait."""
        freed: list[Job] = []
        for run in runs:
            run.tickets = tickets = []
            refused = None
            for job in run.jobs:
                if (claim := job.claim) is None:
                    continue
                if isinstance(verdict := next(verdicts), Ticket):
                    tickets.append((job, claim, verdict))
                else:
                    refused = refused or set()
                    refused.add(job)
                    freed += self._refuse(job, claim, verdict, now)
            if refused:
                run.jobs = [job for job in run.jobs if job not in refused]
        return freed

    def release(self, runs: list[Run]) -> list[Job]:
        """The store knows that these runs are over. Returns the jobs that waited behind them."""
        return self._free([claim.key for run in runs for _, claim, _ in run.tickets])

    def due(self, now: float) -> list[Job]:
        jobs = []
        while self._timers and self._timers[0][0] <= now:
            until, _, job = heapq.heappop(self._timers)
            if self.aside.get(job) == until:
                del self.aside[job]
                jobs.append(job)
        return jobs

    def hurry(self) -> list[Job]:
        """End every wait for a window."""
        jobs = self.due(math.inf)
        for job in jobs:
            assert job.claim is not None
            job.claim.hurried = True
        return jobs

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        if removed := list(filter(unwanted, self.aside)):
            for job in removed:
                del self.aside[job]
            self._timers = sorted(timer for timer in self._timers if timer[2] in self.aside)
        return removed

    def _is_full(self, job: Job) -> bool:
        waiting, size = len(self.aside), len(job.delivery.body) + len(job.delivery.properties)
        return waiting >= MOST_ASIDE or waiting * size >= MOST_ASIDE_BYTES

    def _refuse(self, job: Job, claim: Claim, verdict: Covered | Wait, now: float) -> list[Job]:
        freed = [] if claim.behind else self._free([claim.key])
        if isinstance(verdict, Covered):
            self.folded.append(job)
        elif not claim.hurried and self._is_full(job):  # others of this trip filled it
            claim.hurried = True
            freed.append(job)
        else:
            self._set_aside(job, claim, now + verdict.span / 1e6 + TIMER_SLACK)
        return freed

    def _set_aside(self, job: Job, claim: Claim, until: float) -> None:
        if job.role is not QueueRole.SUSPECT and self.fold(job):
            return
        if claim.key in self._running:
            self.aside[job] = math.inf
            self._behind.setdefault(claim.key, []).append(job)
        else:
            self.aside[job] = until
            heapq.heappush(self._timers, (until, next(self._order), job))

    def _free(self, keys: list[bytes]) -> list[Job]:
        self._running.difference_update(keys)
        if not self._behind:
            return []
        behind = [job for key in keys for job in self._behind.pop(key, ())]
        return [job for job in behind if self.aside.pop(job, None) is not None]
