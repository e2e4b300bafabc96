"""What is wrong with a namespace, in plain words, with the worst first."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import Literal, NamedTuple

from twopool.clock import Clock
from twopool.config import format_duration
from twopool.fleet.pauses import PauseRecord
from twopool.observe.histogram import SECONDS
from twopool.operate.history import History, Point
from twopool.operate.notices import describe_pause
from twopool.operate.status import Status
from twopool.topology.drift import Drift

SLOW_WAIT = 2  # seconds past what the route means to wait, for the median fresh message
FAILING_SHARE = 0.2
FEWEST_FAILURES = 1.0  # a second

Topic = Literal["route", "parked", "waiting", "drift", "workers"]


class Level(IntEnum):
    STOPPED = 0  # work is not being done
    DEGRADED = 1
    NOTICE = 2


class Problem(NamedTuple):
    level: Level
    text: str
    route: str | None = None
    topic: Topic = "route"  # where to learn more
    pause: PauseRecord | None = None


def find_problems(status: Status, history: History, drift: Drift | None) -> list[Problem]:
    problems, now = [], Clock().unix_ms()
    for warning in status.warnings:
        route = warning.route if warning.route in status.routes else None
        topic: Topic = "route" if route else "drift" if "declare" in warning else "workers"
        problems.append(Problem(Level.STOPPED, warning, route, topic))
    for pause in status.pauses:
        text = describe_pause(pause, now)
        problems.append(Problem(Level.DEGRADED, text, pause.route, pause=pause))
    for route in status.routes:
        problems += _of_route(route, history.latest(route), history.holds[route])
    if drift and (changes := drift.changes()):
        text = f"the broker differs from the configuration in {len(changes):,} place(s)"
        problems.append(Problem(Level.DEGRADED, text, None, "drift"))
    return sorted(problems, key=lambda problem: problem.level)


def _of_route(route: str, now: Point, hold: float) -> Iterator[Problem]:
    # A wait is known only to its bucket, so the whole bucket must be too slow.
    if now.median_wait > next((end for end in SECONDS if end >= hold + SLOW_WAIT), math.inf):
        text = f"fresh messages of route {route} wait {format_duration(now.median_wait)} to start"
        yield Problem(Level.DEGRADED, f"{text}, and {now.primary:,.0f} are queued", route)
    failures = now.retried + now.parks
    if failures >= max(FEWEST_FAILURES, FAILING_SHARE * (failures + now.succeeded)):
        text = f"{failures / (failures + now.succeeded):.0%} of the runs of route {route} fail"
        yield Problem(Level.DEGRADED, text, route, "waiting" if now.retried else "parked")
    if now.parked > 0:
        count = "1 parked message" if now.parked == 1 else f"{now.parked:,.0f} parked messages"
        yield Problem(Level.NOTICE, f"route {route} has {count}", route, "parked")
