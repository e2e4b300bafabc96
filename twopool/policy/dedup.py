"""When a copy may be dropped, must wait, or runs. Times are whole microseconds.

A reference is covered only by a success that began after its stamp, so the last update is never
lost. A payload is covered by any success, for a window. `fleet/dedup.lua` mirrors `Record`.
"""

from typing import NamedTuple, Self

from msgspec import Struct, field

from twopool.config import Kind, Route

POLL = 50_000  # how soon to ask again about a run that is going on elsewhere


def micros(seconds: float) -> int:
    return int(seconds * 1e6)


def folds(route: Route) -> bool:
    return route.kind in (Kind.REFERENCE, Kind.SIGNAL) or route.dedup is not None


class Rules(NamedTuple):
    """How one pool of one route uses its records."""

    payload: bool
    pool: int  # 0 for the primary, 1 for the secondary
    window: int
    lease: int  # a run that has not ended by then is taken for dead

    @classmethod
    def of(cls, route: Route, *, secondary: bool) -> Self:
        window = (route.dedup and route.dedup.window) or 0
        return cls(route.kind is Kind.PAYLOAD, secondary, micros(window), micros(route.timeout))


class Stamp(NamedTuple):
    """A time that only means something on the clock that it names."""

    clock: str
    at: int

    def __str__(self) -> str:
        return f"{self.clock}:{self.at}"

    @classmethod
    def read(cls, text: str | None, clock: str) -> Self | None:
        name, _, at = (text or "").partition(":")
        return cls(clock, int(at)) if name == clock and at.isdecimal() and len(at) < 19 else None


class Claim(Struct, gc=False):
    """What a copy needs: a successful run of its key that begins after its stamp."""

    key: bytes
    arrived: int  # on this process's clock; it is the stamp, when there is no other
    stamp: Stamp | None = None
    patient: bool = False  # a rerun waits for all other runs, or two would chase each other
    hurried: bool = False  # it does not wait at all
    behind: bool = False  # its pool is busy with its key, so it can only be covered or wait

    def stamp_on(self, clock: str) -> int | None:
        return self.stamp.at if self.stamp and self.stamp.clock == clock else None

    def absorb(self, other: "Claim") -> bool:
        """Stand for another copy too. True if that copy has the later stamp, and must survive."""
        mine, theirs, came_later = self.stamp, other.stamp, other.arrived >= self.arrived
        if came_later:
            self.arrived = other.arrived
        self.patient &= other.patient
        self.hurried |= other.hurried
        if mine and theirs and mine.clock == theirs.clock:
            self.stamp = max(mine, theirs)
            return theirs >= mine
        self.stamp = None
        return came_later if (mine is None) == (theirs is None) else theirs is None


class Covered(Struct, frozen=True, gc=False):
    """Another run has done this copy's work."""


class Wait(Struct, frozen=True, gc=False):
    span: int


class Ticket(Struct, frozen=True, gc=False):
    """Leave to run."""

    number: int
    began: int


Verdict = Covered | Wait | Ticket


class Ending(NamedTuple):
    stamp: Stamp  # for a retry: a failed run may have written old data up to its end
    overtaken: bool | None  # whether a later run of its key began meanwhile; None if unknown


UNKNOWN_ENDING = Ending(Stamp("none", 0), None)


class Record(Struct, gc=False):
    """What a store keeps for one key."""

    runs: int = 0
    began: int = 0  # the latest run
    busy_until: int = 0  # until the latest run ends, or its lease does
    covers: int = 0  # stamps before this need no run
    opens: list[int] = field(default_factory=lambda: [0, 0])  # when each pool may run it next

    def begin(self, claim: Claim, stamp: int, rules: Rules, now: int) -> Verdict:
        if stamp < self.covers:
            return Covered()
        wait = self.opens[rules.pool] - now
        if rules.payload:
            wait = min(wait, POLL)
        elif claim.patient and self.busy_until > now:
            wait = max(wait, POLL)
        if claim.behind or (wait > 0 and not claim.hurried):
            return Wait(max(wait, 0))
        self.runs += 1
        self.began = now
        self.busy_until = now + rules.lease
        self.opens[rules.pool] = self.busy_until if rules.payload else now + rules.window
        return Ticket(self.runs, now)

    def finish(self, ticket: Ticket, succeeded: bool, rules: Rules, now: int) -> bool | None:
        """Whether the run was overtaken, or None if the record has been forgotten."""
        if rules.payload and self.opens[rules.pool] == ticket.began + rules.lease:
            self.opens[rules.pool] = 0
        if succeeded and rules.payload and rules.window:
            self.covers = max(self.covers, now + rules.window)
        elif succeeded and self.covers < ticket.began <= self.began:  # later, it is another clock's
            self.covers = ticket.began
        if ticket.number != self.runs or ticket.began != self.began:
            return True if self.runs else None
        self.busy_until = 0
        return False


def must_run_again(overtaken: bool | None, rules: Rules) -> bool:
    """In doubt it does."""
    return not rules.payload and overtaken is not False
