"""What happens: the traffic, the outage, the recovery, and a noisy customer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from scripts.outage.ledger import KINDS, Ledger
from scripts.outage.provider import UNKNOWN_RECIPIENT, Provider
from twopool import Publisher

ROUTE = "send"
CODES_PER_SECOND = 50
RECEIPTS_PER_SECOND = 300
MOST_UNTRIED = 12
REMINDERS = 200
CUSTOMERS = 40
IMPORT_SIZE, IMPORT_STEP = 2000, 100
CALM_SECONDS = 2
RECOVERY_PATIENCE = 90
CODE, RECEIPT, REMINDER, IMPORTED = KINDS


class Story:
    def __init__(self, publisher: Publisher, provider: Provider, ledger: Ledger) -> None:
        self.chapter = "All is well"
        self._publisher = publisher
        self._provider = provider
        self._ledger = ledger

    @property
    def in_outage(self) -> bool:
        return self._provider.answers["email"] is not HTTPStatus.OK

    async def _send(self, kind: str, to: str = "someone", delay: float | None = None) -> None:
        data = {"channel": "sms" if kind == CODE else "email", "to": to, "text": kind}
        message_id = self._ledger.expect(kind, delay or 0)
        group = "importer" if kind == IMPORTED else f"shop-{self._ledger.sent[kind] % CUSTOMERS}"
        await self._publisher.publish(ROUTE, data, message_id=message_id, delay=delay, group=group)

    async def _steadily(self, kind: str, per_second: int, going: Callable[[], bool]) -> None:
        """A slow confirm does not hold up the next message."""
        due = time.monotonic()
        async with asyncio.TaskGroup() as sends:
            while going():
                if kind == CODE or self._untried() < MOST_UNTRIED:
                    sends.create_task(self._send(kind))
                due += 1 / per_second
                await asyncio.sleep(due - time.monotonic())

    def _untried(self) -> int:
        """Receipts slow down on a machine that cannot keep up: the story is about retries."""
        ledger = self._ledger
        ledger.catch_up(self._provider.calls)
        return ledger.sent[CODE] + ledger.sent[RECEIPT] - ledger.runs["primary"]

    def _receipts_for(self, seconds: float) -> Awaitable[None]:
        return self._steadily(RECEIPT, RECEIPTS_PER_SECOND, _for(seconds))

    async def _emails(self, outage_seconds: float) -> None:
        await self._send(RECEIPT, to=UNKNOWN_RECIPIENT)
        await asyncio.gather(*(self._send(REMINDER, delay=5) for _ in range(REMINDERS)))
        await self._receipts_for(CALM_SECONDS)

        self.chapter = "E-mail is down: every receipt fails, and is tried again and again"
        self._provider.answers["email"] = HTTPStatus.SERVICE_UNAVAILABLE
        await self._receipts_for(outage_seconds)

        self.chapter = "E-mail is back: the secondary pool works off the backlog"
        self._provider.answers["email"] = HTTPStatus.OK
        await self._until_finished(RECEIPT, REMINDER)

        self.chapter = f"One customer sends {IMPORT_SIZE:,} e-mails at once: the others go first"
        for _ in range(IMPORT_SIZE // IMPORT_STEP):
            await asyncio.gather(*(self._send(IMPORTED) for _ in range(IMPORT_STEP)))
        await self._until_finished(IMPORTED)

    async def _until_finished(self, *kinds: str) -> None:
        ledger, patient = self._ledger, _for(RECOVERY_PATIENCE)
        while patient() and set(kinds) & set(ledger.sent - ledger.delivered - ledger.refused):
            await asyncio.sleep(0.1)

    async def play(self, outage_seconds: float) -> None:
        emails = asyncio.create_task(self._emails(outage_seconds))
        await asyncio.gather(
            emails, self._steadily(CODE, CODES_PER_SECOND, lambda: not emails.done())
        )
        await self._until_finished(CODE)
        self.chapter = "The backlog is gone"


def _for(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() < end
