"""Asking the store before runs start, and telling it how they went. Each call covers many runs."""

from twopool.fleet.view import View
from twopool.pipeline.job import Lease, Run
from twopool.pipeline.spec import PoolSpec
from twopool.policy import dedup
from twopool.policy.dedup import UNKNOWN_ENDING, Claim, Rules, Verdict, must_run_again
from twopool.policy.limits import Grant, Health, Limits, Refusal
from twopool.policy.retry import downstream_works

_HEALTH = {True: Health.WORKS, False: Health.FAILS, None: Health.UNKNOWN}


class Leases:
    """One pool's dealings with the store."""

    def __init__(self, spec: PoolSpec, view: View) -> None:
        route = spec.route
        self._view = view
        self._store = view.store
        self._rules = Rules.of(route, secondary=spec.is_secondary)
        self._limits = None
        if route.has_fleet_limits:
            self._limits = Limits.of(route, spec.scope, is_primary=not spec.is_secondary)
        # A reference's window begins with its ticket, and a rate counts a run from its grant.
        self.may_come_early = not self._limits and (self._rules.payload or not self._rules.window)

    @staticmethod
    def are_needed(spec: PoolSpec) -> bool:
        return dedup.folds(spec.route) or spec.route.has_fleet_limits

    async def reserve(self, runs: list[Run]) -> list[tuple[Run, Refusal]]:
        """It gives each run a lease, or else returns it with the refusal."""
        epoch = self._view.epoch
        if self._limits is None:
            lease = Lease(epoch)
            for run in runs:
                run.lease = lease
            return []
        answers = await self._store.acquire([run.group for run in runs], self._limits)
        refused = []
        for run, answer in zip(runs, answers, strict=True):
            if isinstance(answer, Grant):
                run.lease, is_open = Lease(epoch, answer), answer.is_probe
            else:
                refused.append((run, answer))
                is_open = answer.is_open
            if run.group is not None and self._limits.breaker and epoch == self._view.epoch:
                self._hear(run.group, is_open)
        return refused

    async def acquire(self, runs: list[Run], claims: list[Claim]) -> list[Verdict]:
        verdicts = await self._store.begin(claims, self._rules) if claims else []
        if not self.are_current(runs):  # another store may have answered, and must be told too
            for run in runs:
                assert run.lease is not None
                run.lease.issuer = self._store.lapses
        return verdicts

    def are_current(self, runs: list[Run]) -> bool:
        """Whether the view is still the one under which they were reserved together."""
        return not runs or (runs[0].lease is not None and runs[0].lease.epoch == self._view.epoch)

    async def release(self, runs: list[Run], *, have_ended: bool) -> None:
        """It gives `endings` to each run that more may follow from.

        Unless they `have_ended`, none of them succeeded.
        """
        if self._limits is not None:
            await self._release_grants(runs, self._limits, have_ended)
        lapses = self._store.lapses
        finished = [
            (claim.key, ticket, have_ended and not (run.failures and job in run.failures))
            for run in runs
            if run.lease and run.lease.issuer == lapses  # or else its tickets are another store's
            for job, claim, ticket in run.tickets
        ]
        heard = await self._store.finish(finished, self._rules) if finished else []
        epoch, rules, answers = self._view.epoch, self._rules, iter(heard)
        are_latest = {ending.overtaken for ending in heard} == {False}
        for run in runs:
            if (lease := run.lease) is None or not run.tickets:
                continue
            if are_latest and not run.failures and lease.epoch == epoch and lease.issuer == lapses:
                for _ in run.tickets:
                    next(answers)
                continue
            run.endings = endings = {}
            for job, _, _ in run.tickets:
                stamp, overtaken = next(answers) if lease.issuer == lapses else UNKNOWN_ENDING
                if lease.epoch != epoch:  # another worker may have run its key meanwhile
                    stamp, overtaken = UNKNOWN_ENDING.stamp, True
                endings[job] = stamp, must_run_again(overtaken, rules), overtaken is None

    async def _release_grants(self, runs: list[Run], limits: Limits, have_ended: bool) -> None:
        granted = []
        for run in runs:
            if run.lease and run.lease.grant and run.lease.epoch[0] == self._store.lapses:
                works = downstream_works(len(run.jobs), run.failures) if have_ended else None
                has_begun = have_ended or run.was_cut
                granted.append(
                    (run, run.lease.grant, _HEALTH[works] if has_begun else Health.UNUSED)
                )
                run.lease.grant = None
        answers = await self._store.release([each[1:] for each in granted], limits)
        for (run, grant, _), (is_forgiven, is_open) in zip(granted, answers, strict=True):
            run.is_forgiven |= is_forgiven
            if grant.group is not None and limits.breaker:
                self._hear(grant.group, is_open)
        groups = [grant.group for _, grant, _ in granted if grant.group is not None]
        for listener in self._view.on_released if granted else ():
            listener(groups, ())

    def _hear(self, group: str, is_open: bool) -> None:
        if self._view.hear_of_breaker(group, is_open):
            for listener in self._view.on_released:
                listener((), [group])
