"""What was sent, set against what the provider saw and what the broker holds."""

import time
from collections import Counter, deque
from http import HTTPStatus

from scripts.outage.provider import Call

KINDS = ("login codes", "receipts", "reminders", "imported")
URGENT = KINDS[0]


class Ledger:
    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()
        self.delivered: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self.runs: Counter[str] = Counter()  # by pool, as are the failures
        self.failures: Counter[str] = Counter()
        self.depths: Counter[str] = Counter()  # by place, "ladder" and "overflow"
        self.repeats = self.early = self.deepest = 0
        self.urgent_waits: list[float] = []  # milliseconds
        self._open: dict[str, tuple[str, float]] = {}
        self._last_second: deque[Call] = deque()

    def expect(self, kind: str, delay: float = 0) -> str:
        """Enter a message that is about to be published, and return its id."""
        self.sent[kind] += 1
        message_id = f"{kind.split()[-1]}-{self.sent[kind]}"
        self._open[message_id] = kind, time.time() + delay
        return message_id

    def catch_up(self, calls: list[Call]) -> None:
        for call in calls[self.runs.total() :]:
            self._enter(call)
        while self._last_second and self._last_second[0].started < time.time() - 1:
            self._last_second.popleft()
        self.deepest = max(self.deepest, self.backlog)

    def _enter(self, call: Call) -> None:
        self.runs[call.pool] += 1
        self.failures[call.pool] += call.status is not HTTPStatus.OK
        self._last_second.append(call)
        if call.message_id not in self._open:
            self.repeats += 1
            return
        kind, due = self._open[call.message_id]
        self.early += call.started < due
        if kind == URGENT and call.attempt == 1:
            self.urgent_waits.append(1000 * (call.started - due))
        if call.status is not HTTPStatus.SERVICE_UNAVAILABLE:
            (self.delivered if call.status is HTTPStatus.OK else self.refused)[kind] += 1
            del self._open[call.message_id]

    def rate(self, pool: str) -> int:
        return sum(call.pool == pool for call in self._last_second)

    def urgent_wait(self, share: float, last: int = 0) -> float:
        waits = sorted(self.urgent_waits[-last:]) or [0]
        return waits[min(int(share * len(waits)), len(waits) - 1)]

    @property
    def backlog(self) -> int:
        return self.depths["secondary"] + self.depths["ladder"] + self.depths["overflow"]

    @property
    def unfinished(self) -> int:
        return len(self._open)

    @property
    def balanced(self) -> bool:
        """Every message was delivered or lies parked, none ran early, and no other is queued."""
        held = self.depths["parked"] == self.depths.total() == self.refused.total()
        return held and not self.unfinished and not self.early
