"""Handler processes: how they start, are replaced, report and end."""

import itertools
import os
import re
import signal
import socket
import subprocess
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.faults.rig import open_gate
from tests.support import eventually
from tests.support.commands import ROOT, TWOPOOL, wait_until_ended
from tests.support.probes import Probe
from twopool.process_group import process_group

HEAD = "import os, re, signal\nfrom twopool import App\napp = App()\n"
SUBJECT = "from tests.faults.subject import app\n"


@pytest.fixture
def probe(free_port):
    return Probe(free_port)


@pytest.fixture
def team(rig, probe):
    def start(*options, **keywords):
        rig.configure()
        worker = rig.start("--processes", 2, "--http", probe.port, *options, **keywords)
        eventually(lambda: not worker.alive or probe.ready)
        assert probe.sum("processes", pool="primary") == 2
        return worker

    return start


def hold_one(rig):
    id = rig.send(gate="go")
    eventually(lambda: rig.ledger.started([id]))
    return id


def lines(name):
    return Path(name).read_text().split()


def test_the_pools_run_apart_from_a_main_process_that_imports_no_user_code(rig, write):
    write("noted.py", f"import os\nprint(os.getpid(), file=open('imports', 'a'))\n{SUBJECT}")
    rig.configure()
    worker = rig.worker(app="noted:app")
    primary, secondary = (rig.prove_working(key).pid for key in ("work", "work.secondary"))
    (importer,) = lines("imports")
    assert len({worker.pid, int(importer), primary, secondary}) == 4
    assert psutil.Process(secondary).nice() > psutil.Process(primary).nice()


def test_processes_share_the_work_and_multiply_the_slots(rig, ledger, team, probe):
    team()
    ids = rig.send_all([{"gate": "go"}] * 33)
    eventually(lambda: ledger.started(ids[:32]))
    pids = [ledger.runs(id)[0].pid for id in ids[:32]]
    assert [pids.count(pid) for pid in set(pids)] == [16, 16]
    assert not ledger.runs(ids[32])
    assert (probe.sum("slots", pool="primary"), probe.sum("slots", pool="secondary")) == (32, 8)


def test_a_killed_process_is_replaced_with_no_new_import_and_costs_no_attempt(
    rig, ledger, team, probe, write
):
    write("noted.py", f"print('once', file=open('imports', 'a'))\n{SUBJECT}")
    worker = team(app="noted:app")
    id = hold_one(rig)
    os.kill(ledger.runs(id)[0].pid, signal.SIGKILL)
    eventually(lambda: len(ledger.runs(id)) == 2)
    open_gate("go")
    rig.settle()
    assert [(run.attempt, run.pool) for run in ledger.runs(id)] == [(1, "primary")] * 2
    eventually(lambda: probe.sum("restarts_total") == 1 and probe.ready)
    assert lines("imports") == ["once"]
    assert worker.stop() == 0
    assert worker.output.count("died of signal 9") == 1


@pytest.mark.parametrize(
    "resource",
    [
        "import socket; held = socket.socketpair()",
        "import sqlite3; held = sqlite3.connect('data'); held.execute('create table if not exists t (c)')",  # noqa: E501
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "from ctypes import *; c = CDLL(None); c.pthread_create(byref(c_ulong()), None, c.pause, None)",  # noqa: E501
        "import numpy; held = numpy.random.default_rng()",
        "import random; held = random.Random()",
    ],
    ids=["socket", "database", "thread", "native thread", "NumPy's generator", "generator"],
)
def test_what_an_import_opens_or_starts_belongs_to_one_process(rig, write, resource):
    write(
        "own.py", f"import os\n{resource}\nprint(os.getpid(), file=open('imports', 'a'))\n{SUBJECT}"
    )
    rig.configure()
    rig.worker(app="own:app")
    pids = {str(rig.prove_working(key).pid) for key in ("work", "work.secondary")}
    assert len(pids & set(lines("imports"))) == 2
    eventually(lambda: len(lines("imports")) == 4)  # with the template and a spare
    imported = lines("imports")
    os.kill(rig.idle_process(), signal.SIGKILL)
    assert str(rig.prove_working().pid) in set(imported) - pids


LIFESPAN = """
    import asyncio, os
    from contextlib import asynccontextmanager
    from tests.faults.subject import handle
    from twopool import App

    @asynccontextmanager
    async def resources():
        if os.path.exists("broken"):
            raise ConnectionError("no database")
        while os.path.exists("hanging"):
            print("entering", flush=True)
            await asyncio.sleep(600)
        yield
        print("left", file=open("lifespans", "a"))

    app = App(lifespan=resources)
    app.handler("work")(handle)
"""


def test_a_process_that_cannot_start_is_reported_and_tried_ever_less_often(rig, write, probe):
    write("fragile.py", LIFESPAN)
    rig.configure()
    worker = rig.worker("--http", probe.port, app="fragile:app")
    write("broken", "")
    os.kill(rig.idle_process(), signal.SIGKILL)
    waiting = rig.send()
    eventually(lambda: worker.output.count("no database; another process starts") >= 3)
    pauses = [float(pause) for pause in re.findall(r"process starts in (\S+) s", worker.output)]
    assert all(later == 2 * earlier for earlier, later in itertools.pairwise(pauses))
    assert "cannot start" in probe.get("/readyz")[1]
    eventually(lambda: rig.client.count("lab.work.primary") == 1)
    rig.prove_working("work.secondary")

    os.remove("broken")
    eventually(lambda: rig.ledger.handled([waiting]) and probe.ready)
    assert worker.stop() == 0
    assert lines("lifespans") == ["left"] * 2


def test_a_replacement_takes_its_share_of_the_runs_that_came_meanwhile(
    rig, ledger, team, probe, write
):
    write("fragile.py", LIFESPAN)
    worker = team(app="fragile:app")
    write("broken", "")
    os.kill(rig.idle_process(), signal.SIGKILL)
    worker.wait_for("no database")
    ids = rig.send_all([{"gate": "go"}] * 32)
    eventually(lambda: probe.sum("slots_in_use", pool="primary") == 32)
    os.remove("broken")
    eventually(lambda: ledger.started(ids))


def test_a_route_whose_own_processes_cannot_start_hands_its_messages_back(rig, write, probe):
    write("fragile.py", LIFESPAN)
    rig.configure("[routes.work]\nexecutor = 'process'")
    worker = rig.worker("--http", probe.port, app="fragile:app")
    write("broken", "")
    waiting = rig.send()
    worker.wait_for("It leaves its messages to other workers")
    eventually(lambda: rig.client.count("lab.work.primary") == 1)
    assert "cannot start" in probe.get("/readyz")[1]
    os.remove("broken")
    eventually(lambda: rig.ledger.handled([waiting]) and probe.ready)
    assert rig.ledger.attempts(waiting) == [1]


@pytest.fixture
def impatient(write, monkeypatch):
    """The worker's waits of half a minute are cut short."""
    settings = """
        from twopool.executors.processes import executors, process
        executors.START_WAIT, process.ABSENT_FOR = 0, 1
    """
    write("sitecustomize.py", settings)
    monkeypatch.setattr("tests.faults.rig.ROOT", f"{ROOT}:{Path.cwd()}")


@pytest.mark.parametrize("executor", ["shared", "process"])
def test_a_run_that_leaves_its_process_blocked_is_not_held_for_ever(
    rig, ledger, write, impatient, executor
):
    handler = """
        import asyncio, time

        @app.handler("work")
        async def handle(message):
            asyncio.get_running_loop().call_soon(time.sleep, 600)
    """
    write("blocker.py", HEAD + textwrap.dedent(handler))
    rig.configure(f"[routes.work]\nexecutor = '{executor}'\nretry = {{ attempts = 1 }}")
    rig.worker(app="blocker:app")
    id = rig.send()
    rig.settle()
    assert ledger.parked[id].header("twopool-reason") == "crashed"


def test_a_process_that_hangs_as_it_starts_is_given_up_on(rig, write, impatient):
    write("fragile.py", LIFESPAN)
    rig.configure()
    worker = rig.worker(app="fragile:app")
    write("hanging", "")
    os.kill(rig.idle_process(), signal.SIGKILL)
    worker.wait_for("entering")
    os.remove("hanging")
    rig.prove_working()
    worker.wait_for("did not enter its lifespan")


def test_ctrl_c_ends_a_worker_whose_lifespan_hangs(rig, write):
    write("fragile.py", LIFESPAN)
    write("hanging", "")
    rig.configure()
    worker = rig.start(app="fragile:app")
    worker.wait_for("entering")
    everyone = worker.descendants
    os.killpg(worker.pid, signal.SIGINT)
    assert worker.wait() == 0
    assert "Traceback" not in worker.output
    wait_until_ended(everyone)


def test_work_goes_on_without_the_template_and_ends_in_order_without_the_fork_server(rig):
    rig.configure()
    worker = rig.worker()
    template = psutil.Process(rig.prove_working().pid).parent()
    server = template.parent()
    template.kill()
    os.kill(first := rig.idle_process(), signal.SIGKILL)
    second = rig.idle_process()
    assert second != first

    server.kill()
    wait_until_ended([server])
    os.kill(second, signal.SIGKILL)
    assert worker.wait() == 1
    assert worker.output.endswith("the fork server has ended\n")


def test_a_stop_does_not_wait_for_a_process_that_something_else_blocks(rig, write):
    handler = """
        import asyncio, time

        def block():
            print("blocking")
            time.sleep(600)

        @app.handler("work")
        async def handle(message):
            asyncio.get_running_loop().call_later(0.1, block)
    """
    write("blocker.py", HEAD + textwrap.dedent(handler))
    rig.configure()
    worker = rig.worker("--grace", "1h", app="blocker:app")
    rig.send()
    worker.wait_for("blocking")
    assert worker.stop() == 0


def test_a_lifespan_that_fails_at_the_start_ends_the_worker(rig, write):
    write("fragile.py", LIFESPAN)
    write("broken", "")
    rig.configure()
    worker = rig.start(app="fragile:app")
    assert worker.wait() == 1
    assert worker.output.endswith("Error: the lifespan failed: ConnectionError: no database\n")


@pytest.mark.parametrize("processes", ["0", "1"])
def test_a_lifespan_that_fails_at_the_stop_fails_the_worker(rig, write, processes):
    write("fragile.py", LIFESPAN)
    os.mkdir("lifespans")  # where it would write
    rig.configure()
    worker = rig.worker("--processes", processes, app="fragile:app")
    assert worker.stop() == 1
    assert "IsADirectoryError" in worker.output


def test_an_import_that_ends_its_process_is_one_line(spawn, write):
    write("doomed.py", "import os; os._exit(70)")
    status, line = one_line(spawn("run", "doomed:app"))
    assert (status, line) == (1, "Error: the application's import exited with status 70")


@pytest.mark.parametrize("sender", ["terminal", "service manager"])
def test_a_signal_to_many_processes_at_once_counts_as_one(rig, ledger, team, probe, sender):
    worker = team()
    id, everyone = hold_one(rig), worker.descendants
    if sender == "terminal":
        os.killpg(worker.pid, signal.SIGINT)
    else:
        for process in everyone:
            process.terminate()
        worker.signal(signal.SIGTERM)
    worker.wait_for("stopping: running handlers")
    eventually(lambda: probe.sum("consumers") == 0)
    open_gate("go")
    assert worker.wait() == 0
    assert len(ledger.runs(id)) == ledger.successes(id) == 1
    wait_until_ended(everyone)


def test_a_second_signal_ends_all_at_once_and_loses_nothing(rig, ledger, team):
    worker = team("--grace", "1h")
    id, everyone = hold_one(rig), worker.descendants
    worker.signal(signal.SIGINT)
    worker.wait_for("stopping: running handlers")
    eventually(lambda: worker.signal(signal.SIGINT) or not worker.alive)
    assert worker.wait() == 1
    assert "stopping at once" in worker.output
    wait_until_ended(everyone)
    rig.audit()
    assert id in ledger.waiting


def test_no_grace_hands_running_messages_back_and_names_them(rig, ledger):
    rig.configure()
    worker = rig.start("--grace", 0)
    id = rig.send(gate="go", properties={"message_id": "long-one"})
    eventually(lambda: ledger.started([id]))
    assert worker.stop() == 0
    rig.audit()
    assert id in ledger.waiting
    assert re.search("cut short a run .* message_id='long-one'", worker.output)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_run_sees_that_the_worker_is_stopping(rig, write, kind):
    handler = f"""
        @app.handler("work")
        {kind} save(message):
            print("began", message.stopping, flush=True)
            while not message.stopping:
                pass
            print("saved its place", flush=True)
    """
    write("saver.py", HEAD + textwrap.dedent(handler))
    rig.configure()
    worker = rig.worker(app="saver:app")
    rig.send()
    worker.wait_for("began False")
    assert worker.stop() == 0
    assert "saved its place" in worker.output
    assert rig.client.count("lab.work.primary") == 0


def test_a_printed_line_stays_whole_though_python_is_told_not_to_buffer(rig, write, monkeypatch):
    handler = """
        @app.handler("work")
        def say(message):
            print("one", end=" ")
            os.write(2, b"from another process\\n")
            print("line")
    """
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    write("sayer.py", HEAD + textwrap.dedent(handler))
    rig.configure()
    worker = rig.worker(app="sayer:app")
    rig.send()
    worker.wait_for("one line")


def test_signals_pass_on_and_a_killed_worker_leaves_no_orphan(rig, team, write):
    handler = """
        signal.signal(signal.SIGUSR1, lambda *_: open(f"heard-{os.getpid()}", "w").close())

        @app.handler("work")
        def spin(message):
            os.system("sleep 100 & echo $! > grandchild")
            re.match("(a+)+b", "a" * 99)  # it never lets go of the interpreter's lock
    """
    write("spinner.py", HEAD + textwrap.dedent(handler))
    worker = team(app="spinner:app")
    worker.signal(signal.SIGUSR1)
    eventually(lambda: len(list(Path().glob("heard-*"))) == 3)
    rig.send()
    pid = eventually(lambda: Path("grandchild").exists() and Path("grandchild").read_text())
    everyone = [*worker.descendants, psutil.Process(int(pid))]
    worker.kill()
    wait_until_ended(everyone)


def test_the_applications_own_metrics_and_hooks_come_from_every_process(rig, team, probe, write):
    handler = """
        from prometheus_client import Counter, Gauge
        from twopool import Park
        seen, pid = Counter("process_seen", "Runs.", ["pool"]), Gauge("pid", "Who.")
        app.on_park(lambda parked: print("hook heard", parked.reason, parked.message.data["id"], flush=True))

        @app.handler("work")
        async def count(message):
            seen.labels(message.pool).inc()
            pid.set(os.getpid())
            if message.data.get("do"):
                raise Park
    """  # noqa: E501
    write("counting.py", HEAD + textwrap.dedent(handler))
    worker = team(app="counting:app")
    rig.send_all([{}] * 100)
    parked = rig.send("work.secondary", do="park")
    worker.wait_for(f"hook heard rejected {parked}")

    def page():
        return probe.get("/metrics")[1]

    eventually(lambda: 'seen_total{pool="primary"} 100.0' in page())
    eventually(lambda: 'seen_total{pool="secondary"} 1.0' in page())
    (pid,) = re.findall(r'pid{process="secondary-0"} (\S+)', page())
    os.kill(int(float(pid)), signal.SIGKILL)
    eventually(lambda: probe.sum("restarts_total") == 1)
    rig.send("work.secondary")
    eventually(lambda: 'seen_total{pool="secondary"} 2.0' in page())


@pytest.mark.parametrize("processes", [0, 1])
def test_the_log_goes_on_after_a_logging_config_that_disables_it(rig, write, processes):
    write(
        "muted.py", f"{SUBJECT}import logging.config\nlogging.config.dictConfig({{'version': 1}})"
    )
    rig.configure()
    worker = rig.worker("--processes", processes, app="muted:app")
    rig.send(fail=9)
    worker.wait_for("work parked a message")
    assert "ready: work" in worker.output
    assert "RuntimeError: as ordered" in worker.output


@pytest.mark.parametrize("processes", [0, 1])
def test_output_that_nobody_reads_is_dropped_and_counted(rig, write, probe, processes):
    handler = """
        import logging

        @app.handler("work")
        async def chatter(message):
            print("x" * 3000, flush=True)
            logging.warning("y" * 3000)
    """
    write("chatty.py", HEAD + textwrap.dedent(handler))
    rig.configure()
    command = [TWOPOOL, "run", "chatty", "--http", str(probe.port), "--processes", str(processes)]
    with process_group(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as worker:
        rig.send_all([{}] * 2000)
        eventually(lambda: probe.ready and probe.sum("runs_total") == 2000)
        assert probe.sum("dropped_lines_total") > 1000
        worker.terminate()
        assert worker.wait(20) == 0


@pytest.mark.parametrize("processes", [0, 1])
def test_as_the_first_process_it_stops_during_a_slow_import(rig, spawn, write, processes):
    write("slow.py", f"import time\nprint('importing', flush=True)\ntime.sleep(600)\n{SUBJECT}")
    rig.configure()
    outer, first = as_first_process(spawn, "slow:app", "--processes", processes)
    outer.wait_for("importing")
    first.terminate()
    assert outer.wait() == 0


def test_as_the_first_process_it_reaps_orphans(rig, spawn, write):
    handler = """
        @app.handler("work")
        def orphan(message):
            os.system("(sleep 0.1; touch orphaned) &")
    """
    write("parent.py", HEAD + textwrap.dedent(handler))
    rig.configure()
    outer, first = as_first_process(spawn, "parent:app")
    rig.send()
    eventually(Path("orphaned").exists)
    eventually(lambda: len(first.children()) == 1)
    first.terminate()
    assert outer.wait() == 0


def as_first_process(spawn, *arguments):
    flags = ["--user", "--map-root-user", "--pid", "--fork"]
    env = {"PYTHONPATH": str(ROOT)}
    outer = spawn(*flags, TWOPOOL, "run", *arguments, program="unshare", env=env)
    return outer, eventually(psutil.Process(outer.pid).children)[0]


def one_line(process):
    status = process.wait()
    (line,) = process.output.splitlines()
    return status, line


def test_a_configuration_error_is_told_once_and_ends_it(rig, write):
    rig.configure()
    write("empty.py", HEAD)
    status, line = one_line(rig.start("--processes", 2, app="empty:app"))
    assert status == 2
    assert line.startswith("Error: route work has no handler")


def test_a_broker_that_was_never_reached_ends_it(rig, proxy):
    rig.configure()
    proxy.refusing = True
    status, line = one_line(rig.start("--processes", 2, url=proxy.url))
    assert status == 1
    assert line.startswith("Error: cannot reach the broker")


@pytest.mark.parametrize("options", [("--processes", 0), ()], ids=str)
def test_a_port_in_use_is_one_line(rig, free_port, options):
    rig.configure()
    with socket.create_server(("127.0.0.1", free_port)):
        status, line = one_line(rig.start("--http", free_port, *options))
    where = f"port {free_port} of 127.0.0.1"
    assert (status, line) == (1, f"Error: cannot serve HTTP on {where}: Address already in use")
