"""A producer's expiration is a deadline that holds wherever the message waits."""

from tests.faults.rig import queue
from tests.support import eventually


def assert_stays_parked_as_expired(rig, id):
    eventually(lambda: rig.client.count(queue("parked")))
    rig.send(properties={"headers": {"twopool-delay": 1500}})  # outlasts the expiration
    eventually(lambda: rig.ledger.handled([id + 1]))
    rig.settle()
    assert list(rig.ledger.parked) == [id]
    assert rig.ledger.parked[id].header("twopool-reason") == "expired"


def test_a_message_that_expires_in_the_primary_queue_is_parked_unrun(rig, ledger):
    rig.configure()
    id = rig.send(properties={"expiration": "200"})
    eventually(lambda: rig.client.count(queue("secondary")))

    rig.worker()

    assert_stays_parked_as_expired(rig, id)
    assert ledger.runs(id) == []


def test_a_message_that_expires_in_the_ladder_is_parked_unrun(rig, ledger):
    rig.configure()
    rig.worker()

    id = rig.send(properties={"expiration": "1000", "headers": {"twopool-delay": 3_600_000}})

    assert_stays_parked_as_expired(rig, id)
    assert ledger.runs(id) == []


def test_a_long_expiration_does_not_shorten_a_retry(rig, ledger):
    rig.configure('[routes.work]\nretry = { first = "1s" }')
    rig.worker()
    id = rig.send(fail=1, properties={"expiration": "3600000"})

    rig.settle()

    first, second = ledger.runs(id)
    assert second.began - first.began >= 1
    assert not ledger.parked


def test_a_demoted_message_with_a_long_expiration_still_runs(rig, ledger):
    rig.configure('[routes.work]\nprimary = { demote_after = "250ms" }')
    id = rig.send(properties={"expiration": "3600000"})
    eventually(lambda: rig.client.count(queue("secondary")))

    rig.worker()

    rig.settle()
    assert [run.pool for run in ledger.runs(id)] == ["secondary"]
