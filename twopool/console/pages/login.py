"""Signing in with the token or the password, and signing out."""

from urllib.parse import quote, urlencode

from starlette.responses import Response

from twopool.console.visit import Visit, serve


async def admit(visit: Visit) -> str | Response:
    """The user's name, or a step of signing in. The form posts to the page that was asked for."""
    sessions, request = visit.state.sessions, visit.request
    assert sessions is not None
    secret = visit.query.get("token")
    if user := sessions.user(request):
        return user if secret is None else _onward(visit)
    if request.method == "POST":
        secret = (await visit.form()).get("secret")
    if secret is not None and sessions.sign_in(request, secret, response := _onward(visit)):
        return response
    return visit.page(
        "login.html",
        status=401,
        target=_address(visit) if request.method == "GET" or secret else "/",
        was_wrong=secret is not None,
        has_password=sessions.has_password,
    )


def _address(visit: Visit) -> str:
    """Without the token, which must not stay in the address bar. `//` would lead to a host."""
    query = urlencode({key: value for key, value in visit.query.items() if key != "token"})
    return "/" + quote(visit.path.lstrip("/")) + (query and f"?{query}")


def _onward(visit: Visit) -> Response:
    return visit.redirect(_address(visit))


async def sign_out(visit: Visit) -> Response:
    if sessions := visit.state.sessions:
        sessions.sign_out(visit.request)
    return visit.redirect("/")


ROUTES = [serve("POST", "/sign-out", sign_out)]
