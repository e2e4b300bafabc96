"""Dedup records in this process's memory. The least recently used are forgotten."""

import secrets
import struct
from collections.abc import Sequence

from twopool.clock import Clock
from twopool.fleet.store import Finished
from twopool.policy.dedup import Claim, Ending, Record, Rules, Stamp, Verdict, micros

KEPT = 150_000  # the latest keys; up to as many older ones stay too

# As objects, this many records would make each full garbage collection a pause of 100 ms.
_RECORD = struct.Struct("6q")


class MemoryStore:
    is_remote = False
    lapses = 0

    def __init__(self, time: Clock, kept: int = KEPT) -> None:
        self.clock = f"process-{secrets.token_hex(6)}"
        self._monotonic = time.monotonic
        self._kept = kept
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    async def connect(self) -> None:
        pass

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        now, verdicts = micros(self._monotonic()), []
        for claim in claims:
            record, stamp = self._load(claim.key), claim.stamp_on(self.clock) or claim.arrived
            verdicts.append(record.begin(claim, stamp, rules, now))
            self._save(claim.key, record)
        return verdicts

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        now, endings = Stamp(self.clock, micros(self._monotonic())), []
        for key, ticket, succeeded in runs:
            record = self._load(key)
            endings.append(Ending(now, record.finish(ticket, succeeded, rules, now.at)))
            self._save(key, record)
        return endings

    async def close(self) -> None:
        self._recent, self._older = {}, {}

    def _load(self, key: bytes) -> Record:
        packed = self._recent.get(key) or self._older.get(key)
        if packed is None:
            return Record()
        runs, began, busy_until, covers, *opens = _RECORD.unpack(packed)
        return Record(runs, began, busy_until, covers, opens)

    def _save(self, key: bytes, record: Record) -> None:
        if len(self._recent) >= self._kept and key not in self._recent:
            self._recent, self._older = {}, self._recent
        self._recent[key] = _RECORD.pack(
            record.runs, record.began, record.busy_until, record.covers, *record.opens
        )
