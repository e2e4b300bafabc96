"""Handlers that hang, block the event loop, or raise what is not an `Exception`."""

import pytest

from tests.support import eventually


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
    assert rig.prove_working().pid == worker.pid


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

    assert rig.prove_working(free).pid == worker.pid
    assert rig.prove_working("work").pid == worker.pid


def test_a_pool_full_of_hung_threads_does_not_go_quietly_deaf(rig, ledger):
    rig.configure(HUNG + 'timeout = "200ms"')
    worker = rig.worker()
    ids = rig.send_all([{"do": "hang"}] * 2, "plain")

    rig.settle()

    assert sorted(ledger.parked) == ids
    worker.wait_for("hung")


def test_a_handler_that_blocks_the_event_loop_is_named_in_the_log(rig):
    rig.configure()
    worker = rig.worker()

    rig.send(do="block", seconds=3)

    rig.settle()
    worker.wait_for("block")
    assert any("block" in line and "handle" in line for line in worker.output.splitlines())
