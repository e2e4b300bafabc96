"""A store in this process's memory."""

import secrets
import struct
from collections.abc import Sequence
from typing import NamedTuple

from twopool.clock import Clock
from twopool.fleet.store import Finished
from twopool.policy import limits as limiting
from twopool.policy.dedup import Claim, Ending, Record, Rules, Stamp, Ticket, Verdict, micros
from twopool.policy.limits import Cap, Grant, GroupState, Health, Limits, Refusal, Released

_FEW_GROUPS = 1000
KEPT = 150_000  # the latest keys; up to as many older ones stay too

# As objects, this many records would make each full garbage collection a pause of 100 ms.
_RECORD = struct.Struct("6q")


class _FirstRun(NamedTuple):
    """The record of all the new keys that began together. It is never changed."""

    record: Record
    ticket: Verdict


class MemoryStore:
    """Of dedup records, and of groups that have failed, the least recently used are forgotten."""

    is_shared = False
    lapses = 0

    def __init__(self, time: Clock, kept: int = KEPT) -> None:
        self.clock = f"process-{secrets.token_hex(6)}"
        self._monotonic = time.monotonic
        self._kept = kept
        self._recent: dict[bytes, bytes | Record | _FirstRun] = {}
        self._older: dict[bytes, bytes | Record | _FirstRun] = {}
        self._routes: dict[str, Cap] = {}
        self._groups: dict[tuple[str, str], GroupState] = {}
        self._sweep_at = _FEW_GROUPS

    async def connect(self) -> None:
        pass

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        now, verdicts, first = micros(self._monotonic()), [], None
        for claim in claims:
            if (key := claim.key) in self._recent or key in self._older or claim.behind:
                record = self._load(key)
                stamp = (claim.stamp and claim.stamp_on(self.clock)) or claim.arrived
                verdicts.append(verdict := record.begin(claim, stamp, rules, now))
                if type(verdict) is not Ticket:
                    self._pack(key, record)
                continue
            if first is None:
                first = _FirstRun(record := Record(), record.begin(claim, now, rules, now))
            if len(self._recent) >= self._kept:
                self._forget_older()
            self._recent[key] = first
            verdicts.append(first.ticket)
        return verdicts

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        now, endings = Stamp(self.clock, micros(self._monotonic())), []
        possible = {overtaken: Ending(now, overtaken) for overtaken in (False, True, None)}
        successes: dict[Ticket, bytes | Record | _FirstRun] = {}  # what each leaves of a first run
        for key, ticket, succeeded in runs:
            found = self._recent.get(key)
            is_usual = succeeded and type(found) is _FirstRun and found.ticket is ticket
            if is_usual and ticket in successes:
                self._recent[key] = successes[ticket]
                endings.append(possible[False])
                continue
            record = self._load(key)
            endings.append(possible[record.finish(ticket, succeeded, rules, now.at)])
            self._pack(key, record)
            if is_usual:
                successes[ticket] = self._recent[key]
        return endings

    async def acquire(self, groups: Sequence[str | None], limits: Limits) -> list[Grant | Refusal]:
        now, is_first = self._monotonic(), True
        answers: list[Grant | Refusal] = []
        if len(self._groups) > self._sweep_at:
            self._sweep(now)
        for name in groups:
            route, group = self._caps(limits, name)
            refusal = limiting.acquire(route, group, "", limits.is_primary, is_first, now)
            answers.append(refusal or Grant("", name, now, group is not None and group.is_open))
            is_first &= refusal is not None
        return answers

    async def release(self, runs: Sequence[tuple[Grant, Health]], limits: Limits) -> list[Released]:
        now = self._monotonic()
        return [
            limiting.release(*self._caps(limits, grant.group), grant, health, now)
            for grant, health in runs
        ]

    async def close(self) -> None:
        self._recent, self._older = {}, {}

    def _caps(self, limits: Limits, name: str | None) -> tuple[Cap, GroupState | None]:
        if limits.scope not in self._routes:
            self._routes[limits.scope] = Cap(limits.route)
        if name is None:
            return self._routes[limits.scope], None
        group = self._groups.pop((limits.scope, name), None) or GroupState.new(limits)
        self._groups[limits.scope, name] = group
        return self._routes[limits.scope], group

    def _sweep(self, now: float) -> None:
        spare = len(self._groups) - self._kept
        self._groups = {
            key: group
            for age, (key, group) in enumerate(self._groups.items())
            if not (group.cap.is_at_rest(now) if age < spare else group.is_at_rest(now))
        }
        self._sweep_at = 2 * len(self._groups) + _FEW_GROUPS

    def _load(self, key: bytes) -> Record:
        """The record stays among the recent ones, as an object, until it is packed."""
        if (found := self._recent.get(key)) is None:
            found = self._older.get(key)
            if len(self._recent) >= self._kept:
                self._forget_older()
        if found is None:
            found = Record(0, 0, 0, 0, [0, 0])
        elif isinstance(found, bytes):
            runs, began, busy_until, covers, *opens = _RECORD.unpack(found)
            found = Record(runs, began, busy_until, covers, opens)
        elif isinstance(found, _FirstRun):
            it = found.record
            found = Record(it.runs, it.began, it.busy_until, it.covers, it.opens[:])
        self._recent[key] = found
        return found

    def _pack(self, key: bytes, record: Record) -> None:
        """Unless a run of it is going on, since `finish` will need it."""
        if not record.busy_until:
            self._recent[key] = _RECORD.pack(
                record.runs, record.began, 0, record.covers, *record.opens
            )

    def _forget_older(self) -> None:
        """All but the runs that are going on: one that is forgotten has to run again."""
        now = micros(self._monotonic())
        for key, found in self._older.items():
            if not isinstance(found, bytes):
                record = found.record if isinstance(found, _FirstRun) else found
                if record.busy_until > now:
                    self._recent.setdefault(key, found)
        self._recent, self._older = {}, self._recent
