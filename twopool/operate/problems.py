"""What is wrong with a namespace, in plain words, with the worst first."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Literal, NamedTuple

from twopool.config import format_duration
from twopool.operate.history import History, Point
from twopool.operate.status import Status
from twopool.topology.drift import Drift

SLOW_WAIT = 1.0  # seconds, for the median fresh message
FAILING_SHARE = 0.2
FEWEST_FAILURES = 1.0  # a second


class Level(IntEnum):
    STOPPED = 0  # work is not being done
    DEGRADED = 1
    NOTICE = 2


class Problem(NamedTuple):
    level: Level
    text: str
    route: str | None = None
    topic: Literal["route", "parked", "waiting", "drift", "workers"] = "route"


def find_problems(status: Status, history: History, drift: Drift | None) -> list[Problem]:
    problems = [Problem(Level.STOPPED, warning, None, "drift") for warning in status.warnings]
    for route in status.routes:
        problems += _of_route(route, history.latest(route))
    if drift and (changes := drift.changes()):
        text = f"The broker differs from the configuration in {len(changes):,} place(s)."
        problems.append(Problem(Level.DEGRADED, text, None, "drift"))
    return sorted(problems, key=lambda problem: problem.level)


def _of_route(route: str, now: Point) -> Iterator[Problem]:
    if now.median_wait >= SLOW_WAIT:
        text = f"Fresh messages of {route} wait {format_duration(now.median_wait)} to start"
        yield Problem(Level.DEGRADED, f"{text}, and {now.primary:,.0f} are queued.", route)
    failures = now.retried + now.parks
    if failures >= max(FEWEST_FAILURES, FAILING_SHARE * (failures + now.succeeded)):
        text = f"{failures / (failures + now.succeeded):.0%} of the runs of {route} fail."
        yield Problem(Level.DEGRADED, text, route, "waiting" if now.retried else "parked")
    if now.parked > 0:
        count = "1 message" if now.parked == 1 else f"{now.parked:,.0f} messages"
        yield Problem(Level.NOTICE, f"{route} has parked {count}.", route, "parked")
