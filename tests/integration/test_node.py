"""The throwaway node, and `twopool broker`."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from pamqp.commands import Basic

from tests.support import Client, eventually, odd_properties
from tests.support.commands import wait_until_ended
from tests.support.nodes import crash
from tests.support.proxy import Proxy
from twopool.devbroker.node import SETTING, throwaway_node
from twopool.errors import ConfigError, TwopoolError


def listeners(processes):
    sockets = (found for process in processes for found in process.net_connections("tcp"))
    return {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_the_broker_command_serves_on_loopback_and_leaves_nothing_behind(spawn, number, status):
    broker = spawn("broker", "--json", env={"TWOPOOL_URL": "amqp://127.0.0.1:1/unused"})
    broker.wait_for("is running")
    facts = json.loads(broker.output.splitlines()[0])
    with Client(facts["url"]) as client:
        assert not client.exists("anything")
    children = broker.descendants
    assert listeners(children) <= {"127.0.0.1", "::1"}

    broker.signal(number)

    assert broker.wait() == status
    wait_until_ended(children)
    eventually(lambda: not Path(facts["log_file"]).parent.exists())


def test_a_killed_node_comes_back_with_its_messages():
    with throwaway_node() as node:
        with Client(node.url) as client:
            client.declare_queue("kept", {"x-queue-type": "quorum"})
            client.publish("", "kept", b"still here")
        crash(node)
        with pytest.raises(ConnectionError):
            Client(node.url)
        node.start()
        with Client(node.url) as client:
            assert [raw.body for raw in eventually(lambda: client.take("kept"))] == [b"still here"]


def test_a_node_that_cannot_start_says_why():
    with (
        pytest.raises(TwopoolError, match=r"did not start.*no_such_key"),
        throwaway_node(config={"no_such_key": 1}),
    ):
        pass


def test_a_setting_that_names_no_program_is_refused(monkeypatch):
    monkeypatch.setenv(SETTING, os.devnull)
    with pytest.raises(ConfigError, match=SETTING), throwaway_node():
        pass


def test_the_foreign_client_keeps_property_bytes(client):
    client.declare_queue("odd")
    for raw in odd_properties().values():
        client.publish("", "odd", raw=raw)
    assert [raw.properties for raw in client.take("odd")] == list(odd_properties().values())


def test_the_proxy_delays_and_cuts_at_a_chosen_frame(url, client):
    client.declare_queue("through")
    with Proxy(url, delay=0.02) as proxy, Client(proxy.url) as far:
        began = time.monotonic()
        far.publish("", "through", b"confirmed")
        assert time.monotonic() - began >= 0.04

        proxy.trap(Basic.Ack, to_broker=False, cut=True)
        with pytest.raises(ConnectionError):
            far.publish("", "through", b"arrived, but never confirmed")
    assert client.count("through") == 2
