"""Redundant work: running `analyze` on a route, and its report."""

import asyncio
import math

from starlette.exceptions import HTTPException
from starlette.responses import Response

from twopool.analyze.advice import LARGEST_COST, Question
from twopool.analyze.capture import Subject, capture
from twopool.analyze.options import duration_up_to, key_sources
from twopool.analyze.profile import arrivals
from twopool.analyze.report import Report
from twopool.config import Kind, format_duration, parse_duration
from twopool.console.actions import Action, Done
from twopool.console.formats import plural
from twopool.console.jobs import Job
from twopool.console.pages.actions import begin
from twopool.console.visit import Visit, serve
from twopool.errors import ConfigError

LONGEST_LISTEN = 900
STEPS = 90


async def form(visit: Visit) -> Response:
    state = visit.state
    name = visit.query.get("route") or next(iter(state.config.routes))
    state.config.route(name)
    measured = state.history.latest(name).run_time
    cost = format_duration(max(measured, 0.001)) if math.isfinite(measured) else ""
    return _form(visit, {"route": name, "cost": cost})


def _form(visit: Visit, given: dict[str, str], mistake: str | None = None) -> Response:
    started = [each for each in visit.state.actions.started if each.stop]
    values = {"given": {"for": "30s", "max_delay": "1s"} | given, "mistake": mistake}
    return visit.page("analyze.html", 400 if mistake else 200, started=started, **values)


async def start(visit: Visit) -> Response:
    state, given = visit.state, await visit.form()
    try:
        route = state.config.route(name := given.get("route", ""))
        if (kind := given.get("kind", route.kind)) not in tuple(Kind):
            raise ConfigError(f"a message means one of: {', '.join(Kind)}")
        cost = duration_up_to("one run", given.get("cost", ""), LARGEST_COST)
        delay = parse_duration(given.get("max_delay", "1s"))
        question = Question(Kind(kind), cost, "batch" in given, delay)
        seconds = duration_up_to("listen for", given.get("for", ""), LONGEST_LISTEN)
        by = key_sources("key", tuple(given.get("by", "").replace(",", " ").split()))
        subject = Subject.route(state.config, name, question.kind, by)
    except ConfigError as fault:
        return _form(visit, given, str(fault))
    stop = asyncio.Event()

    async def work(_: Action, job: Job[Done]) -> Done:
        trace = await capture(state.settings, subject, seconds, job, stop)
        report = await asyncio.to_thread(Report.of, trace, question, job)
        heard = plural(report.profile.messages, "message")
        return Done(f"{heard}, {report.profile.duplicate_share:.0%} duplicates.", report=report)

    scope = f"as {question.kind}s, for {format_duration(seconds)}"
    return await begin(visit, Action(f"Analyze {name}", scope, "/analyze", work, stop=stop))


async def show(visit: Visit) -> Response:
    job = visit.state.actions.find(visit.request.path_params["id"]).job
    if not (job and job.result and (report := job.result.report)):
        raise HTTPException(404, "That report is no longer kept. Analyze the route again.")
    return visit.page("report.html", report=report, job=job, rates=arrivals(report.trace, STEPS))


ROUTES = [
    serve("GET", "/analyze", form),
    serve("POST", "/analyze", start),
    serve("GET", "/analyze/{id}", show),
]
