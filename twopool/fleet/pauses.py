"""The pauses that operators have set. Each is one record in the broker; that is a stored format."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from twopool.config import Config
from twopool.errors import ConfigError
from twopool.fleet.records import Turn
from twopool.headers import LONGEST_TEXT, POOLS, QueueRole
from twopool.wire.tables import raw_text

NEWS = "pauses"  # a command tells workers the whole list, so that none need wait for a turn
MOST_PAUSES = 1000
KEPT_MS = 600_000  # after its end, so that a reader whose clock is ahead ends it for no one else


@dataclass(frozen=True)
class PauseRecord:
    """No pool is both pools, and no group is all groups. Times are Unix milliseconds."""

    route: str
    pool: str | None = None
    group: str | None = None
    since: int = 0
    until: int | None = None
    by: str | None = None

    @classmethod
    def read(cls, record: object) -> Self | None:
        match record:
            case {
                "route": str(route),
                "pool": None | "primary" | "secondary" as pool,
                "group": None | str() as group,
                "since": int(since),
                "until": None | int() as until,
                "by": None | str() as by,
            }:
                return cls(route, pool, group, since, until, by)
        return None

    @property
    def scope(self) -> tuple[str, str | None, str | None]:
        return self.route, self.pool, self.group

    def check(self, config: Config) -> None:
        route = config.route(self.route)
        if self.pool not in (None, *POOLS):
            raise ConfigError(f"pool={self.pool!r}: choose 'primary' or 'secondary'")
        if self.pool is not None and route.order is not None:
            raise ConfigError(
                f"route {self.route} has `order`, so its pools stop and start together: "
                "leave out the pool"
            )
        if self.group is not None and route.group is None:
            raise ConfigError(f"route {self.route} has no `group`, so it cannot pause one")
        if self.group is not None and not 0 < len(raw_text(self.group)) <= LONGEST_TEXT:
            raise ConfigError(f"a group's name has 1 to {LONGEST_TEXT:,} bytes")

    def holds(self, now_ms: int) -> bool:
        return self.until is None or self.until > now_ms

    def covers(self, route: str, pool: str) -> bool:
        return self.route == route and self.pool in (None, pool)

    def __str__(self) -> str:
        text = f"route {self.route}"
        text = f"the {self.pool} pool of {text}" if self.pool else text
        return text if self.group is None else f"group {self.group} in {text}"


class PauseList:
    """The list, during one turn. What is long over, replaced or unreadable is cleared away."""

    def __init__(self, turn: Turn, now_ms: int) -> None:
        self._turn = turn
        self._now_ms = now_ms
        self._added: list[PauseRecord] = []
        read = ((n, p) for n, record in turn.records.items() if (p := PauseRecord.read(record)))
        newest = {p.scope: (n, p) for n, p in sorted(read, key=lambda each: each[1].since)}
        self._old = {n: p for n, p in newest.values() if p.holds(now_ms - KEPT_MS)}
        for number in turn.records.keys() - self._old.keys():
            turn.remove(number)

    @property
    def stored(self) -> list[PauseRecord]:
        return [*self._old.values(), *self._added]

    @property
    def in_force(self) -> list[PauseRecord]:
        return [each for each in self.stored if each.holds(self._now_ms)]

    async def add(self, pause: PauseRecord) -> PauseRecord:
        """It replaces one of the same scope."""
        if pause.group is not None and pause.pool == QueueRole.PRIMARY:
            raise ConfigError(
                "a group cannot be paused in the primary pool alone, since its messages wait in "
                "the secondary pool, and would run there: leave out the pool"
            )
        same = {n: each for n, each in self._old.items() if each.scope == pause.scope}
        if not same and len(self.in_force) >= MOST_PAUSES:
            raise ConfigError(f"a namespace has at most {MOST_PAUSES:,} pauses: resume some")
        pause = replace(pause, since=max([pause.since, *(p.since + 1 for p in same.values())]))
        await self._turn.add(asdict(pause))
        self._added.append(pause)
        self._remove(same)
        return pause

    async def lift(self, route: str, pool: str | None, group: str | None) -> list[PauseRecord]:
        """What was in force and is no longer. Of a pause of both pools, one pool may be left."""
        found = {
            number: each
            for number, each in self._old.items()
            if (each.route, each.group) == (route, group) and (not pool or each.covers(route, pool))
        }
        lifted = [each for each in found.values() if each.holds(self._now_ms)]
        for whole in [each for each in lifted if pool and each.pool is None]:
            rest = replace(whole, pool=POOLS[pool == POOLS[0]].value)
            ends = rest.until or float("inf")
            if not any(each.scope == rest.scope and _lasts(each, ends) for each in self.stored):
                await self.add(rest)
        self._remove(found)
        return [replace(each, pool=pool or each.pool) for each in lifted]

    def _remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._turn.remove(number)
            del self._old[number]


def as_news(pauses: list[PauseRecord]) -> list[dict[str, Any]]:
    return list(map(asdict, pauses))


def from_news(data: Iterable[object]) -> list[PauseRecord]:
    return list(filter(None, map(PauseRecord.read, data)))


def _lasts(pause: PauseRecord, until: float) -> bool:
    return pause.until is None or pause.until >= until
