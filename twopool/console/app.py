"""The ASGI application: every request passes its checks, and then goes to a page."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from twopool.config import Config, load_config, load_settings
from twopool.console import access
from twopool.console.access import Authorize, Sessions, Sites
from twopool.console.pages import actions, analyze, fleet, login, messages, pauses, routes
from twopool.console.state import State
from twopool.console.visit import Visit
from twopool.errors import ConfigError, TwopoolError

STATIC = Path(__file__).with_name("static")


class Console:
    """The web console, as an ASGI application that can be mounted under any prefix.

    `authorize(request)` may be plain or async. It returns the user's name, None to refuse, or a
    response such as a redirect to a login page. Without it, give a `token` or a `password`.
    `hosts` are the names by which people reach the console, besides localhost and IP addresses.
    """

    def __init__(
        self,
        config: Config | str | Path | None = None,
        *,
        url: str | None = None,
        authorize: Authorize | None = None,
        token: str | None = None,
        password: str | None = None,
        hosts: Iterable[str] = (),
        read_only: bool = False,
    ) -> None:
        if (authorize is None) == (token is None and password is None):
            raise ConfigError("the console needs a login: give authorize, or a token or password")
        self._authorize = authorize
        self._sites = Sites(hosts)
        self._state = State(
            load_settings(url=url),
            config if isinstance(config, Config) else load_config(config),
            None if authorize else Sessions(token, password),
            read_only,
        )
        pages = (routes, pauses, messages, actions, fleet, analyze, login)
        self._pages = Starlette(
            routes=[
                *(route for module in pages for route in module.ROUTES),
                Mount("/static", StaticFiles(directory=STATIC)),
            ],
            exception_handlers={HTTPException: _refusal, TwopoolError: _refusal},
            lifespan=lambda _: self.running(),
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """For the lifespan of an application that mounts the console.

        Charts then begin at start-up, and an action that a shutdown cuts short ends in order.
        """
        self._state.monitor.start()
        try:
            yield
        finally:
            await self._state.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._pages(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(access.HEADERS)
                headers["Cache-Control"] = "no-cache" if is_asset else "no-store"
            await send(message)

        scope = dict(scope)
        scope["twopool"] = visit = Visit(Request(scope, receive), self._state)
        is_asset = visit.path.startswith("/static/")
        try:
            self._sites.check(visit.request)
            answer = None if is_asset else await self._admit(visit)
        except HTTPException as refusal:
            answer = await _refusal(visit.request, refusal)
        return await (answer or self._pages)(scope, receive, send_with_headers)

    async def _admit(self, visit: Visit) -> Response | None:
        """None lets the request through."""
        if self._authorize:
            verdict = await access.ask(self._authorize, visit.request)
        else:
            verdict = await login.admit(visit)
        if isinstance(verdict, Response):
            return verdict
        visit.user = verdict
        self._state.monitor.watch()
        return None


async def _refusal(request: Request, error: Exception) -> Response:
    visit: Visit = request.scope["twopool"]
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail
    else:
        status, text = 400 if isinstance(error, ConfigError) else 503, str(error)
    if request.method == "POST":
        access.log.warning("refused %r from %s: %r", visit.path[:80], visit.who, text)
    return visit.page("error.html", status=status, code=status, text=text)
