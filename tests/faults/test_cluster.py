"""Three nodes, and the loss of the one that leads a busy queue."""

import pytest

from tests.faults.rig import level, queue
from tests.support import eventually
from tests.support.nodes import QUICK_DEAD_LETTERS, save_queues
from tests.support.proxy import Proxy
from twopool.devbroker.node import throwaway_cluster


@pytest.fixture
def nodes():
    # RabbitMQ 4.3 would keep a dead node's deliveries for a minute.
    quick = QUICK_DEAD_LETTERS.replace("}]}]", "}, {consumer_disconnected_timeout, 3000}]}]")
    with throwaway_cluster(3, advanced=quick) as cluster:
        yield cluster


@pytest.fixture
def url(nodes):
    return nodes[0].url


def about(name, asked, expression):
    """Evaluate Erlang in which `Pid` is the leader that the broker has on record for this queue."""
    return asked.ctl(
        "eval",
        f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{name}">>)),'
        f"Pid = amqqueue:get_pid(Q), {expression}.",
    )


def roles(name, asked):
    """Node name to its Raft state in this queue."""
    rows = about(
        name,
        asked,
        "{ok, Members, {_, Leader}} = ra:members(Pid, 30000),"
        '[io:format("~s ~s~n", [N, N == Leader]) || {_, N} <- Members], ok',
    )
    return dict(row.split() for row in rows.splitlines() if " " in row)


def make_leader(name, node):
    take_over = "{Name, _} = Pid, ra:transfer_leadership(Pid, {Name, node()}), Pid"
    eventually(lambda: node.name in about(name, node, take_over), timeout=90)


@pytest.fixture
def worker(rig, nodes):
    rig.configure('[routes.work]\nretry = { first = "2s" }')
    worker = rig.worker(url=",".join(node.url for node in nodes))
    for node in nodes:
        save_queues(node)
    return worker


@pytest.mark.timeout(400)
def test_killing_the_leader_of_the_primary_queue_then_of_a_ladder_queue_loses_nothing(
    rig, ledger, nodes, worker
):
    asked = nodes[0]
    for name in (queue("primary"), level(4)):
        members = roles(name, asked)
        assert len(members) == 3
        (leader,) = (node for node in nodes if members[node.name] == "true")
        asked = next(node for node in nodes if node is not leader)
        make_leader(queue("secondary"), asked)  # the next test kills that one
        rig.reconnect(asked.url)
        rig.send_all([{"sleep": 0.02, "fail": number % 2} for number in range(2000)])
        eventually(lambda: rig.client.count(level(4)))

        leader.kill()

        assert ledger.gap()
        eventually(lambda: not ledger.gap(), timeout=90)
        assert roles(name, asked)[leader.name] == "false"
        leader.start()
    assert "reconnected" in worker.output


@pytest.mark.timeout(400)
def test_killing_the_leader_of_the_secondary_queue_as_retries_fall_due_loses_nothing(
    rig, ledger, nodes, worker
):
    assert roles(queue("secondary"), nodes[1])[nodes[0].name] == "true"
    rig.reconnect(nodes[1].url)
    ids = rig.send_all([{"fail": 1}, *[{"sleep": 0.04, "fail": 1}] * 1000])
    eventually(lambda: ledger.handled(ids[:1]))

    nodes[0].kill()

    assert ledger.gap()
    eventually(lambda: ledger.started(ids), timeout=90)
    if nodes[1].version.startswith("3."):
        nodes[0].start()  # its ladder may offer dead letters to the dead node alone, for ever
    eventually(lambda: not ledger.gap(), timeout=90)


@pytest.fixture
def balancer(nodes):
    """One address for the whole cluster."""
    with Proxy(nodes[1].url) as proxy:
        yield proxy


@pytest.mark.timeout(400)
def test_what_a_replaced_consumer_held_on_a_dead_node_still_runs(rig, ledger, nodes, balancer):
    # The buffer makes the worker replace its first consumer, whose deliveries then wait there.
    rig.configure('[routes.work]\nbuffer = { size = 100, max_wait = "10m" }')
    ids = rig.send_all([{}] * 50)
    rig.worker(url=balancer.url)
    eventually(lambda: not rig.client.count(queue("primary")))
    assert roles(queue("primary"), nodes[0])[nodes[1].name] == "false"

    balancer.lead_to(nodes[2].url)
    nodes[1].kill()

    def flushed():
        rig.send_all([{}] * 20)
        return ledger.handled(ids)

    eventually(flushed, timeout=90)
