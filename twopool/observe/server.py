"""`/metrics`, `/healthz` and `/readyz`, from threads, so that a blocked loop still answers."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from twopool.errors import TwopoolError
from twopool.observe.address import Address
from twopool.observe.exposition import CONTENT_TYPE, exposition
from twopool.observe.report import Report


@contextmanager
def serving(
    address: Address, read: Callable[[], Report], more: Callable[[], bytes] = bytes
) -> Iterator[None]:
    try:
        server = _Server(address, read, more)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "no such host"
        where = f"port {address.port} of {address.host}"
        raise TwopoolError(f"cannot serve HTTP on {where}: {cause}") from None
    with server:
        threading.Thread(None, server.serve_forever, "twopool http", [0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(
        self, address: Address, read: Callable[[], Report], more: Callable[[], bytes]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.read = read
        self.more = more
        address.host.encode("idna")  # `bind` would raise a TypeError for a malformed name
        super().__init__(address, _Request)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                page = exposition(self.server.read().series) + self.server.more()
                self._answer(HTTPStatus.OK, page)
            case "/healthz":
                self._judge(self.server.read().stuck)
            case "/readyz":
                self._judge(self.server.read().unready)
            case _:
                self._answer(HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n")

    do_HEAD = do_GET

    def log_message(self, *_: object, **__: object) -> None:
        """Probes come every few seconds."""

    def _judge(self, faults: list[str]) -> None:
        status = HTTPStatus.SERVICE_UNAVAILABLE if faults else HTTPStatus.OK
        self._answer(status, "".join(f"{line}\n" for line in faults or ["ok"]).encode())

    def _answer(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
