"""Asking the store before runs start, and telling it how they went. Each call covers many runs."""

from twopool.fleet.store import Store
from twopool.pipeline.job import Run
from twopool.policy.dedup import UNKNOWN_ENDING, Claim, Rules, Verdict, must_run_again


class Leases:
    """One pool's dealings with the store."""

    def __init__(self, store: Store, rules: Rules) -> None:
        self.store = store
        # A reference's window begins with its ticket, so that must not come early.
        self.may_come_early = rules.payload or not rules.window
        self._rules = rules

    async def acquire(self, claims: list[Claim]) -> list[Verdict]:
        return await self.store.begin(claims, self._rules)

    async def release(self, runs: list[Run], *, have_ended: bool) -> None:
        """It gives each run its `endings`. Unless they `have_ended`, none of them succeeded."""
        lapses = self.store.lapses
        finished = [
            (claim.key, ticket, have_ended and not (run.failures and job in run.failures))
            for run in runs
            if run.lease and run.lease.lapses == lapses  # or its tickets are from another store
            for job, claim, ticket in run.lease.tickets
        ]
        answers = iter(await self.store.finish(finished, self._rules))
        for run in runs:
            if run.lease is not None:
                run.endings = endings = {}
                for job, claim, _ in run.lease.tickets:
                    ending = next(answers) if run.lease.lapses == lapses else UNKNOWN_ENDING
                    endings[job] = ending.stamp, must_run_again(claim, ending[1], self._rules)
