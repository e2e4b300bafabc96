"""The worked topology in topology/notifications, and the demo that runs it."""

import re
import time
from http import HTTPStatus

import pytest

from scripts.outage.provider import UNKNOWN_RECIPIENT, running_provider
from tests.support import eventually
from tests.support.commands import ROOT, wait_until_ended

PRIMARY, PARKED = "notifications.send.primary", "notifications.send.parked"


@pytest.fixture
def provider(client, spawn):
    with running_provider() as provider:
        folder = ROOT / "topology" / "notifications"
        spawn("run", "handlers:app", cwd=folder, env={"PROVIDER_URL": provider.url})
        eventually(lambda: client.exists(PRIMARY) and client.consumers(PRIMARY))
        yield provider


@pytest.fixture
def notify(client):
    def notify(message_id, channel, to="someone", **properties):
        body = {"channel": channel, "to": to, "text": "hello"}
        client.publish("notifications", "send", body, message_id=message_id, **properties)

    return notify


def calls(provider, message_id, status):
    return [c for c in provider.calls if (c.message_id, c.status) == (message_id, status)]


def test_a_code_goes_out_during_an_outage_and_the_receipt_after_it(provider, notify):
    provider.answers["email"] = HTTPStatus.SERVICE_UNAVAILABLE
    notify("receipt", "email")
    eventually(lambda: calls(provider, "receipt", HTTPStatus.SERVICE_UNAVAILABLE))
    notify("code", "sms")
    [code] = eventually(lambda: calls(provider, "code", HTTPStatus.OK))
    provider.answers["email"] = HTTPStatus.OK
    [receipt] = eventually(lambda: calls(provider, "receipt", HTTPStatus.OK))

    assert (code.pool, code.attempt) == ("primary", 1)
    assert receipt.pool == "secondary"
    assert receipt.attempt > 1


def test_throttled_and_scheduled_sends_wait_without_spending_an_attempt(provider, notify):
    provider.answers["sms"] = HTTPStatus.TOO_MANY_REQUESTS
    due = int(time.time()) + 2
    notify("reminder", "email", headers={"twopool-due": due * 1000})
    notify("code", "sms")
    eventually(lambda: calls(provider, "code", HTTPStatus.TOO_MANY_REQUESTS))
    provider.answers["sms"] = HTTPStatus.OK
    [code] = eventually(lambda: calls(provider, "code", HTTPStatus.OK))
    [reminder] = eventually(lambda: calls(provider, "reminder", HTTPStatus.OK))

    assert (code.pool, code.attempt) == ("secondary", 1)
    assert reminder.attempt == 1
    assert reminder.started >= due


def test_what_can_never_be_sent_is_parked_at_once(provider, notify, client):
    notify("refused", "email", to=UNKNOWN_RECIPIENT)
    notify("invalid", "pigeon")
    eventually(lambda: client.count(PARKED) == 2)

    assert [call.message_id for call in provider.calls] == ["refused"]


def test_the_demo_accounts_for_every_message_and_leaves_nothing_running(spawn, free_port):
    elsewhere = {"TWOPOOL_URL": f"amqp://127.0.0.1:{free_port}/"}  # which it must not use
    demo = spawn("--outage", "2", program=ROOT / "scripts" / "demo", env=elsewhere)
    demo.wait_for("E-mail is down")
    started = demo.descendants

    assert demo.wait(150) == 0
    sent, delivered, parked, missing = re.search(r"^all +(.*)", demo.output, re.M)[1].split()
    assert int(sent.replace(",", "")) == int(delivered.replace(",", "")) + 1 > 200
    assert (parked, missing) == ("1", "0")
    assert re.search(r"Login codes waited [\d.]+ ms", demo.output)
    assert "\x1b" not in demo.output
    assert started
    wait_until_ended(started)
