"""Reading RabbitMQ's management API, which shows what AMQP cannot. Every call blocks."""

import base64
import json
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, Self
from urllib.parse import quote

from yarl import URL

from twopool.broker import tls
from twopool.config import Settings, vhost
from twopool.config.urls import parse_url
from twopool.errors import Unavailable

Record = dict[str, Any]

CONNECT_SECONDS = 3
ANSWER_SECONDS = 60
# Beside any other AMQP port, the usual management port may well belong to another broker.
_USUAL = {("amqp", 5672): ("http", 15672), ("amqps", 5671): ("https", 15671)}


class NoManagement(Unavailable):
    """The management API is unknown, cannot be reached, or refused."""


@dataclass(frozen=True)
class Management:
    """One vhost, as the API's own JSON."""

    addresses: tuple[URL, ...] = field(repr=False)
    vhost: str

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """At TWOPOOL_MANAGEMENT_URL, or else beside the broker. The login defaults to AMQP's."""
        broker = settings.urls[0]
        if not settings.management_url:
            return cls(tuple(filter(None, map(_beside, settings.urls))), vhost(broker))
        url = parse_url(settings.management_url.get_secret_value(), "the management URL", "http")
        if not url.user:
            url = url.with_user(broker.user).with_password(broker.password)
        return cls((url,), vhost(broker))

    def exchanges(self) -> list[Record]:
        return self._list("exchanges")

    def queues(self) -> list[Record]:
        return self._list("queues")

    def queue_totals(self) -> list[Record]:
        """Each queue's policy and counts, asked of the broker itself and not of its statistics."""
        return self._list("queues", "?disable_stats=true&enable_queue_totals=true")

    def bindings(self) -> list[Record]:
        return self._list("bindings")

    def policies(self) -> list[Record]:
        return self._list("policies")

    def operator_policies(self) -> list[Record]:
        return self._list("operator-policies")

    def queue(self, name: str) -> Record | None:
        """Its counts are sampled every few seconds, and absent until the first sample."""
        record: Record | None = self._get("queues", self.vhost, name)
        return record

    def _list(self, kind: str, query: str = "") -> list[Record]:
        records = self._get(kind, self.vhost, query=query)
        if not isinstance(records, list):
            raise NoManagement(f"the management API lists no {kind} for vhost {self.vhost}")
        return records

    def _get(self, *path: str, query: str = "") -> Any:
        problem = "the management API's address is not known; set TWOPOOL_MANAGEMENT_URL"
        for url in self.addresses:
            try:
                return _fetch(url, "/".join(quote(part, safe="") for part in path) + query)
            except (OSError, HTTPException, ValueError) as error:
                api = f"the management API at {url.host}:{url.port}"
                problem = tls.refusal(api, error) or f"{api} is of no use: {error}"
        raise NoManagement(problem)


def _beside(broker: URL) -> URL | None:
    for (scheme, port), (web_scheme, web_port) in _USUAL.items():
        if broker.scheme == scheme and broker.port in (None, port):
            url = broker.with_scheme(web_scheme).with_port(web_port)
            return url.with_path("/", keep_query=True)
    return None


def _fetch(url: URL, path: str) -> Any:
    """None stands for "not found"."""
    login = base64.b64encode(f"{url.user or 'guest'}:{url.password or 'guest'}".encode())
    with closing(_connect(url)) as http:
        http.sock.settimeout(ANSWER_SECONDS)
        root = url.raw_path.rstrip("/").removesuffix("/api")
        http.request("GET", f"{root}/api/{path}", headers={"Authorization": b"Basic " + login})
        response = http.getresponse()
        if response.status == 200:
            return json.load(response)
    if response.status == 404:
        return None
    if response.status in (401, 403):
        raise HTTPException("it refused the login, or the user lacks the `management` tag")
    raise HTTPException(f"it answered with status {response.status}")


def _connect(url: URL) -> HTTPConnection:
    host = str(url.raw_host)
    http = HTTPConnection(host, url.port, timeout=CONNECT_SECONDS)
    if url.scheme == "https":
        context = tls.verifying_context(url)
        http = HTTPSConnection(host, url.port, timeout=CONNECT_SECONDS, context=context)
    http.connect()
    return http
