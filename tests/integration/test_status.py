"""`twopool status`."""

import asyncio
import json
import signal
import socket

import pytest

from tests.integration.operating import declare, twopool
from tests.support import eventually
from tests.support.embedded import running
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE
from twopool import App


@pytest.fixture(autouse=True)
def _declared(write, client):
    write("twopool.toml", 'namespace = "shop"\nroutes = { emails = {}, audit = {} }')
    declare(ladder=True)


def test_it_counts_every_place_over_amqp_alone_and_says_what_it_could_not(client):
    client.publish_many("shop", "emails", range(3))
    client.publish_many("shop", "emails.parked", range(2))
    client.publish("shop.dlx", "gone", 1)
    twopool("publish", "emails", "--delay", "1h", input="1\n2\n3\n4\n")
    client.delete_queue("shop.audit.secondary")

    output = twopool("status").stdout
    rows = [line.split() for line in output.splitlines()]
    assert ["emails", "primary", "3", "-", "0", "-", "-"] in rows
    assert ["emails", "parked", "2", "-", "0", "-", "-"] in rows
    assert ["audit", "secondary", "missing"] in rows
    assert ["(all)", "ladder", "4"] in rows
    assert ["(all)", "stray", "1"] in rows
    assert "route emails has no consumer on: primary, secondary" in output
    assert "1 queue(s) are missing" in output
    assert "Not checked: in-flight counts and rates" in output


async def test_it_shows_what_a_worker_holds_and_flags_only_the_idle_route(client, management_url):
    app, finish = App(), asyncio.Event()

    @app.handler("emails")
    async def handle(message):
        await finish.wait()

    def sampled():
        status = json.loads(twopool("status", "--json").stdout)
        return status["routes"]["emails"]["primary"]["in_flight"] == 2 and status

    async with running(app, routes=["emails"]):
        client.publish_many("shop", "emails", range(2))
        status = await asyncio.to_thread(eventually, sampled)
        finish.set()

    primary = status["routes"]["emails"]["primary"]
    assert (primary["ready"], primary["acked_per_second"]) == (0, 0)
    assert primary["consumers"] >= 1
    assert status["warnings"] == ["route audit has no consumer on: primary, secondary"]
    assert status["not_checked"] is None


def test_a_watch_redraws_in_place_on_a_terminal(client, spawn):
    watch = spawn("status", "--watch", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    watch.wait_for("stray")
    client.publish("shop.dlx", "gone", 1)
    watch.wait_for("stray messages wait")
    assert "\x1b[1A" in watch.output  # the cursor went up


def test_a_watch_outlasts_a_lost_broker(client, spawn, url):
    with Proxy(url) as proxy:
        watch = spawn("status", "--watch", "--json", "--url", proxy.url)
        watch.wait_for('"stray": 0')
        proxy.refusing = True
        proxy.cut()
        watch.wait_for('"error"')
        client.publish("shop.dlx", "gone", 1)
        proxy.refusing = False
        watch.wait_for('"stray": 1')
        watch.signal(signal.SIGINT)
        assert watch.wait() == 0


def test_one_that_is_interrupted_before_it_has_an_answer_fails(spawn):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        status = spawn("status", "--url", f"amqp://127.0.0.1:{silent.getsockname()[1]}/")
        with silent.accept()[0]:
            status.signal(signal.SIGINT)
            assert status.wait() == 1
