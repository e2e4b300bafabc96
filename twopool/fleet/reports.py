"""What a worker tells an operator who asks about it."""

from dataclasses import dataclass, field
from typing import Literal

from twopool.observe.report import Series

QUESTION = "report"
MOST_LISTED = 20  # groups or keys of one route


@dataclass(frozen=True)
class RouteReport:
    """One worker's part in one route. `slots` and `busy` are by pool, and times are seconds."""

    slots: dict[str, int]
    busy: dict[str, int]
    longest_run: float | None = None
    serving: list[str] = field(default_factory=list)  # pools that consume, or mean not to for now
    paused: list[str] = field(default_factory=list)  # pools, by an operator
    awaits_redis: bool = False  # it cannot tell which messages are cancelled
    owner: Literal["owner", "standby"] | None = None  # None if it has no owner to stand by for
    breaker_open: bool = False
    open_groups: list[str] = field(default_factory=list)  # those whose breakers are open
    noisy_groups: list[str] = field(default_factory=list)
    blocked_keys: dict[str, float] = field(default_factory=dict)  # and for how long
    # Those three name only the first few.
    open_group_count: int = 0
    noisy_group_count: int = 0
    blocked_key_count: int = 0


@dataclass(frozen=True)
class WorkerReport:
    id: str
    host: str
    pid: int
    version: str
    started: int  # Unix milliseconds
    routes: dict[str, RouteReport]
    series: Series = field(default_factory=dict)  # its metrics, if they were asked for
