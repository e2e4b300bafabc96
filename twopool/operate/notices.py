"""The lines of `status` about pauses, and about what the workers report."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from twopool.config import format_duration
from twopool.fleet.pauses import PauseRecord
from twopool.operate.summaries import RouteSummary

MOST_NAMED = 5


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


def warnings_from(routes: Mapping[str, RouteSummary]) -> Iterator[Notice]:
    for route, summary in routes.items():
        if names := summary.open_breakers:
            where = f"on {len(names)} of {summary.workers} worker(s): {some(names)}"
            yield Notice(f"the breaker of route {route} is open {where}", route)
        if summary.open_groups:
            named = some(summary.open_groups, summary.open_group_count)
            yield Notice(f"route {route} has open breakers for groups: {named}", route)
        if summary.awaits_redis:
            text = "cannot reach Redis for its cancels, so its secondary pool waits"
            yield Notice(f"route {route} {text}", route)
        if summary.standby == summary.workers:
            yield Notice(f"route {route} has no owner: {summary.standby} worker(s) stand by", route)


def notes_from(routes: Mapping[str, RouteSummary]) -> Iterator[Notice]:
    for route, summary in routes.items():
        if summary.owners:
            text = f"is owned by {some(summary.owners)}; {summary.standby} stand by"
            yield Notice(f"route {route} {text}", route)
        if summary.noisy_groups:
            named = some(summary.noisy_groups, summary.noisy_group_count)
            yield Notice(f"route {route} has noisy groups: {named}", route)
        if summary.blocked_keys:
            keys = (f"{key} for {format_duration(round(age))}" for key, age in summary.blocked_keys)
            named = some(keys, summary.blocked_key_count)
            yield Notice(f"route {route} has blocked keys: {named}", route)


def some(names: Iterable[str], total: int = 0) -> str:
    """The first few, of at least `total`."""
    every = list(names)
    shown = every[:MOST_NAMED]
    rest = max(total, len(every)) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
