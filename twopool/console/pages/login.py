"""Signing in with the token or the password, and signing out."""

from urllib.parse import quote, urlencode

from starlette.responses import Response

from twopool.console.visit import Visit, serve


async def admit(visit: Visit) -> str | Response:
    """The user's name, or a step of signing in."""
    sessions, request = visit.state.sessions, visit.request
    assert sessions is not None
    secret, onward = None, "/"
    if request.method == "GET":
        secret, onward = visit.query.get("token"), _without_token(visit)
    elif visit.path == "/sign-in":
        form = await visit.form()
        secret, onward = form.get("secret", ""), form.get("onward", "/")
    response = visit.redirect("/" + onward.lstrip("/\\"))  # two slashes would lead to another host
    if user := sessions.user(request):
        return user if secret is None else response
    if secret is not None and sessions.sign_in(request, secret, response):
        return response
    values = {"onward": onward, "was_wrong": secret is not None}
    return visit.page("login.html", 401, has_password=sessions.has_password, **values)


def _without_token(visit: Visit) -> str:
    query = urlencode({key: value for key, value in visit.query.items() if key != "token"})
    return "/" if visit.path == "/sign-in" else quote(visit.path) + (query and f"?{query}")


async def sign_out(visit: Visit) -> Response:
    if sessions := visit.state.sessions:
        sessions.sign_out(visit.request)
    return visit.redirect("/")


ROUTES = [serve("POST", "/sign-out", sign_out)]
