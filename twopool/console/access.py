"""Who may see a page, and from where a request may come."""

import inspect
import ipaddress
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from yarl import URL

from twopool.console.recent import Recent
from twopool.errors import ConfigError

log = logging.getLogger("twopool.console")

Verdict = str | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]

SHORTEST_TOKEN, SHORTEST_PASSWORD = 16, 8
MOST_SESSIONS = 1000
MOST_GUESSES = 10  # wrong passwords in a minute, from everyone together

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with "no-referrer", forms would send no Origin
    "X-Content-Type-Options": "nosniff",
}


class Sites:
    """The names that the console answers to. Any other may be a stranger's, pointed at us."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._names = set()
        for host in [hosts] if isinstance(hosts, str) else hosts:
            if not (name := _host_name(host)) or "*" in host:
                raise ConfigError(f"{host[:80]!r}: write a host's name, such as ops.example.com")
            self._names.add(name)

    def check(self, request: Request) -> None:
        host = request.headers.get("host", "")
        name = _host_name(host)
        if name not in self._names and name != "localhost" and not _is_address(name):
            raise HTTPException(
                400,
                f"This console does not answer to the name {host[:80]}. Allow it with "
                "--allow-host, or with hosts=[...] where the console is mounted.",
            )
        if request.method in ("GET", "HEAD"):
            is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
            if is_foreign and request.headers.get("sec-fetch-dest") != "document":
                raise HTTPException(403, "Another site may link to the console, and no more.")
        elif not self._is_own(request, host):
            raise HTTPException(403, "That request did not come from the console's own pages.")

    def _is_own(self, request: Request, host: str) -> bool:
        """Behind a proxy that rewrites Host, only the browser knows that the origin is ours."""
        origin = request.headers.get("origin", "").partition("://")[2]
        site = request.headers.get("sec-fetch-site")
        if site == "same-origin" and _host_name(origin) in self._names:
            return True
        return site in (None, "same-origin") and origin.lower() == host.lower()


class Sessions:
    """The console's own login. A token may be given in an address; a password only in a form."""

    def __init__(self, token: str | None, password: str | None) -> None:
        for name, secret, least in (
            ("token", token, SHORTEST_TOKEN),
            ("password", password, SHORTEST_PASSWORD),
        ):
            if secret is not None and len(secret) < least:
                raise ConfigError(f"the console's {name} should have at least {least} characters")
        self._token, self._password = token, password
        self._open: Recent[str, str] = Recent(MOST_SESSIONS)
        self._guesses: deque[float] = deque(maxlen=MOST_GUESSES)

    @property
    def has_password(self) -> bool:
        return self._password is not None

    def user(self, request: Request) -> str | None:
        return self._open.get(request.cookies.get(_cookie(request), ""))

    def sign_in(self, request: Request, secret: str, response: Response) -> bool:
        if _matches(secret, self._token):
            means = "token"
        elif request.method == "POST" and self._is_password(secret):
            means = "password"
        else:
            log.warning("refused a sign-in from %s", address_of(request))
            return False
        log.info("signed in from %s with the %s", address_of(request), means)
        session = secrets.token_urlsafe(32)
        self._open.put(session, f"{means} holder")
        response.set_cookie(
            _cookie(request),
            session,
            path=request.scope.get("root_path") or "/",
            secure=request.url.scheme == "https",
            httponly=True,
        )
        return True

    def sign_out(self, request: Request) -> None:
        self._open.drop(request.cookies.get(_cookie(request), ""))

    def _is_password(self, secret: str) -> bool:
        guesses, now = self._guesses, time.monotonic()
        if self.has_password and len(guesses) == MOST_GUESSES and now - guesses[0] < 60:
            raise HTTPException(429, "There were too many wrong passwords. Try again in a minute.")
        if not (is_right := _matches(secret, self._password)):
            guesses.append(now)
        return is_right


async def ask(authorize: Authorize, request: Request) -> str | Response:
    """The user's name, or the application's own answer. A plain function may block."""
    verdict = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if isinstance(verdict, str | Response) and verdict:
        return verdict
    if verdict:  # such as an anonymous user's object, which must not pass for a yes
        raise TypeError(f"authorize returned a {type(verdict).__name__}: return a name, or None")
    raise HTTPException(403, "You are not signed in, or may not use the console.")


def address_of(request: Request) -> str:
    return request.client.host if request.client else "an unknown address"


def _cookie(request: Request) -> str:
    """Browsers share cookies among a host's ports, and each port may have a console."""
    return f"twopool-console-{request.url.port or 0}"


def _matches(given: str, secret: str | None) -> bool:
    return secret is not None and secrets.compare_digest(ascii(given), ascii(secret))


def _host_name(host: str) -> str:
    try:
        url = URL(f"//{host}")
        return (url.raw_host or "") if url.raw_path in ("", "/") and not url.raw_user else ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
