"""The overview, and one route."""

import time
from itertools import accumulate
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from twopool.config import Schedule
from twopool.console import charts
from twopool.console.formats import settings_of
from twopool.console.visit import Visit, serve
from twopool.errors import ConfigError
from twopool.operate.history import ALL, Point
from twopool.operate.problems import Problem
from twopool.operate.summaries import summarise_route
from twopool.operate.waiting.ladder import Waiting

TREND = 30  # readings in a route's small charts
FEW_ROUTES = 12  # with more, those that have a problem come first
RETRIES_SHOWN = 12
# Opening a page counts a small ladder once, so that each route's share has a start.
SMALL_LADDER, RECOUNT_SECONDS = 20_000, 300


class Flow(NamedTuple):
    """One route's picture."""

    name: str
    now: Point
    waits: list[float]
    depths: list[float]  # of the secondary queue
    problems: list[Problem]


def _flows(visit: Visit, names: list[str]) -> list[Flow]:
    history, flows = visit.state.history, {}
    for name in names:
        points = history.last(TREND, name)
        waits, depths = [p.median_wait for p in points], [p.secondary for p in points]
        flows[name] = Flow(name, history.latest(name), waits, depths, [])
    for problem in visit.state.monitor.problems:
        if problem.route in flows:
            flows[problem.route].problems.append(problem)
    return list(flows.values())


def _live_page(visit: Visit, template: str, charted: str, **values: object) -> Response:
    state, span = visit.state, visit.query.get("span", "5m")
    if span not in charts.SPANS:
        raise ConfigError(f"span={span[:80]}: choose from {', '.join(charts.SPANS)}")
    shares, status = state.history.shares, state.monitor.status
    is_worth_a_look = status and not shares.is_exact and status.ladder <= SMALL_LADDER
    if is_worth_a_look and not visit.is_refresh and state.looks.age(Waiting) > RECOUNT_SECONDS:
        state.looks.take(Waiting, None)
    columns = charts.columns(state.history, charted, charts.SPANS[span], time.time())
    chart = {"columns": columns, "span": span, "spans": charts.SPANS}
    return visit.page(template, 200, shares=shares, **chart, **values)


async def overview(visit: Visit) -> Response:
    wanted = visit.query.get("q", "").strip().lower()
    flows = _flows(visit, [name for name in visit.state.config.routes if wanted in name.lower()])
    if len(flows) > FEW_ROUTES:
        flows.sort(key=lambda flow: min((each.level for each in flow.problems), default=9))
    return _live_page(visit, "overview.html", ALL, flows=flows)


async def route(visit: Visit) -> Response:
    name, status = visit.request.path_params["name"], visit.state.monitor.status
    try:
        settings = visit.state.config.route(name)
    except ConfigError as fault:
        raise HTTPException(404, str(fault)) from None
    return _live_page(
        visit,
        "route.html",
        name,
        flow=_flows(visit, [name])[0],
        route=settings,
        settings=sorted(settings_of(settings), key=lambda setting: not setting[2]),
        retries=_retries(settings.retry),
        fleet=summarise_route(status.workers if status else [], name),
    )


def _retries(schedule: Schedule) -> list[tuple[int, float, float]]:
    """Each of the first retries: its attempt, its delay, and the time since the first failure."""
    attempts = range(2, min(schedule.attempts, RETRIES_SHOWN + 1) + 1)
    delays = [schedule.delay(attempt - 1) for attempt in attempts]
    return list(zip(attempts, delays, accumulate(delays), strict=True))


async def pulse(visit: Visit) -> Response:
    """The frame alone, for a page whose content does not change."""
    return visit.page("frame.html")


ROUTES = [
    serve("GET", "/", overview),
    serve("GET", "/routes/{name}", route),
    serve("GET", "/pulse", pulse),
]
