"""Addresses. They hold passwords, so no error here quotes one."""

import re

from yarl import URL

from twopool.errors import ConfigError

_HOST = re.compile(r"[\w.:%-]+")


def parse_urls(text: str) -> tuple[URL, ...]:
    """A broker's URL, or a cluster's, separated by commas."""
    parts = re.split(r",\s*(?=amqps?://)", text.strip(), flags=re.IGNORECASE)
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
    raise ConfigError(f"{what} should look like {scheme}[s]://USER:PASSWORD@HOST:PORT")


def vhost(url: URL) -> str:
    return url.path[1:] or "/"


def describe(url: URL) -> str:
    """Where a URL leads, without its credentials."""
    port = url.port or (5671 if url.scheme == "amqps" else 5672)
    return f"{url.host_subcomponent}:{port} (vhost {vhost(url)})"
