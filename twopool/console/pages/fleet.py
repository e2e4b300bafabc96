"""Workers, schedules, and drift from the configuration."""

from datetime import UTC, datetime
from typing import NamedTuple

from starlette.responses import Response

from twopool.console.visit import Visit, serve
from twopool.fleet.reports import WorkerReport
from twopool.schedules.times import upcoming

TIMES_SHOWN = 3
SHARED_SECONDS = 2  # a survey that ended so lately is as good as a new one


class WorkerRow(NamedTuple):
    """A worker's report, summed over its routes."""

    report: WorkerReport
    slots: dict[str, tuple[int, int]]  # by pool: how many are busy, and how many there are
    longest: tuple[float, str] | None  # seconds, and the route
    owned: list[str]
    broken: list[str]


def _row(report: WorkerReport) -> WorkerRow:
    parts = report.routes.items()
    slots = {
        pool: (
            sum(part.busy.get(pool, 0) for _, part in parts),
            sum(part.slots.get(pool, 0) for _, part in parts),
        )
        for pool in ("primary", "secondary")
    }
    return WorkerRow(
        report,
        slots,
        max(((part.longest_run, name) for name, part in parts if part.longest_run), default=None),
        [name for name, part in parts if part.owner == "owner"],
        [name for name, part in parts if part.breaker_open or part.open_groups],
    )


async def workers(visit: Visit) -> Response:
    status = visit.state.monitor.status
    return visit.page("workers.html", workers=list(map(_row, status.workers if status else [])))


async def schedules(visit: Visit) -> Response:
    now, every = datetime.now(UTC), visit.state.config.schedules.items()
    rows = [(name, schedule, upcoming(schedule, now, TIMES_SHOWN)) for name, schedule in every]
    return visit.page("schedules.html", schedules=rows)


async def drift(visit: Visit) -> Response:
    job = visit.state.monitor.survey(float("inf") if visit.is_refresh else SHARED_SECONDS)
    await job.wait()
    return visit.page("drift.html", job=job, changes=job.result.changes() if job.result else [])


ROUTES = [serve("GET", f"/{page.__name__}", page) for page in (workers, schedules, drift)]
