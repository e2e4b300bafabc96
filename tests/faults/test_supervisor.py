import itertools
import os
import re
import signal
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from tests.faults.rig import open_gate
from tests.support import eventually
from tests.support.probes import Probe
from twopool.observe import report
from twopool.runtime.child import Child

HEAD = "import os, re, signal\nfrom twopool import App\napp = App()\n"


@pytest.fixture
def probe(free_port):
    return Probe(free_port)


@pytest.fixture
def team(rig, probe):
    def start(*options, **keywords):
        rig.configure()
        supervisor = rig.start("--processes", 2, "--http", probe.port, *options, **keywords)
        eventually(lambda: not supervisor.alive or probe.ready)
        assert probe.sum("processes") == 2
        return supervisor

    return start


def family(supervisor):
    return psutil.Process(supervisor.pid).children(recursive=True)


def workers(supervisor):
    return [process for process in family(supervisor) if "run" in process.cmdline()]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def hold_one(rig):
    id = rig.send(gate="go")
    eventually(lambda: rig.ledger.started([id]))
    return id


def test_dead_workers_are_replaced_and_counters_never_go_back(rig, team, probe):
    supervisor = team()
    rig.send_all([{}] * 100)
    eventually(lambda: probe.sum("runs_total") == 100)
    for worker in workers(supervisor):
        worker.kill()

    def is_whole_again():
        assert probe.sum("runs_total") >= 100
        assert probe.live
        return probe.sum("restarts_total") == 2 and probe.ready

    eventually(is_whole_again)
    rig.prove_working()
    eventually(lambda: probe.sum("runs_total") >= 101)
    assert (probe.sum("processes"), probe.sum("slots", pool="primary")) == (2, 32)
    assert supervisor.output.count("died of signal 9") == 2
    assert supervisor.stop() == 0


def test_the_pause_before_a_restart_doubles(spawn, write):
    write("doomed.py", "import os; os._exit(70)")
    supervisor = spawn("run", "doomed:app", "--processes", 1)
    eventually(lambda: supervisor.output.count("exited with status 70") >= 3)
    pauses = [float(pause) for pause in re.findall(r"starts in (\S+) s", supervisor.output)]
    assert all(later == 2 * earlier for earlier, later in itertools.pairwise(pauses))


@pytest.mark.parametrize("sender", ["terminal", "service manager"])
def test_a_signal_to_many_processes_at_once_counts_as_one(rig, ledger, team, probe, sender):
    supervisor = team()
    id, everyone = hold_one(rig), family(supervisor)
    if sender == "terminal":
        os.killpg(supervisor.pid, signal.SIGINT)
    else:
        for process in everyone:
            process.terminate()
        supervisor.signal(signal.SIGTERM)
    eventually(lambda: supervisor.output.count("stopping: running handlers") == 2)
    eventually(lambda: probe.sum("consumers") == 0)
    open_gate("go")
    assert supervisor.wait() == 0
    assert ledger.successes(id) == 1
    assert all(map(is_gone, everyone))


def test_a_second_signal_ends_all_at_once_and_loses_nothing(rig, ledger, team):
    supervisor = team("--grace", "1h")
    id, everyone = hold_one(rig), family(supervisor)
    supervisor.signal(signal.SIGINT)
    supervisor.wait_for("stopping: running handlers")
    supervisor.signal(signal.SIGINT)
    assert supervisor.wait() == 1
    assert all(map(is_gone, everyone))
    rig.audit()
    assert id in ledger.waiting


def test_no_grace_hands_running_messages_back(rig, ledger):
    rig.configure()
    supervisor = rig.start("--processes", 1, "--grace", 0)
    id = hold_one(rig)
    assert supervisor.stop() == 0
    rig.audit()
    assert id in ledger.waiting


def test_signals_pass_on_and_a_killed_supervisor_leaves_no_orphan(rig, team, write):
    handler = """
signal.signal(signal.SIGUSR1, lambda *_: open(f"heard-{os.getpid()}", "w").close())

@app.handler("work")
def spin(message):
    os.system("sleep 100 & echo $! > grandchild")
    re.match("(a+)+b", "a" * 99)  # it never lets go of the interpreter's lock
"""
    write("spinner.py", HEAD + handler)
    supervisor = team(app="spinner:app")
    supervisor.signal(signal.SIGUSR1)
    eventually(lambda: len(list(Path().glob("heard-*"))) == 2)

    rig.send()
    pid = eventually(lambda: Path("grandchild").exists() and Path("grandchild").read_text())
    everyone = [*family(supervisor), psutil.Process(int(pid))]
    supervisor.kill()
    eventually(lambda: all(map(is_gone, everyone)))


def test_a_worker_that_falls_silent_counts_as_stuck(monkeypatch):
    monkeypatch.setattr(report, "STALLED_AFTER", 0.2)
    once = "Uplink.inherited().send({'report': [{}, [], []]}); time.sleep(100)"
    script = f"import time; from twopool.runtime.uplink import Uplink; {once}"
    with closing(Child([sys.executable, "-c", script])) as child:
        (why,) = eventually(lambda: child.poll() or child.read().stuck)
    assert "silent for" in why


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


@pytest.mark.parametrize("options", [(), ("--processes", 2)], ids=["alone", "supervised"])
def test_a_port_in_use_is_one_line(rig, free_port, options):
    rig.configure()
    with socket.create_server(("127.0.0.1", free_port)):
        status, line = one_line(rig.start("--http", free_port, *options))
    where = f"port {free_port} of 127.0.0.1"
    assert (status, line) == (1, f"Error: cannot serve HTTP on {where}: Address already in use")
