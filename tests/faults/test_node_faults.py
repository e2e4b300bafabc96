"""Faults of a whole node: a crash, a memory alarm, a limit."""

import asyncio
import time

import pytest
from pamqp.commands import Basic

from tests.faults.rig import NAMESPACE, open_gate, queue
from tests.support import eventually
from tests.support.nodes import QUICK_DEAD_LETTERS, crash, memory_alarm
from twopool import Publisher
from twopool.devbroker.node import throwaway_node
from twopool.errors import Rejected
from twopool.policy.prefetch import MOST_BYTES

LIMIT = 2**20


@pytest.fixture(scope="module")
def node():
    with throwaway_node(config={"max_message_size": LIMIT}, advanced=QUICK_DEAD_LETTERS) as own:
        yield own


def test_a_node_that_is_killed_and_restarted_loses_nothing(rig, ledger, node):
    rig.configure()
    worker = rig.worker()
    held = rig.send_all([{"gate": "go", "fail": 1}] * 200)
    rig.send_all([{}] * 200, "work.secondary", {"headers": {"twopool-delay": 4000}})
    eventually(lambda: ledger.started(held[:16]))

    crash(node)
    open_gate("go")  # they fail with no broker to take the copies
    node.start()

    rig.reconnect()
    rig.settle()
    assert not ledger.parked
    assert "reconnected" in worker.output


def test_during_an_alarm_successes_are_acknowledged_and_a_stop_keeps_its_deadline(
    rig, ledger, node
):
    rig.configure()
    worker = rig.worker("--grace", "1s")
    failing = rig.send(gate="alarm", fail=1)
    others = rig.send_all([{"gate": "blocked"}] * 300)
    with memory_alarm(node):
        rig.reconnect()  # the broker would block the connection that has published
        open_gate("alarm")
        worker.wait_for("low on memory")
        open_gate("blocked")
        eventually(lambda: ledger.handled(others))

        assert worker.stop() == 0

        eventually(lambda: rig.client.count(queue("primary")) == 1)
        assert [raw.json["id"] for raw in rig.client.peek(queue("primary"))] == [failing]
    rig.start()
    rig.settle()


def test_memory_stays_bounded_while_the_broker_blocks_publishing(rig, ledger, node, proxy):
    rig.configure()
    ids = rig.send_all([{"gate": "alarm", "fail": 1, "pad": "x" * 100_000}] * 1500)
    worker = rig.worker(url=proxy.url)
    with memory_alarm(node):
        rig.reconnect()
        memory = worker.memory
        open_gate("alarm")
        worker.wait_for("low on memory")
        taken = wait_until_still(lambda: sum(len(ledger.runs(id)) for id in ids))

        assert taken * 100_000 <= MOST_BYTES
        assert worker.memory - memory < 1.5 * MOST_BYTES  # with what waits to be written
        assert proxy.sent[Basic.Ack.index] == 0
        cpu = worker.cpu_seconds
        time.sleep(1)
        assert worker.cpu_seconds - cpu < 0.5
    rig.settle()
    assert not ledger.parked


def wait_until_still(reading):
    last = None
    while last != (last := reading()):
        time.sleep(1)
    return last


def test_a_publish_over_the_brokers_limit_fails_alone(rig):
    rig.configure()

    async def publish(bodies):
        async with Publisher(NAMESPACE, timeout=60) as publisher:
            sends = (publisher.publish("work", body) for body in bodies)
            return await asyncio.gather(*sends, return_exceptions=True)

    small = [b"%d" % number for number in range(20)]
    results = asyncio.run(publish([*small[:10], bytes(LIMIT + 1), *small[10:]]))

    (error,) = (result for result in results if isinstance(result, Exception))
    assert isinstance(error, Rejected)
    assert error is results[10]
    assert "larger than" in str(error)
    assert {raw.body for raw in rig.client.take(queue("primary"))} == set(small)
