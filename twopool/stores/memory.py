"""Dedup records in this process's memory. The least recently used are forgotten."""

import secrets
from collections import OrderedDict
from collections.abc import Sequence

from twopool.clock import Clock
from twopool.policy.dedup import Claim, Ending, Record, Rules, Stamp, Verdict, micros
from twopool.stores.base import Finished

MOST_RECORDS = 150_000  # about 80 MB


class MemoryStore:
    is_remote = False
    lapses = 0

    def __init__(self, time: Clock, most_records: int = MOST_RECORDS) -> None:
        self.clock = f"process-{secrets.token_hex(6)}"
        self._monotonic = time.monotonic
        self._most_records = most_records
        self._records: OrderedDict[bytes, Record] = OrderedDict()

    async def connect(self) -> None:
        pass

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        now = micros(self._monotonic())
        return [
            self._record(claim.key).begin(
                claim, claim.stamp_on(self.clock) or claim.arrived, rules, now
            )
            for claim in claims
        ]

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        now = Stamp(self.clock, micros(self._monotonic()))
        return [
            Ending(now, self._record(key).finish(ticket, succeeded, rules, now.at))
            for key, ticket, succeeded in runs
        ]

    async def close(self) -> None:
        self._records.clear()

    def _record(self, key: bytes) -> Record:
        record = self._records.get(key)
        if record is not None:
            self._records.move_to_end(key)
            return record
        if len(self._records) >= self._most_records:
            self._records.popitem(last=False)
        record = self._records[key] = Record()
        return record
