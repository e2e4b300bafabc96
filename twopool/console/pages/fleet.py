"""Workers, schedules, and drift from the configuration."""

from starlette.responses import Response

from twopool.console.visit import Visit, serve

SHARED_SECONDS = 2  # a survey that ended so lately is as good as a new one


async def drift(visit: Visit) -> Response:
    job = visit.state.monitor.survey(float("inf") if visit.is_refresh else SHARED_SECONDS)
    await job.wait()
    return visit.page("drift.html", job=job, changes=job.result.changes() if job.result else [])


ROUTES = [serve("GET", "/drift", drift)]
