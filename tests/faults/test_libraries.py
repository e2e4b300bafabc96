"""The libraries that applications really use work from handler processes."""

import gzip
import json
import os
import signal
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from tests.support import eventually

SUBJECT = "from tests.faults.subject import app\n"
ONCE = "retry = { attempts = 1 }"


@pytest.fixture
def start(rig, write):
    """Start a worker on the usual subject, whose module first runs this code."""

    def start(code, routes="[routes.work]"):
        write("library.py", SUBJECT + textwrap.dedent(code))
        rig.configure(routes)
        return rig.worker(app="library:app")

    return start


def read(name):
    return Path(name).read_text() if Path(name).exists() else ""


BATCHED_SPANS = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    def line(span):
        facts = span.attributes
        return f"{facts['twopool.route']}/{facts['twopool.pool']}/{facts.get('error.type')}\\n"

    provider = TracerProvider()
    exporter = ConsoleSpanExporter(out=open("spans", "a"), formatter=line)
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=3_600_000))
    trace.set_tracer_provider(provider)
"""


@pytest.mark.parametrize(
    ("route", "settings", "misdeed"),
    [
        ("work", "", {"gate": "never"}),
        ("work", "", {"do": "backtrack"}),
        ("plain", "", {"do": "hang"}),
        ("plain", "executor = 'process'", {"do": "hang"}),
    ],
    ids=["cancelled", "killed", "retired", "own process"],
)
def test_batched_spans_come_from_every_process_and_from_a_run_that_timed_out(
    rig, start, route, settings, misdeed
):
    worker = start(BATCHED_SPANS, f"[routes.{route}]\ntimeout = '1s'\n{ONCE}\n{settings}")
    for key, orders in ((route, {}), (f"{route}.secondary", {}), (route, misdeed)):
        rig.send(key, **orders)
        rig.settle()
    assert worker.stop() == 0
    spans = ("primary/None", "primary/TimeoutError", "secondary/None")
    assert sorted(read("spans").split()) == [f"{route}/{span}" for span in spans]


@pytest.fixture
def sentry():
    """A stand-in for Sentry's server: its DSN, and all the text that it was sent."""
    received = []

    class Request(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            is_packed = self.headers["Content-Encoding"] == "gzip"
            received.append((gzip.decompress(body) if is_packed else body).decode())
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://key@127.0.0.1:{server.server_port}/1", lambda: "".join(received)
        server.shutdown()


def test_sentry_hears_from_handlers_and_from_the_main_process(rig, start, sentry):
    dsn, received = sentry
    code = f"""
        import logging, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        logs = LoggingIntegration(event_level=logging.ERROR)
        sentry_sdk.init({dsn!r}, integrations=[logs], auto_enabling_integrations=False)
    """
    worker = start(code, f"[routes.work]\n{ONCE}")
    rig.send(do="crash")
    eventually(lambda: "exited with status 70" in received())
    rig.send(fail=1)
    rig.settle()
    assert worker.stop() == 0
    assert json.dumps("as ordered") in received()


def test_no_handler_process_inherits_what_a_log_handler_opens_later(rig, start):
    code = """
        import logging, os

        class Lazy(logging.Handler):
            file = None

            def emit(self, record):
                self.file = self.file or open(f"log-{os.getpid()}", "w")
                print(record.getMessage(), file=self.file, flush=True)

        logging.basicConfig(handlers=[Lazy()], level="INFO")
    """
    start(code)
    eventually(lambda: any("ready" in file.read_text() for file in Path().glob("log-*")))
    os.kill(rig.idle_process(), signal.SIGKILL)
    opened = psutil.Process(rig.prove_working().pid).open_files()
    assert not [file for file in opened if Path(file.path).name.startswith("log-")]


@pytest.mark.parametrize(
    "handler",
    [
        "file",
        "QueueHandler(q := SimpleQueue()); (l := QueueListener(q, file)).start(); register(l.stop)",
    ],
    ids=["file", "queue"],
)
def test_the_applications_log_handlers_get_the_records_of_every_process(rig, start, handler):
    code = f"""
        import logging
        from atexit import register
        from logging.handlers import QueueHandler, QueueListener
        from queue import SimpleQueue
        file = logging.FileHandler("own.log")
        handler = {handler}
        logging.basicConfig(handlers=[handler], level="INFO")
    """
    worker = start(code)
    rig.send(fail=9)
    rig.settle()
    assert worker.stop() == 0
    assert read("own.log").count("Traceback") == 2  # one from each pool
    assert all(text in read("own.log") for text in ("ready: work", "parked a message", "stopping"))
    assert worker.output == ""


def test_a_log_filter_that_raises_costs_no_run(rig, ledger, start):
    start("import logging; logging.getLogger('twopool.worker').addFilter(lambda _: 1 / 0)")
    id = rig.send(fail=2)
    rig.settle()
    assert (ledger.attempts(id), ledger.successes(id)) == ([1, 2, 3], 1)


def test_a_port_that_the_import_listens_on_is_refused_with_the_way_out(rig, write, free_port):
    serve = f"import prometheus_client as p; p.start_http_server({free_port}, '127.0.0.1')"
    write("serving.py", SUBJECT + serve)
    rig.configure()
    refused = rig.start(app="serving:app")
    assert refused.wait() == 2
    assert "pass --http in place of start_http_server" in refused.output
    rig.worker("--processes", 0, app="serving:app")
    rig.prove_working()


def test_a_pool_of_processes_that_the_import_makes_works_and_ends(rig, write):
    code = """
        import multiprocessing
        from twopool import App
        app, pool = App(), multiprocessing.get_context("fork").Pool(1)
        app.handler("work")(lambda message: print("the pool says", pool.apply(abs, [-7])))
    """
    write("pooled.py", code)
    rig.configure()
    worker = rig.worker(app="pooled:app")
    rig.send()
    worker.wait_for("the pool says 7")
    assert worker.stop() == 0


def test_crashes_leave_no_descriptor_or_process_behind(rig, start):
    worker = start("", f"[routes.work]\nexecutor = 'process'\n{ONCE}")
    main = psutil.Process(worker.pid)

    def crash(times):
        rig.send_all([{"do": "crash"}] * times)
        rig.settle()

    def held():
        crash(1)  # it takes an idle process with it
        return main.num_fds(), len(main.children(recursive=True))

    before = held()
    crash(20)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
