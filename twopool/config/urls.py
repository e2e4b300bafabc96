"""Addresses. They hold passwords, so no error here quotes one."""

import re

from yarl import URL

from twopool.errors import ConfigError

_HOST = re.compile(r"[\w.:%-]+")
_BETWEEN_URLS = re.compile(r"(?<![,;\s])[,;\s]++(?=\w++://)")


def parse_urls(text: str) -> tuple[URL, ...]:
    """A broker's URL, or a cluster's, separated by commas, semicolons or spaces."""
    parts = _BETWEEN_URLS.split(text.strip().rstrip(",;"))
    urls = tuple(parse_url(part, "the broker's URL", "amqp") for part in parts)
    if len({(url.scheme, vhost(url)) for url in urls}) > 1:
        raise ConfigError("a cluster's URLs should all have the same scheme and vhost")
    return urls


def parse_url(text: str, what: str, scheme: str) -> URL:
    """One URL, with `scheme` or its TLS form."""
    login = text.partition("://")[2].rpartition("@")[0]
    if re.search(r"[/\\?#\[\]]", login):  # part of the password would be taken for the host
        raise ConfigError(
            f"{what} has one of /\\?#[] before its last @; percent-encode the user and password "
            "(/ is %2F, ? is %3F, # is %23, @ is %40, % is %25)"
        )
    try:
        url = URL(text.strip())
        if url.scheme in (scheme, f"{scheme}s") and _HOST.fullmatch(url.host or ""):
            return url
    except ValueError:
        pass
    form = f"{scheme}[s]://USER:PASSWORD@HOST:PORT"
    raise ConfigError(f"{what} should look like {form}{_hint(text.strip(), scheme)}")


def _hint(text: str, scheme: str) -> str:
    if text.startswith(("'", '"')):
        return ", with no quotes around it"
    if text.startswith(("pyamqp", "librabbitmq")):
        return ": only Celery knows the scheme that it has"
    if scheme == "amqp" and re.search("[,;]", text.rpartition("@")[2]):
        return "; for a cluster, give a whole URL for each node"
    return ""


def vhost(url: URL) -> str:
    return url.path[1:] or "/"


def describe(url: URL) -> str:
    """Where a URL leads, without its credentials."""
    port = url.port or (5671 if url.scheme == "amqps" else 5672)
    return f"{url.host_subcomponent}:{port} (vhost {vhost(url)})"
