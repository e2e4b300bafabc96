"""A stand-in for the notification provider. It keeps a record of every call."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from twopool.devbroker.processes import LOOPBACK

UNKNOWN_RECIPIENT = "nobody@example.invalid"
SUCCESS_SECONDS = 0.003
FAILURE_SECONDS = 0.02


@dataclass(frozen=True)
class Call:
    message_id: str
    status: HTTPStatus
    pool: str
    attempt: int
    started: float


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Api)
        self.url = f"http://{LOOPBACK}:{self.server_port}/send"
        self.answers = {"sms": HTTPStatus.OK, "email": HTTPStatus.OK}
        self.calls: list[Call] = []


class _Api(BaseHTTPRequestHandler):
    server: Provider

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answers[request["channel"]]
        if request["to"] == UNKNOWN_RECIPIENT:
            status = HTTPStatus.UNPROCESSABLE_ENTITY
        time.sleep(SUCCESS_SECONDS if status is HTTPStatus.OK else FAILURE_SECONDS)
        self.server.calls.append(Call(self.headers["Idempotency-Key"], status, **request["tags"]))
        self.send_response_only(status)
        self.end_headers()


@contextmanager
def running_provider() -> Iterator[Provider]:
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, args=[0.05]).start()
        try:
            yield provider
        finally:
            provider.shutdown()
