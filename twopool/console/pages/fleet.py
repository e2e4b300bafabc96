"""Workers, schedules, and drift from the configuration."""

from datetime import UTC, datetime

from starlette.responses import Response

from twopool.console.visit import Visit, serve
from twopool.operate.summaries import summarise_worker
from twopool.schedules.times import upcoming

TIMES_SHOWN = 3
SHARED_SECONDS = 2  # a survey that ended so lately is as good as a new one


async def workers(visit: Visit) -> Response:
    status = visit.state.monitor.status
    reports = status.workers if status else []
    return visit.page("workers.html", workers=list(map(summarise_worker, reports)))


async def schedules(visit: Visit) -> Response:
    now, every = datetime.now(UTC), visit.state.config.schedules.items()
    rows = [(name, schedule, upcoming(schedule, now, TIMES_SHOWN)) for name, schedule in every]
    return visit.page("schedules.html", schedules=rows)


async def drift(visit: Visit) -> Response:
    job = visit.state.monitor.survey(float("inf") if visit.is_refresh else SHARED_SECONDS)
    await job.wait()
    return visit.page("drift.html", job=job, changes=job.result.changes() if job.result else [])


ROUTES = [serve("GET", f"/{page.__name__}", page) for page in (workers, schedules, drift)]
