"""Limits over a whole fleet, for a route and for each of its groups. `fleet/limits.lua` mirrors it.

Times are seconds on the store's clock.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Self

from twopool.config import GroupBreaker, Limit, Route
from twopool.headers import QueueRole
from twopool.policy.throttle import Breaker, Bucket

POLL = 0.02  # how soon to ask again for a slot that another worker may free
HEAD_START = 0.05  # how much longer than its wait a refused caller keeps its claim


class Limits(NamedTuple):
    """One pool's terms with the store."""

    scope: str
    is_primary: bool
    route: Limit
    group: Limit
    breaker: GroupBreaker | None

    @classmethod
    def of(cls, route: Route, scope: str, *, is_primary: bool) -> Self:
        breaker = route.group.breaker if route.group else None
        return cls(scope, is_primary, route.limit or Limit(), route.group or Limit(), breaker)


class Grant(NamedTuple):
    """Leave for one run."""

    id: str
    group: str | None
    at: float
    is_probe: bool  # its group's breaker is open


class Refusal(NamedTuple):
    wait: float
    is_for_route: bool  # or else only for the run's group
    is_open: bool  # the group's breaker is


class Health(IntEnum):
    """What a run says of its group's downstream."""

    UNUSED = 0  # it never began, and so gives back its share of the rates
    UNKNOWN = 1
    WORKS = 2
    FAILS = 3


class Released(NamedTuple):
    is_forgiven: bool
    is_open: bool


@dataclass(slots=True)
class Cap:
    """One concurrency and one rate. The primary pool goes first, and workers take turns."""

    settings: Limit
    runs: int = 0
    bucket: Bucket | None = None
    primary_until: float = -math.inf  # the primary pool is waiting
    turns: dict[bool, tuple[str, float]] = field(default_factory=dict)  # whose, until when

    def __post_init__(self) -> None:
        self.bucket = Bucket(self.settings.rate) if self.settings.rate else None

    def wait(self, caller: str, is_primary: bool, may_queue: bool, now: float) -> float:
        """Above 0 if refused. A caller that has just had a grant may not take the next turn."""
        if not is_primary and self.primary_until > now:
            return self.primary_until - now
        whose, until = self.turns.get(is_primary, (caller, 0))
        yields, wait = whose != caller and until > now, 0.0
        if self.settings.concurrency and self.runs + yields >= self.settings.concurrency:
            wait = POLL
        if self.bucket is not None:
            leave = yields + (0 if is_primary else self.bucket.depth // 2)
            wait = max(wait, self.bucket.wait(now, leave))
        if wait > 0 and is_primary:
            self.primary_until = now + wait + HEAD_START
        if wait > 0 and may_queue and not yields:
            self.turns[is_primary] = (caller, now + wait + HEAD_START)
        return wait

    def take(self, caller: str, is_primary: bool, now: float) -> None:
        self.runs += 1
        if self.bucket is not None:
            self.bucket.spend(now, 1)
        if self.turns.get(is_primary, (None,))[0] == caller:
            del self.turns[is_primary]

    def give_back(self, health: Health, now: float) -> None:
        self.runs -= 1
        if self.bucket is not None and health is Health.UNUSED:
            self.bucket.spend(now, -1)

    def is_at_rest(self, now: float) -> bool:
        return not self.runs and (self.bucket is None or self.bucket.is_at_rest(now))


@dataclass(slots=True)
class GroupState:
    """What a store keeps for one group."""

    cap: Cap
    breaker: Breaker | None

    @classmethod
    def new(cls, limits: Limits) -> Self:
        return cls(Cap(limits.group), Breaker(limits.breaker) if limits.breaker else None)

    @property
    def is_open(self) -> bool:
        return self.breaker is not None and self.breaker.is_open

    def is_at_rest(self, now: float) -> bool:
        return self.cap.is_at_rest(now) and not (self.breaker and self.breaker.failures)


def acquire(
    route: Cap, group: GroupState | None, caller: str, is_primary: bool, is_first: bool, now: float
) -> Refusal | None:
    """The group is asked first, so that one which must wait anyway keeps nothing for itself."""
    is_open = group is not None and group.is_open
    if group is not None:
        wait = group.breaker.wait(now) if group.breaker and is_open else 0
        if wait > 0 or (wait := group.cap.wait(caller, is_primary, is_first, now)) > 0:
            return Refusal(wait, False, is_open)
    if (wait := route.wait(caller, is_primary, is_first, now)) > 0:
        return Refusal(wait, True, is_open)
    route.take(caller, is_primary, now)
    if group is not None:
        group.cap.take(caller, is_primary, now)
        if group.breaker and is_open:
            group.breaker.spend(now, 1)
    return None


def release(
    route: Cap, group: GroupState | None, grant: Grant, health: Health, now: float
) -> Released:
    route.give_back(health, now)
    if group is None:
        return Released(False, False)
    group.cap.give_back(health, now)
    if group.breaker is None:
        return Released(False, False)
    if health is Health.UNUSED and grant.is_probe:
        group.breaker.spend(now, -1)
    works = {Health.WORKS: True, Health.FAILS: False}.get(health)
    is_forgiven = group.breaker.ended(QueueRole.PRIMARY, works, grant.at, now)
    return Released(is_forgiven, group.is_open)
