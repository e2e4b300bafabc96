"""Handlers that hang, block the event loop, or raise what is not an `Exception`."""

import pytest

from tests.support import eventually
from tests.support.probes import Probe
from twopool.executors.run_table import SPARE


def test_exits_and_cancellations_are_failures_like_any_other(rig, ledger):
    rig.configure("[routes.work]\n[routes.plain]")
    worker = rig.worker()
    errors = {
        rig.send(route, do=misdeed): error
        for route in ("work", "plain")
        for misdeed, error in (("exit", "SystemExit"), ("cancel", "CancelledError"))
    }

    rig.settle()

    for id, error in errors.items():
        assert ledger.attempts(id) == [1, 2, 3]
        assert error in ledger.parked[id].header("twopool-error")
    assert rig.prove_working().worker == worker.pid


def test_an_async_handler_that_hangs_times_out(rig, ledger):
    rig.configure('[routes.work]\ntimeout = "200ms"')
    rig.worker()
    id = rig.send(gate="never")

    rig.settle()

    assert ledger.attempts(id) == [1, 2, 3]
    assert ledger.parked[id].header("twopool-reason") == "exhausted"


HUNG = """
    [routes.work]
    [routes.plain]
    primary = { concurrency = 2 }
    secondary = { concurrency = 2 }
    retry = { attempts = 1 }
"""


@pytest.mark.parametrize(
    ("hung", "free"), [("plain", "plain.secondary"), ("plain.secondary", "plain")]
)
def test_hung_threads_cost_the_other_pool_and_other_routes_nothing(rig, ledger, hung, free):
    rig.configure(HUNG)
    worker = rig.worker()
    ids = rig.send_all([{"do": "hang"}] * 2, hung)
    eventually(lambda: ledger.started(ids))

    assert rig.prove_working(free).worker == worker.pid
    assert rig.prove_working("work").worker == worker.pid


def test_with_no_processes_a_pool_of_hung_threads_works_on_up_to_a_limit(rig, ledger, free_port):
    slots = 50
    rig.configure(f"""
        [routes.work]
        [routes.plain]
        timeout = "500ms"
        primary = {{ concurrency = {slots} }}
        retry = {{ attempts = 1 }}
    """)
    worker = rig.worker("--http", f"127.0.0.1:{free_port}", "--processes", 0)
    rig.send_all([{"do": "hang"}] * slots, "plain")
    rig.settle()
    assert len(ledger.parked) == slots
    assert rig.prove_working("plain").worker == worker.pid

    rig.send_all([{"do": "hang"}] * SPARE, "plain")

    worker.wait_for("the primary pool of route plain is stuck")
    eventually(lambda: not Probe(free_port).live)
    assert rig.prove_working("plain.secondary").worker == worker.pid
    assert rig.prove_working("work").worker == worker.pid
    other = rig.start()
    assert rig.prove_working("plain").worker == other.pid


@pytest.mark.parametrize("processes", [0, 1])
def test_a_handler_that_blocks_the_event_loop_is_named_and_ended(rig, ledger, processes):
    rig.configure('[routes.work]\ntimeout = "2s"\nretry = { attempts = 1 }')
    worker = rig.worker("--processes", processes)

    id = rig.send(do="hang")

    worker.wait_for("handler tests.faults.subject.handle of route work has blocked the event loop")
    rig.settle()
    assert list(ledger.parked) == [id]
    assert rig.prove_working().worker == worker.pid
