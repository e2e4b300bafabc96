"""The last step before a run on a route that folds: ask the store whether it is needed yet."""

import asyncio
from collections.abc import Callable, Container, Iterator
from functools import partial

from twopool.policy.dedup import Claim, Covered, Rules, Ticket, Verdict, Wait
from twopool.runtime.job import Job
from twopool.runtime.line import Line
from twopool.runtime.permits import Endings, Permit, Reports, Then
from twopool.runtime.settle import Settler
from twopool.stores.base import Store

MOST_ASIDE = 10_000  # past this many waiting keys, copies run early
MOST_ASIDE_BYTES = 16 << 20

# A trip to a remote store takes longer than a fast handler, so one trip asks for the next runs too.
AHEAD = 0.01  # seconds of work
MOST_AHEAD = 250
LONGEST_AHEAD = 0.05  # a ticket that is unused for so long is handed back


class Gate:
    def __init__(
        self,
        store: Store,
        rules: Rules,
        line: Line,
        settler: Settler,
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.reports = Reports(store, rules, on_fault)
        self._loop = asyncio.get_running_loop()
        self._store = store
        self._rules = rules
        self._line = line
        self._settler = settler
        self._running: dict[bytes, list[Job]] = {}  # each key, and the copies that wait behind it
        # A reference's window begins with its ticket, so that must not come early.
        self._asks_ahead = store.is_remote and (rules.payload or not rules.window)
        self._early: dict[Job, Permit] = {}  # for jobs that are still in line
        self._is_asking_ahead = False
        self._begun, self._counted_since = 0, self._loop.time()

    @property
    def is_busy(self) -> bool:
        return bool(self.reports.sending or self._early)

    async def begin(self, jobs: list[Job]) -> Permit:
        self._begun += 1
        if jobs and (permit := self._early.pop(jobs[0], None)):
            return permit
        ahead = self._take_ahead() if self._asks_ahead else []
        claims = [self._take_turn(job, job.claim) for job in jobs + ahead if job.claim is not None]
        verdicts = iter(await self._store.begin(claims, self._rules))
        permit = self._permit(jobs, verdicts)
        if ahead:
            self._put_back([self._permit([job], verdicts) for job in ahead])
        return permit

    def end(self, permit: Permit, failed: Container[Job], then: Then) -> None:
        self.reports.add(permit, failed, partial(self._ended, permit, then))

    def close(self) -> None:
        self._early.clear()
        if self.reports.sending is not None:
            self.reports.sending.cancel()

    def _take_turn(self, job: Job, claim: Claim) -> Claim:
        """Within a pool, a key has one run at a time."""
        self._line.starts(job)
        claim.behind = claim.key in self._running
        if not claim.behind:
            self._running[claim.key] = []
        if waiting := len(self._line.aside):
            size = len(job.delivery.body) + len(job.delivery.properties)
            claim.hurried |= waiting >= MOST_ASIDE or waiting * size >= MOST_ASIDE_BYTES
        return claim

    def _permit(self, jobs: list[Job], verdicts: Iterator[Verdict]) -> Permit:
        permit = Permit([], [], self._store.lapses)
        for job in jobs:
            if job.claim is None:
                permit.jobs.append(job)
            elif isinstance(verdict := next(verdicts), Ticket):
                permit.jobs.append(job)
                permit.tickets.append((job, job.claim, verdict))
            else:
                self._hold_back(job, job.claim, verdict)
        return permit

    def _hold_back(self, job: Job, claim: Claim, verdict: Covered | Wait) -> None:
        if not claim.behind:
            self._free(claim)
        if isinstance(verdict, Covered):
            self._settler.folded(job)
        elif claim.key in self._running:
            self._running[claim.key].append(job)
            self._line.set_aside(job)
        else:
            self._line.set_aside(job, verdict.span / 1e6 + 0.001)

    def _ended(self, permit: Permit, then: Then, endings: Endings) -> None:
        then(endings)
        for _, claim, _ in permit.tickets:
            self._free(claim)

    def _free(self, claim: Claim) -> None:
        for job in self._running.pop(claim.key):
            self._line.resume(job)

    def _take_ahead(self) -> list[Job]:
        """As many of the next jobs as would begin within `AHEAD`, at the recent pace."""
        if self._early or self._is_asking_ahead:
            return []
        now, ready = self._loop.time(), self._line.ready
        count = min(int(self._begun * AHEAD / max(now - self._counted_since, AHEAD)), MOST_AHEAD)
        self._begun, self._counted_since = 0, now
        ahead: list[Job] = []
        while len(ahead) < count and ready and len(ready[0]) == 1:
            ahead += ready.popleft()
        self._is_asking_ahead = bool(ahead)
        return ahead

    def _put_back(self, permits: list[Permit]) -> None:
        self._is_asking_ahead = False
        self._early = {permit.jobs[0]: permit for permit in permits if permit.jobs}
        self._loop.call_later(LONGEST_AHEAD, self._hand_back, self._early)
        self._line.ready.extendleft([job] for job in reversed(self._early))
        self._line.on_ready()

    def _hand_back(self, unused: dict[Job, Permit]) -> None:
        """The handler has slowed down, or the jobs have left the line."""
        for permit in unused.values():
            self.end(permit, permit.jobs, lambda _: None)
        unused.clear()
