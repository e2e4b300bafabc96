"""A retry is a publish, a confirm and an ack. Each test loses the frame of one of those steps."""

import pytest
from pamqp.commands import Basic

from tests.faults.rig import queue
from tests.support import eventually
from tests.support.waiting import PATIENCE

STEPS = {
    "publish": (Basic.Publish, True),
    "confirm": (Basic.Ack, False),
    "ack": (Basic.Ack, True),
}


def fail_once_and_lose(step, rig, proxy, *, cut):
    rig.configure()
    worker = rig.worker(url=proxy.url)
    method, to_broker = STEPS[step]
    sprung = proxy.trap(method, to_broker=to_broker, cut=cut)
    id = rig.send(fail=1)
    assert sprung.wait(PATIENCE)
    return worker, id


@pytest.mark.parametrize(("step", "copies"), [("publish", 1), ("confirm", 2), ("ack", 2)])
def test_a_worker_killed_before_a_step_loses_nothing(rig, ledger, proxy, step, copies):
    worker, id = fail_once_and_lose(step, rig, proxy, cut=False)
    worker.kill()
    eventually(lambda: rig.client.count(queue("primary")) == 1)  # it was never acknowledged

    rig.worker()

    eventually(lambda: ledger.successes(id) == copies)
    assert sorted(ledger.attempts(id)) == [1, 1] + [2] * copies


@pytest.mark.parametrize(
    ("step", "attempts"), [("publish", [1, 2]), ("confirm", [1, 2, 2]), ("ack", [1, 1, 2, 2])]
)
def test_a_connection_cut_before_a_step_loses_nothing(rig, ledger, proxy, step, attempts):
    worker, id = fail_once_and_lose(step, rig, proxy, cut=True)

    eventually(lambda: ledger.successes(id) == attempts.count(2))

    assert worker.stop() == 0
    assert sorted(ledger.attempts(id)) == attempts
    assert rig.client.count(queue("primary")) == 0
