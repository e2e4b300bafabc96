"""Connections that are cut, refused, closed by the broker or left silent."""

import signal
import time

import pytest
from pamqp.commands import Basic

from tests.faults.rig import NAMESPACE, open_gate, queue
from tests.support import eventually, fields
from tests.support.nodes import close_connections
from twopool import Publisher
from twopool.errors import OutcomeUnknown


def test_a_worker_backs_off_while_the_broker_is_away_and_returns_with_it(rig, proxy):
    rig.configure()
    worker = rig.worker(url=proxy.url)
    proxy.refusing = True
    before, began = proxy.connections, time.monotonic()
    assert proxy.cut() >= 2

    eventually(lambda: proxy.connections >= before + 6)
    assert time.monotonic() - began > 0.2  # each connection pauses at least 0.1 s between tries
    proxy.refusing = False

    assert rig.prove_working().worker == worker.pid
    assert "reconnected" in worker.output


def test_a_silent_broker_is_noticed_within_thirty_seconds(rig, ledger, proxy):
    rig.configure()
    worker = rig.worker(url=proxy.url)
    before = proxy.connections
    assert proxy.stall() >= 2
    id = rig.send(fail=1)

    eventually(lambda: proxy.connections > before, timeout=30)

    rig.settle()
    assert {run.worker for run in ledger.runs(id)} == {worker.pid}


def test_a_paused_worker_loses_its_messages_to_another_and_recovers(rig, ledger):
    rig.configure()
    paused = rig.worker(url=f"{rig.url}?heartbeat=1")
    held = rig.send_all([{"gate": "go"}] * 10)
    eventually(lambda: ledger.started(held))
    paused.signal(signal.SIGSTOP)  # its handlers go on
    other = rig.start()
    eventually(lambda: all(len(ledger.runs(id)) == 2 for id in held))
    open_gate("go")

    eventually(lambda: all(ledger.successes(id) == 2 for id in held))
    assert {ledger.runs(id)[-1].worker for id in held} == {other.pid}

    assert other.stop() == 0
    paused.signal(signal.SIGCONT)
    assert rig.prove_working().worker == paused.pid


def test_a_run_that_outlives_its_channel_acknowledges_nothing_on_the_next(rig, ledger, proxy):
    rig.configure()
    worker = rig.worker(url=proxy.url)
    id = rig.send(gate="old", gate_again="never")
    eventually(lambda: ledger.started([id]))
    assert proxy.cut() >= 2
    eventually(lambda: len(ledger.runs(id)) == 2)  # the same tag, on a new channel

    open_gate("old")
    eventually(lambda: ledger.handled([id]))
    rig.prove_working()
    worker.kill()

    eventually(lambda: id in [raw.json["id"] for raw in rig.client.peek(queue("primary"))])


@pytest.mark.parametrize("kind", ["payload", "reference"])
def test_a_closed_connection_redelivers_the_running_and_the_half_full_batch(
    rig, ledger, node, proxy, kind
):
    rig.configure(f"""
        [routes.work]
        kind = "{kind}"
        buffer = {{ size = 10, max_wait = "10m" }}
        dedup = {{ key = "json:id", window = "1s" }}
    """)
    worker = rig.worker(url=proxy.url)
    running = rig.send_all([{"gate": "old", "gate_again": "new"}] * 10)
    eventually(lambda: ledger.started(running))
    buffered = rig.send_all([{"gate": "new"}] * 5)
    eventually(lambda: rig.client.count(queue("primary")) == 0)
    before = proxy.connections

    close_connections(node, rig.client.vhost, expected=2)

    eventually(lambda: proxy.connections > before and rig.client.consumers(queue("primary")))
    open_gate("old")
    eventually(lambda: ledger.handled(running))
    open_gate("new")
    filler = []
    while not ledger.handled(buffered):  # only a full batch runs, however the redeliveries fell
        filler += rig.send_all([{}])
        assert len(filler) < 1000
        time.sleep(0.02)
    assert worker.stop() == 0
    rig.audit()
    assert "PRECONDITION_FAILED" not in worker.output  # the broker's answer to an unknown tag
    assert not set(ledger.waiting) & set(buffered)


async def test_a_publish_whose_confirm_is_lost_is_sent_again_with_the_same_id(
    client, proxy, declared
):
    sprung = proxy.trap(Basic.Ack, to_broker=False, cut=True)
    async with Publisher(NAMESPACE, url=proxy.url, timeout=60) as publisher:
        await publisher.publish("work", {"id": 1})

    assert sprung.is_set()
    first, second = client.take(queue("primary"))
    assert fields(first.properties)["message_id"] == fields(second.properties)["message_id"]


async def test_a_publish_that_is_never_confirmed_raises_that_its_outcome_is_unknown(
    client, proxy, declared
):
    async with Publisher(NAMESPACE, url=proxy.url, timeout=3) as publisher:
        await publisher.publish("work", {"id": 1})
        sprung = proxy.trap(Basic.Ack, to_broker=False, cut=False)
        with pytest.raises(OutcomeUnknown):
            await publisher.publish("work", {"id": 2})

    assert sprung.is_set()
    assert client.count(queue("primary")) == 2


@pytest.fixture
def declared(rig):
    rig.configure()
