"""One request, with what every page needs: its address, its user, and a way to answer."""

import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from twopool.config import describe
from twopool.console import formats
from twopool.console.access import address_of
from twopool.console.state import State

LARGEST_FORM = 64 << 10

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=formats.as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update({name: getattr(formats, name) for name in formats.FILTERS})


class Visit:
    def __init__(self, request: Request, state: State) -> None:
        self.request, self.state = request, state
        self.user: str | None = None
        root = request.scope.get("root_path", "")
        self.base = quote(root.rstrip("/"))
        self.path: str = request.scope["path"].removeprefix(root.rstrip("/")) or "/"

    @property
    def who(self) -> str:
        return f"{self.user or 'a stranger'} at {address_of(self.request)}"

    @cached_property
    def query(self) -> dict[str, str]:
        return {key: value for key, value in self.request.query_params.items() if value}

    @property
    def is_refresh(self) -> bool:
        """An open page is asking by itself. That must never read a queue."""
        return "twopool-refresh" in self.request.headers

    @property
    def _section(self) -> str:
        """The entry of the menu that a page belongs to. The frame alone is told its page's."""
        path = self.query.get("of", "") if self.path == "/pulse" else self.path
        first = path.lstrip("/").partition("/")[0]
        return "/" if first == "routes" else f"/{first}"

    async def form(self) -> dict[str, str]:
        body = b""
        async for chunk in self.request.stream():
            if len(body := body + chunk) > LARGEST_FORM:
                raise HTTPException(413, f"A form may have at most {LARGEST_FORM >> 10} KiB.")
        return dict(parse_qsl(body.decode(errors="replace")))

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        """Someone who has not signed in is told nothing about the namespace."""
        state = self.state
        frame: dict[str, Any] = {"base": self.base, "path": self.path, "user": self.user}
        frame["now"] = time.time()
        if self.user:
            frame |= {
                "query": self.query,
                "here": f"{quote(self.path)}?{urlencode(self.query)}",
                "section": self._section,
                "config": state.config,
                "broker": describe(state.settings.urls[0]),
                "aliases": state.aliases,
                "monitor": state.monitor,
                "totals": state.history.latest(),
                "read_only": state.actions.read_only,
                "can_sign_out": state.sessions is not None,
            }
        return HTMLResponse(_TEMPLATES.get_template(template).render(frame | values), status)

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self.base + path, 303)


Page = Callable[[Visit], Awaitable[Response]]


def serve(method: str, path: str, page: Page) -> Route:
    async def endpoint(request: Request) -> Response:
        visit: Visit = request.scope["twopool"]
        visit.request = request  # this one has the path's parameters
        return await page(visit)

    return Route(path, endpoint, methods=[method])
