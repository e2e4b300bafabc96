"""Leave from the store to run some jobs, and telling it afterwards how they went."""

import asyncio
from collections.abc import Callable, Container
from dataclasses import dataclass

from twopool.policy.dedup import UNKNOWN_ENDING, Claim, Rules, Stamp, Ticket, must_run_again
from twopool.runtime.job import Job
from twopool.stores.base import Store

Endings = dict[Job, tuple[Stamp, bool]]  # the stamp for its retry, and whether it must run again
Then = Callable[[Endings], None]


@dataclass(slots=True)
class Permit:
    """The jobs that may run now, with the store's tickets for those that have a key."""

    jobs: list[Job]
    tickets: list[tuple[Job, Claim, Ticket]]
    lapses: int


class Reports:
    """All runs that have ended go to the store together, and no slot waits for its answer."""

    def __init__(
        self, store: Store, rules: Rules, on_fault: Callable[[BaseException], None]
    ) -> None:
        self.sending: asyncio.Task[None] | None = None
        self._store = store
        self._rules = rules
        self._on_fault = on_fault
        self._waiting: list[tuple[Permit, Container[Job], Then]] = []

    def add(self, permit: Permit, failed: Container[Job], then: Then) -> None:
        self._waiting.append((permit, failed, then))
        self.sending = self.sending or asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        await asyncio.sleep(0)  # an eager task would end before `add` has noted it
        try:
            while self._waiting:
                await self._send()
        except Exception as fault:
            self._on_fault(fault)
        self.sending = None

    async def _send(self) -> None:
        reports, self._waiting, lapses = self._waiting, [], self._store.lapses
        runs = [
            (claim.key, ticket, job not in failed)
            for permit, failed, _ in reports
            if permit.lapses == lapses  # or else its tickets are from another store
            for job, claim, ticket in permit.tickets
        ]
        answers = iter(await self._store.finish(runs, self._rules))
        for permit, _, then in reports:
            endings = {}
            for job, claim, _ticket in permit.tickets:
                stamp, overtaken = next(answers) if permit.lapses == lapses else UNKNOWN_ENDING
                endings[job] = (stamp, must_run_again(claim, overtaken, self._rules))
            then(endings)
