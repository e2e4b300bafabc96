"""SIGTERM: finished work is acknowledged, and the rest goes back at no cost."""

import signal

import pytest

from tests.faults.rig import open_gate, queue
from tests.support import eventually

ONE_SLOT = "[routes.work]\nprimary = { concurrency = 1 }\n"
BUFFER = 'buffer = { size = 2, max_wait = "10m" }'


@pytest.mark.parametrize(("buffer", "running"), [("", 1), (BUFFER, 2)], ids=["plain", "buffered"])
def test_a_running_handler_finishes_and_is_acknowledged(rig, ledger, buffer, running):
    rig.configure(ONE_SLOT + buffer)
    worker = rig.worker()
    ids = rig.send_all([{"gate": "go"}] * 7)
    eventually(lambda: ledger.started(ids[:running]))

    worker.signal(signal.SIGTERM)
    worker.wait_for("stopping")
    eventually(lambda: rig.client.count(queue("primary")) == len(ids) - running)
    open_gate("go")

    assert worker.wait() == 0
    rig.audit()
    assert ledger.handled(ids[:running])
    assert sorted(ledger.waiting) == ids[running:]
    assert not any(raw.header("twopool-attempts") for raw in ledger.waiting.values())


def test_a_handler_past_the_grace_period_gives_its_message_back(rig, ledger):
    rig.configure("[routes.work]\n[routes.plain]")
    worker = rig.worker("--grace", "200ms")
    stuck = [rig.send(gate="never"), rig.send("plain", do="hang")]
    eventually(lambda: ledger.started(stuck))

    assert worker.stop() == 0

    rig.audit()
    assert sorted(ledger.waiting) == stuck
    assert not any(raw.header("twopool-attempts") for raw in ledger.waiting.values())


def test_graceful_restarts_park_nothing_and_spend_no_attempt(rig, ledger):
    rig.configure("[routes.work]\nprimary = { concurrency = 2 }\nretry = { attempts = 1 }")
    ids = rig.send_all([{"gate": "go"}] * 2)
    for restarts in range(7):  # five crashes would park them
        worker = rig.start("--grace", "50ms")
        eventually(lambda restarts=restarts: all(len(ledger.runs(id)) > restarts for id in ids))
        assert worker.stop() == 0

    open_gate("go")
    rig.start()

    rig.settle()
    assert not ledger.parked
    assert {(run.attempt, run.pool) for id in ids for run in ledger.runs(id)} == {(1, "primary")}
