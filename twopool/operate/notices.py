"""The lines of `status` about pauses, and about what the workers report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Self

from twopool.config import format_duration
from twopool.fleet.pauses import PauseRecord
from twopool.fleet.reports import RouteReport, WorkerReport

MOST_NAMED = 5

_Parts = list[tuple[str, RouteReport]]  # each worker's name, and its part in one route


class Notice(str):
    """A line of text, and the route that it is about."""

    route: str | None

    def __new__(cls, text: str, route: str | None = None) -> Self:
        notice = super().__new__(cls, text)
        notice.route = route
        return notice


def describe_pause(pause: PauseRecord, now_ms: int) -> str:
    ago = format_duration(max(now_ms - pause.since, 0) // 1000)
    end = "until it is resumed"
    if pause.until is not None:
        end = f"for another {format_duration(-((now_ms - pause.until) // 1000))}"
    return f"{pause} is paused {end} (by {pause.by}, {ago} ago)"


def worker_name(worker: WorkerReport) -> str:
    return f"{worker.host}:{worker.pid}"


def warnings_from(workers: list[WorkerReport]) -> Iterator[Notice]:
    for route, parts in _by_route(workers).items():
        if names := [name for name, part in parts if part.breaker_open]:
            where = f"on {len(names)} of {len(parts)} worker(s): {some(names)}"
            yield Notice(f"the breaker of route {route} is open {where}", route)
        if groups := sorted({group for _, part in parts for group in part.open_groups}):
            named = some(groups, max(part.open_group_count for _, part in parts))
            yield Notice(f"route {route} has open breakers for groups: {named}", route)
        if names := [name for name, part in parts if part.awaits_redis]:
            text = "cannot reach Redis for its cancels, so its secondary pool waits"
            yield Notice(f"route {route} {text} on {some(names)}: see the log there", route)
        if all(part.owner == "standby" for _, part in parts):
            yield Notice(f"route {route} has no owner: {len(parts)} worker(s) stand by", route)


def notes_from(workers: list[WorkerReport]) -> Iterator[Notice]:
    for route, parts in _by_route(workers).items():
        if owners := [name for name, part in parts if part.owner == "owner"]:
            standby = sum(part.owner == "standby" for _, part in parts)
            yield Notice(f"route {route} is owned by {some(owners)}; {standby} stand by", route)
        if groups := sorted({group for _, part in parts for group in part.noisy_groups}):
            named = some(groups, max(part.noisy_group_count for _, part in parts))
            yield Notice(f"route {route} has noisy groups: {named}", route)
        if blocked := {key: age for _, part in parts for key, age in part.blocked_keys.items()}:
            longest = sorted(blocked, key=blocked.__getitem__, reverse=True)
            keys = (f"{key} for {format_duration(round(blocked[key]))}" for key in longest)
            named = some(keys, max(part.blocked_key_count for _, part in parts))
            yield Notice(f"route {route} has blocked keys: {named}", route)


def some(names: Iterable[str], total: int = 0) -> str:
    """The first few, of at least `total`."""
    every = list(names)
    shown = every[:MOST_NAMED]
    rest = max(total, len(every)) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def _by_route(workers: list[WorkerReport]) -> dict[str, _Parts]:
    parts = defaultdict(list)
    for worker in workers:
        for route, part in worker.routes.items():
            parts[route].append((worker_name(worker), part))
    return parts
