"""`twopool declare --migrate` on a broker that leaves its metrics to Prometheus."""

import pytest
from pamqp.commands import Queue

from tests.faults.test_migration import AFTER, BEFORE
from tests.integration.operating import twopool
from tests.integration.test_declare import PRIMARY, differences
from tests.support import eventually
from twopool.devbroker.node import throwaway_node
from twopool.operate.migration import deletion


@pytest.fixture(scope="module")
def node():
    with throwaway_node(config={"management_agent.disable_metrics_collector": "true"}) as started:
        started.ctl("eval", "application:set_env(rabbit, quorum_tick_interval, 2000).")
        yield started


def test_it_replaces_a_queue_and_keeps_one_with_a_hidden_message(
    write, management_url, client, monkeypatch
):
    monkeypatch.setattr(deletion, "TOTALS_SECONDS", 2.5)
    write("twopool.toml", BEFORE + "[routes.old]")
    twopool("declare")
    client.publish_many("shop", "emails", range(10))
    client.call(Queue.Unbind(queue="shop.old.parked", exchange="shop", routing_key="old.parked"))
    client.publish("", "shop.old.suspect", b"has nowhere to go", expiration="1")
    eventually(lambda: client.count("shop.old.suspect") == 0)

    write("twopool.toml", AFTER)
    result = twopool("declare", "--migrate")
    assert (result.exit_code, "1 awaiting dead-lettering" in result.stderr) == (3, True)
    assert differences() == {("remove", "shop.old.suspect")}
    assert [message.json for message in client.take(PRIMARY)] == list(range(10))
