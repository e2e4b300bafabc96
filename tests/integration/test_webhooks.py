"""The worked topology in topology/webhooks."""

import json
from collections import defaultdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support import eventually
from tests.support.commands import ROOT

EVENTS = ["placed", "paid", "shipped"]
PRIMARY = "webhooks.deliver.primary"


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answers.get((body["customer"], body["event"]), HTTPStatus.OK)
        self.server.calls[status, body["customer"], body["order"]].append(body["event"])
        self.send_response(status)
        self.end_headers()


@pytest.fixture
def endpoints(client, spawn):
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.answers, server.calls = {}, defaultdict(list)
        Thread(target=server.serve_forever, daemon=True).start()
        env = {"ENDPOINT": f"http://127.0.0.1:{server.server_port}/{{customer}}"}
        spawn("run", "handlers:app", cwd=ROOT / "topology" / "webhooks", env=env)
        eventually(lambda: client.exists(PRIMARY) and client.consumers(PRIMARY))
        yield server
        server.shutdown()


def test_an_order_waits_for_its_failed_event_and_no_other_does(endpoints, client):
    endpoints.answers["flaky", "paid"] = HTTPStatus.SERVICE_UNAVAILABLE
    endpoints.answers["gone", "paid"] = HTTPStatus.GONE
    for event in EVENTS:
        for customer in ("flaky", "gone", "well"):
            client.publish(
                "webhooks", "deliver", {"customer": customer, "order": 1, "event": event}
            )

    def delivered(customer):
        return endpoints.calls[HTTPStatus.OK, customer, 1]

    eventually(lambda: len(endpoints.calls[HTTPStatus.SERVICE_UNAVAILABLE, "flaky", 1]) > 1)
    eventually(lambda: delivered("well") == EVENTS and delivered("gone") == ["placed", "shipped"])
    assert delivered("flaky") == ["placed"]
    endpoints.answers.clear()
    eventually(lambda: delivered("flaky") == EVENTS)
    assert client.count("webhooks.deliver.parked") == 1
