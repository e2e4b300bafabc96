"""The last step before a run on a route that folds: ask the store whether it is needed yet."""

from dataclasses import dataclass, field

from twopool.policy import dedup
from twopool.policy.dedup import Claim, Covered, Rules, Stamp, Ticket, Wait
from twopool.runtime.job import Job
from twopool.runtime.line import Line
from twopool.runtime.settle import Settler
from twopool.stores.base import Store

MOST_ASIDE = 10_000  # past this many waiting keys, copies run early
MOST_ASIDE_BYTES = 16 << 20


@dataclass(slots=True)
class Permit:
    """The jobs that may run now, with the store's tickets for those that have a key."""

    jobs: list[Job] = field(default_factory=list)
    tickets: list[tuple[Job, Claim, Ticket]] = field(default_factory=list)
    lapses: int = 0


class Gate:
    def __init__(self, store: Store, rules: Rules, line: Line, settler: Settler) -> None:
        self._store = store
        self._rules = rules
        self._line = line
        self._settler = settler
        self._running: dict[bytes, list[Job]] = {}  # each key, and the copies that wait behind it

    async def begin(self, jobs: list[Job]) -> Permit:
        asking = [self._take_turn(job, job.claim) for job in jobs if job.claim is not None]
        verdicts = iter(await self._store.begin(asking, self._rules))
        permit = Permit(lapses=self._store.lapses)
        for job in jobs:
            if job.claim is None:
                permit.jobs.append(job)
            elif isinstance(verdict := next(verdicts), Ticket):
                permit.jobs.append(job)
                permit.tickets.append((job, job.claim, verdict))
            else:
                self._hold_back(job, job.claim, verdict)
        return permit

    async def end(self, permit: Permit, failed: set[Job]) -> dict[Job, tuple[Stamp, bool]]:
        """For each job with a key: the stamp for its retry, and whether it must run again."""
        endings = await self.record(permit, failed)
        for _, claim, _ in permit.tickets:
            self._free(claim)
        return endings

    async def record(self, permit: Permit, failed: set[Job]) -> dict[Job, tuple[Stamp, bool]]:
        endings = [dedup.UNKNOWN_ENDING] * len(permit.tickets)
        if permit.lapses == self._store.lapses:  # or else the tickets are from another store
            runs = [(claim.key, ticket, job not in failed) for job, claim, ticket in permit.tickets]
            endings = await self._store.finish(runs, self._rules)
        return {
            job: (stamp, dedup.must_run_again(claim, overtaken, self._rules))
            for (job, claim, _), (stamp, overtaken) in zip(permit.tickets, endings, strict=True)
        }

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

    def _free(self, claim: Claim) -> None:
        for job in self._running.pop(claim.key):
            self._line.resume(job)
