"""The workers' reports, summed by worker and by route, for the commands and the console."""

from collections import Counter
from typing import NamedTuple

from twopool.fleet.reports import WorkerReport


class WorkerSummary(NamedTuple):
    """One worker, over its routes. `busy` and `slots` are by pool."""

    report: WorkerReport
    busy: Counter[str]
    slots: Counter[str]
    longest_run: tuple[float, str] | None  # seconds, and the route
    owned: list[str]
    broken: list[str]  # the routes that have an open breaker, their own or a group's


class RouteSummary(NamedTuple):
    """One route, over its workers."""

    workers: int
    serving: set[str]  # pools
    owners: list[str]
    standby: int
    open_breakers: list[str]  # the workers on which it is open
    awaits_redis: bool
    open_groups: list[str]
    noisy_groups: list[str]
    blocked_keys: list[tuple[str, float]]  # the longest blocked first
    # A worker names only a few. Workers may name the same ones, so these are the least there are.
    open_group_count: int
    noisy_group_count: int
    blocked_key_count: int


def worker_name(worker: WorkerReport) -> str:
    return f"{worker.host}:{worker.pid}"


def summarise_worker(worker: WorkerReport) -> WorkerSummary:
    parts = worker.routes.items()
    runs = [(part.longest_run, name) for name, part in parts if part.longest_run is not None]
    return WorkerSummary(
        worker,
        busy=sum((Counter(part.busy) for _, part in parts), Counter()),
        slots=sum((Counter(part.slots) for _, part in parts), Counter()),
        longest_run=max(runs, default=None),
        owned=[name for name, part in parts if part.owner == "owner"],
        broken=[name for name, part in parts if part.breaker_open or part.open_groups],
    )


def summarise_route(workers: list[WorkerReport], route: str) -> RouteSummary:
    named = [(worker_name(each), each.routes[route]) for each in workers if route in each.routes]
    parts = [part for _, part in named]
    blocked = {key: seconds for part in parts for key, seconds in part.blocked_keys.items()}
    return RouteSummary(
        workers=len(parts),
        serving={pool for part in parts for pool in part.serving},
        owners=[name for name, part in named if part.owner == "owner"],
        standby=sum(part.owner == "standby" for part in parts),
        open_breakers=[name for name, part in named if part.breaker_open],
        awaits_redis=any(part.awaits_redis for part in parts),
        open_groups=sorted({group for part in parts for group in part.open_groups}),
        noisy_groups=sorted({group for part in parts for group in part.noisy_groups}),
        blocked_keys=sorted(blocked.items(), key=lambda pair: -pair[1]),
        open_group_count=max((part.open_group_count for part in parts), default=0),
        noisy_group_count=max((part.noisy_group_count for part in parts), default=0),
        blocked_key_count=max((part.blocked_key_count for part in parts), default=0),
    )


def summarise_routes(workers: list[WorkerReport]) -> dict[str, RouteSummary]:
    """Those that any of them reports."""
    routes = dict.fromkeys(route for worker in workers for route in worker.routes)
    return {route: summarise_route(workers, route) for route in routes}
