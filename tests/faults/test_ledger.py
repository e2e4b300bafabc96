"""The ledger is only worth having if it can fail."""

import pytest

from tests.faults.rig import open_gate
from tests.support import eventually

ACKS_ON_ARRIVAL = """
    from tests.faults.subject import app
    from twopool.broker.subscription import RabbitSubscription

    deliver = RabbitSubscription.on_deliveries

    def acknowledge_first(self, deliveries):
        deliver(self, deliveries)
        for delivery in deliveries:
            self.ack(delivery.tag)
        self._writer.flush()

    RabbitSubscription.on_deliveries = acknowledge_first
"""


def test_a_worker_that_acknowledges_on_arrival_leaves_a_gap(rig, ledger, write):
    write("wrong.py", ACKS_ON_ARRIVAL)
    rig.configure()
    worker = rig.worker("--processes", 0, app="wrong:app")
    held = rig.send(gate="never")
    eventually(lambda: ledger.started([held]))
    worker.kill()

    with pytest.raises(AssertionError, match=rf"1 unaccounted for: \[{held}\]"):
        rig.audit(timeout=1)


def test_the_ledger_finds_handled_parked_and_waiting_messages_and_counts_duplicates(rig, ledger):
    rig.configure()
    worker = rig.worker()
    handled, parked, held = rig.send_all([{}, {"do": "park"}, {"gate": "never"}])
    scheduled = rig.send(properties={"headers": {"twopool-delay": 3_600_000}})
    rig.client.publish("lab", "work", {"id": handled})
    eventually(lambda: ledger.successes(handled) == 2 and rig.gap() == [held, scheduled])
    worker.kill()

    rig.audit()

    assert (set(ledger.parked), ledger.duplicates) == ({parked}, 1)
    assert set(ledger.waiting) >= {held, scheduled}


def test_a_reference_is_not_covered_by_a_run_that_began_before_it_was_sent(rig, ledger):
    rig.configure("[routes.work]\nprimary = { concurrency = 1 }")
    rig.worker()
    early = rig.send(key="k", gate="first")
    eventually(lambda: ledger.started([early]))
    late = rig.send(key="k", gate="never")
    open_gate("first")
    eventually(lambda: ledger.handled([early]))

    assert rig.gap() == [late]
