"""Logs, hooks and the HTTP port of a worker inside an application."""

import asyncio
import json
import logging
import threading
from contextlib import nullcontext

import pytest

from tests.support import eventually, soon
from tests.support.embedded import QUICK, running, shop
from tests.support.probes import Probe
from twopool import ConfigError, Message, Park, Retry
from twopool.executors import hooks
from twopool.observe import report

pytestmark = pytest.mark.usefixtures("url")

TOML = 'namespace = "shop"\n[routes.emails]\nretry = { attempts = 2, first = "125ms" }'
FAILING = """
from twopool import App, Retry
app = App()

@app.handler("emails")
async def send(message):
    raise Retry(after=0) if message.attempt == 1 else ValueError("no such mailbox")
"""


def logged(caplog, level):
    return [r for r in caplog.records if r.name.startswith("twopool") and r.levelno == level]


async def test_an_embedded_worker_serves_until_it_stops_even_when_blocked(free_port, monkeypatch):
    monkeypatch.setattr(report, "STALLED_AFTER", 0.2)
    app, probe, verdicts = shop(emails={}), Probe(free_port), []

    @app.handler("emails")
    async def send(message):
        if message.data == "block":
            verdicts.append(eventually(lambda: "blocked" in probe.get("/healthz")[1]))

    worker = asyncio.create_task(app.run(http=free_port))
    await soon(lambda: probe.ready)
    async with app:
        await app.publish_many("emails", ["same"] * 10 + ["block"])
    await soon(lambda: verdicts and probe.live)
    assert probe.sum("runs_total") == 11
    assert 0 < probe.sum("repeated_runs_total") <= 9
    assert "python_info" in probe.get("/metrics")[1]
    assert probe.get("/other")[0] == 404
    worker.cancel()
    await asyncio.wait([worker])
    assert probe.get("/healthz")[0] is None


@pytest.mark.parametrize("http", ["", "nine", "localhost", "0", "70000", "a b:80", "::1:80"])
async def test_a_bad_address_is_refused(http):
    with pytest.raises(ConfigError, match="write PORT or HOST:PORT"):
        await shop(emails={}).run(http=http)


async def test_a_repeated_error_is_logged_once_and_then_counted(client, caplog):
    app = shop(emails={"retry": QUICK})

    @app.handler("emails")
    async def send(message):
        raise Retry if message.attempt == 1 else ValueError(f"mailbox {message.message_id}")

    async with running(app):
        await app.publish_many("emails", ["private"] * 50)
        await soon(lambda: client.count("shop.emails.parked") == 50)

    (error,) = logged(caplog, logging.ERROR)
    assert (error.route, error.pool, error.attempt) == ("emails", "secondary", 2)
    assert str(error.exc_info[1]) == f"mailbox {error.message_id}"
    warnings = logged(caplog, logging.WARNING)
    parks, (errors, more_parks) = warnings[-22:-2], sorted(warnings[-2:], key=lambda r: r.message)
    assert {(park.reason, park.attempt) for park in parks} == {("exhausted", 3)}
    assert errors.message.startswith("emails failed 99 more times: ValueError at ")
    assert more_parks.count == 30
    assert "private" not in caplog.text


async def test_hooks_hear_of_each_parked_message_and_cannot_do_harm(client, caplog, monkeypatch):
    monkeypatch.setattr(hooks, "TIMEOUT", 1)
    app, heard, threads = shop(lifespan=nullcontext("db"), emails={"retry": QUICK}), [], []

    @app.handler("emails")
    async def send(message: Message[str]):
        if message.data != "fine":
            raise Park("no such user") if message.data == "park" else OSError("down")

    @app.on_park
    async def broken(parked):
        if parked.reason == "invalid":
            await asyncio.Event().wait()
        raise SystemExit if parked.reason == "rejected" else asyncio.CancelledError

    @app.on_park
    async def alarm(parked):
        message = parked.message
        heard.append((parked.reason, parked.route, parked.attempts, message.body, message.state))

    app.on_park(lambda parked: threads.append(threading.current_thread()))

    async with running(app):
        await app.publish_many("emails", ["fine", "park", "fail", 7])
        await soon(lambda: len(threads) == 3)

    assert sorted(heard) == [
        ("exhausted", "emails", 3, b'"fail"', "db"),
        ("invalid", "emails", 1, b"7", "db"),
        ("rejected", "emails", 1, b'"park"', "db"),
    ]
    assert threading.current_thread() not in threads
    assert client.count("shop.emails.parked") == 3
    faults = {r.exc_info[0] for r in logged(caplog, logging.ERROR) if "on_park" in r.message}
    assert faults == {TimeoutError, SystemExit, asyncio.CancelledError}


async def test_a_slow_hook_holds_up_no_parking_and_its_backlog_is_bounded(client, monkeypatch):
    monkeypatch.setattr(hooks, "MOST_WAITING", 5)
    app, heard, go = shop(emails={}), [], asyncio.Event()

    @app.handler("emails")
    async def send(message):
        raise Park

    @app.on_park
    async def alarm(parked):
        await go.wait()
        heard.append(parked)

    async with running(app, grace=60) as worker:
        await app.publish_many("emails", range(30))
        await soon(lambda: worker.pools[0].meter.parked.total() == 30)
        asyncio.get_running_loop().call_later(0.3, go.set)  # a stop waits for the hook
    assert len(heard) == 5


@pytest.fixture
def fail_once(write, spawn, client):
    """Run a worker, after this preamble, until it has parked a message. Returns its output."""

    def run(*options, preamble=""):
        write("twopool.toml", TOML)
        write("handlers.py", preamble + FAILING)
        worker = spawn("run", "handlers:app", *options)
        eventually(lambda: not worker.alive or "ready" in worker.output)
        client.publish("shop", "emails", "private", message_id="m\n1")
        worker.wait_for("parked a message")
        assert worker.stop() == 0
        assert "private" not in worker.output
        return worker.output

    return run


def test_every_line_of_a_json_log_is_json(fail_once):
    output = fail_once("--log-format", "json", "--log-level", "debug", "--processes", 1)
    entries = [json.loads(line) for line in output.splitlines()]
    about = [entry for entry in entries if entry.get("message_id") == "m\n1"]
    assert [(entry["level"], entry["pool"], entry["attempt"]) for entry in about] == [
        ("DEBUG", "primary", 1),
        ("ERROR", "secondary", 2),
        ("WARNING", "secondary", 2),
    ]
    assert about[1]["exception"].endswith("ValueError: no such mailbox")


def test_an_applications_own_logging_is_left_alone(fail_once):
    preamble = "import logging; logging.basicConfig(level='INFO', format='mine: %(message)s')"
    lines = fail_once(preamble=preamble).splitlines()
    assert [line for line in lines if "emails failed" in line] == ["mine: emails failed"]


def test_a_handlers_error_reaches_sentry_and_a_retry_does_not(fail_once, tmp_path):
    preamble = """
import json, logging, sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

class Capture(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("events", "a") as file:
                print(json.dumps(event), file=file)

sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=Capture,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
    auto_enabling_integrations=False,
)
"""
    fail_once(preamble=preamble)
    (line,) = (tmp_path / "events").read_text().splitlines()
    event = json.loads(line)
    assert event["exception"]["values"][-1]["value"] == "no such mailbox"
    assert (event["extra"]["route"], event["extra"]["message_id"]) == ("emails", "m\n1")
    assert "private" not in line


def test_nothing_optional_is_imported_unless_it_is_used(fail_once):
    check = "print('loaded:', {'opentelemetry', 'prometheus_client'} & set(sys.modules))"
    assert "loaded: set()" in fail_once(
        preamble=f"import atexit, sys; atexit.register(lambda: {check})"
    )
