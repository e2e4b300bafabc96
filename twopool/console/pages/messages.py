"""Parked and waiting messages: their groups, their pages, and one of them in full."""

import math
from functools import partial
from typing import Any

from starlette.responses import Response

from twopool.console import bodies
from twopool.console.filters import Filters
from twopool.console.looks import Look
from twopool.console.pages.offers import OFFERS, offer
from twopool.console.visit import Visit, serve
from twopool.errors import ConfigError
from twopool.operate.messages.base import Messages
from twopool.operate.messages.snapshot import Snapshot
from twopool.operate.messages.summary import Row, Summary
from twopool.operate.parked.queue import Parked
from twopool.operate.waiting.ladder import Waiting

BY = ("route", "error", "group")
ROWS, MESSAGES = 12, 25  # on a page
RECOUNT_SECONDS = 30  # an action is not offered on an older count


async def listing(kind: type[Messages], visit: Visit) -> Response:
    filters = Filters(visit.query, visit.state.aliases)
    try:
        selection, by = filters.selection, filters.by(BY)
        first_row = (filters.number("rows") - 1) * ROWS
        start = (filters.number("page") - 1) * MESSAGES
        look, filters = await _look(kind, visit)
    except ConfigError as fault:
        return _page("messages.html", kind, visit, filters, None, status=400, mistake=str(fault))
    if not (look and look.job.result):
        return _page("messages.html", kind, visit, filters, look)

    def read(snapshot: Snapshot) -> tuple[Summary, list[dict[str, Any]]]:
        return look.summary(snapshot, selection, by), [
            {"facts": each.facts, "ref": each.ref, "preview": bodies.preview(each)}
            for each in snapshot.page(selection, start, MESSAGES).messages
        ]

    summary, messages = await look.read(read)
    rows = summary.rows[first_row : first_row + ROWS]
    return _page(
        "messages.html",
        kind,
        visit,
        filters,
        look,
        summary=summary,
        fields=[field for field in by if by == (field,) or _tells(visit, field, summary.rows)],
        rows=[(row, filters.narrowed(row.values)) for row in rows],
        messages=messages,
        start=start,
        sizes={"rows": ROWS, "page": MESSAGES},
    )


def _tells(visit: Visit, field: str, rows: list[Row]) -> bool:
    if field == "route":
        return "route" not in visit.query and len(visit.state.config.routes) > 1
    return field != "group" or any(row.values[field] is not None for row in rows)


async def one(kind: type[Messages], visit: Visit) -> Response:
    look, filters = await _look(kind, visit)
    if "ref" not in filters.query:
        return visit.redirect(f"/{kind.KIND}{filters.link()}")
    found: dict[str, Any] = {}
    if look and look.job.result:
        selection = filters.selection

        def read(snapshot: Snapshot) -> dict[str, Any]:
            for each in snapshot.page(selection, size=1).messages:
                return {"about": each.about(), "facts": each.facts, "body": bodies.shown(each)}
            return {}

        found = await look.read(read)
    return _page("message.html", kind, visit, filters, look, found=found)


async def confirm(kind: type[Messages], visit: Visit) -> Response:
    """It says how many the action will touch, and starts nothing."""
    if (verb := visit.query.get("do", "")) not in OFFERS[kind]:
        raise ConfigError(f"{kind.KIND} messages can take one of: {', '.join(OFFERS[kind])}")
    look, filters = await _look(kind, visit, math.inf if "ref" in visit.query else RECOUNT_SECONDS)
    values: dict[str, Any] = {"verb": verb}
    if look and look.job.result:
        selection, by = filters.selection, ("route", "reason")
        summary = await look.read(lambda snapshot: look.summary(snapshot, selection, by))
        values |= {"summary": summary, "action": offer(visit, kind, verb, filters, summary)}
    return _page("confirm.html", kind, visit, filters, look, **values)


async def _look(
    kind: type[Messages], visit: Visit, oldest: float = math.inf
) -> tuple[Look | None, Filters]:
    """The look that the address names, or a new one. Reloading the page asks for a new one too."""
    state, query = visit.state, visit.query
    if route := query.get("route"):
        state.config.route(route)
    look = state.looks.find(kind, route, query.get("look"))
    is_reload = "max-age=0" in visit.request.headers.get("cache-control", "")
    if not visit.is_refresh and (look is None or is_reload or look.job.error or look.age > oldest):
        look = state.looks.take(kind, route)
    if look:
        await look.job.wait()
        query = query | {"look": look.id}
    return None if look and look.is_dropped else look, Filters(query, state.aliases)


def _page(
    template: str,
    kind: type[Messages],
    visit: Visit,
    filters: Filters,
    look: Look | None,
    **values: Any,
) -> Response:
    shared: dict[str, Any] = {"kind": kind.KIND, "reasons": kind.REASONS, "offers": OFFERS[kind]}
    shared["mistake"] = None
    return visit.page(template, filters=filters, look=look, **shared | values)


ROUTES = [
    serve("GET", f"/{kind.KIND}{path}", partial(page, kind))
    for kind in (Parked, Waiting)
    for path, page in (("", listing), ("/message", one), ("/confirm", confirm))
]
