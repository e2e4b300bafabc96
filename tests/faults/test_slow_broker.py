"""Operators' commands on a broker that lags: a count of 0 may only mean "not yet"."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.operating import declare, twopool
from tests.support.nodes import busy_queue, slow_down_disk
from twopool.devbroker.node import throwaway_node

PARKED = "shop.orders.parked"


@pytest.fixture(scope="module")
def node():
    with throwaway_node() as own:
        slow_down_disk(own, 50, 100)
        yield own


@pytest.fixture(autouse=True)
def _ten_parked(write, client):
    write("twopool.toml", 'namespace = "shop"\nroutes = { orders = {} }')
    declare()
    client.publish_many("shop", "orders.parked", range(10))


def ask(*command):
    return json.loads(twopool(*command, "--json").stdout)


def parked_by_status():
    return ask("status")["routes"]["orders"]["parked"]["ready"]


def test_a_command_ends_only_once_the_broker_has_taken_back_what_it_held(client):
    assert ask("parked", "list", "orders")["count"] == client.count(PARKED) == 10
    assert ask("parked", "replay", "orders", "--limit", 3)["replayed"] == 3
    assert client.count(PARKED) == 7
    assert ask("parked", "purge", "orders", "--yes") == {"purged": 7}


def test_a_queue_that_is_too_busy_to_answer_is_not_taken_for_empty(node, client):
    with ThreadPoolExecutor() as threads, busy_queue(node, client.vhost, PARKED):
        counted = threads.submit(parked_by_status)
        time.sleep(1)
    assert counted.result() == 10
