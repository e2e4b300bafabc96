"""Workers that die, of a message or of a signal."""

import pytest

from tests.faults.rig import open_gate, queue
from tests.support import eventually


def restart_until_settled(rig, most=10):
    """Restart a worker that runs handlers in its own process. Returns the number of crashes."""
    for crashes in range(most + 1):
        worker = rig.start("--processes", 0)
        eventually(lambda worker=worker: not worker.alive or not rig.gap())
        if worker.alive:
            return crashes
        assert worker.wait() == 70
    pytest.fail("still crashing")


@pytest.mark.parametrize(("key", "neighbours"), [("work", 999), ("work.secondary", 5000)])
def test_a_message_that_kills_the_process_is_parked_and_its_neighbours_are_not(
    rig, ledger, key, neighbours
):
    rig.configure()
    orders = [{}] * neighbours
    orders.insert(neighbours // 2, {"do": "crash"})
    culprit = rig.send_all(orders, key)[neighbours // 2]

    crashes = restart_until_settled(rig)

    assert 1 <= crashes <= 10
    assert list(ledger.parked) == [culprit]
    assert ledger.parked[culprit].header("twopool-reason") == "crashed"


def test_on_an_ordered_route_such_a_message_is_parked_in_its_turn(rig, ledger):
    rig.configure('[routes.work]\norder = { key = "json:order" }')
    orders = [{}, {"do": "crash"}, {}, {}]
    _, culprit, follower, _ = rig.send_all([each | {"order": "a"} for each in orders])

    restart_until_settled(rig, most=25)  # 8, unless a slow machine makes a count begin again

    assert list(ledger.parked) == [culprit]
    assert ledger.parked[culprit].header("twopool-reason") == "crashed"
    assert ledger.runs(culprit)[-1].began < ledger.runs(follower)[0].began
    assert not ledger.out_of_order()


def test_a_suspect_is_not_blamed_for_the_crashes_of_several_later_messages(rig, ledger):
    rig.configure()
    orders = [{"do": "crash"} if n % 100 == 50 else {"sleep": 0.02} for n in range(300)]
    culprits = rig.send_all(orders)[50::100]

    restart_until_settled(rig, most=30)

    assert set(ledger.parked) == set(culprits)


def test_messages_returned_twice_run_one_at_a_time_in_the_secondary_pool(rig, ledger):
    rig.configure()
    ids = rig.send_all([{"gate": "go", "sleep": 0.05}] * 5)
    for runs in (1, 2):
        worker = rig.worker()
        eventually(lambda runs=runs: all(len(ledger.runs(id)) == runs for id in ids))
        worker.kill()

    rig.worker()

    eventually(lambda: rig.client.count(queue("suspect")) == 4)
    eventually(lambda: any(len(ledger.runs(id)) == 3 for id in ids))
    assert sorted(len(ledger.runs(id)) for id in ids) == [2, 2, 2, 2, 3]
    open_gate("go")
    rig.settle()
    assert {(ledger.runs(id)[-1].pool, ledger.runs(id)[-1].attempt) for id in ids} == {
        ("secondary", 1)
    }
    assert not ledger.parked


def test_a_worker_killed_in_the_middle_of_a_batch_loses_none_of_it(rig, ledger):
    rig.configure('[routes.work]\nbuffer = { size = 10, max_wait = "500ms" }')
    ids = rig.send_all([{"gate": "go"}] * 25)
    worker = rig.worker()
    eventually(lambda: ledger.started(ids[:10]))

    worker.kill()

    open_gate("go")
    rig.worker()
    rig.settle()
    assert (ledger.parked, ledger.duplicates) == ({}, 0)
