"""Queues that vanish under running workers."""

import time

from pamqp.commands import Basic

from tests.faults.rig import NAMESPACE, level, queue
from tests.support import eventually
from tests.support.probes import Probe


def test_a_worker_declares_a_deleted_queue_again_and_reads_it(rig):
    rig.configure()
    worker = rig.worker()
    for role in ("primary", "secondary", "suspect"):
        rig.client.delete_queue(queue(role))
        eventually(lambda role=role: rig.client.consumers(queue(role)))

    rig.send(fail=1)

    rig.settle()
    assert worker.alive


def test_a_worker_that_may_not_declare_is_unready_until_its_queue_is_back(rig, free_port):
    rig.configure()
    worker = rig.worker("--no-declare", "--http", f"127.0.0.1:{free_port}")
    eventually(lambda: Probe(free_port).ready)

    rig.client.delete_queue(queue("primary"))

    worker.wait_for("NOT_FOUND")  # it has tried to read the queue again
    assert not Probe(free_port).ready
    assert not rig.client.exists(queue("primary"))
    rig.declare()
    eventually(lambda: Probe(free_port).ready)
    assert rig.prove_working().worker == worker.pid


def test_a_message_is_held_while_its_parked_queue_is_missing(rig, ledger, proxy):
    rig.configure()
    rig.worker("--no-declare", url=proxy.url)
    rig.client.delete_queue(queue("parked"))
    began = time.monotonic()
    id = rig.send(do="park")

    eventually(lambda: proxy.sent[Basic.Publish.index] >= 3)

    assert time.monotonic() - began > 0.5  # it pauses between tries
    assert proxy.sent[Basic.Ack.index] == 0
    rig.declare()
    rig.settle()
    assert (list(ledger.parked), ledger.attempts(id)) == ([id], [1])


RETRY_IN_TWO_SECONDS = '[routes.work]\nretry = { first = "2s" }'


def test_a_deleted_ladder_queue_is_repaired_and_the_retry_is_not_early(rig, ledger, proxy):
    rig.configure(RETRY_IN_TWO_SECONDS)
    rig.worker(url=proxy.url)
    rig.client.delete_queue(level(4))
    id = rig.send(fail=1)

    rig.settle()

    first, second = ledger.runs(id)
    assert second.began - first.began >= 2
    assert rig.client.exists(level(4))
    assert proxy.sent[Basic.Publish.index] < 30


def test_a_ladder_that_may_not_be_repaired_causes_no_busy_loop(rig, ledger, proxy):
    rig.configure(RETRY_IN_TWO_SECONDS)
    rig.worker("--no-declare", url=proxy.url)
    rig.client.delete_queue(level(4))
    id = rig.send(fail=1)

    rig.settle()

    first, second = ledger.runs(id)
    assert second.began - first.began >= 2
    assert not rig.client.exists(level(4))
    assert proxy.sent[Basic.Publish.index] < 30


def test_a_route_without_its_secondary_queue_does_not_jam_the_ladder_for_others(rig, ledger, cli):
    rig.configure("[routes.work]\n[routes.other]")
    rig.client.delete_queue(queue("secondary"))
    marked = {"headers": {"twopool-wait-02": 1}}
    # More than the 32 dead letters that a queue forwards at a time.
    orphans = rig.send_all([{}] * 40, exchange=level(2), properties=marked)
    others = rig.send_all([{}] * 5, "other", exchange=level(2), properties=marked)
    rig.start("--route", "other", "--no-declare")

    eventually(lambda: ledger.handled(others))
    eventually(lambda: rig.client.count(f"{NAMESPACE}.stray") == len(orphans))

    assert cli("declare").returncode == 0
    rig.start("--route", "work")
    rig.settle()
    assert not ledger.parked
