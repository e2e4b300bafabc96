"""`twopool analyze`, listening to a real broker."""

import itertools
import json
import signal
from pathlib import Path

import pytest
from pamqp.commands import Exchange, Queue

from tests.integration.operating import declare, twopool
from tests.support import eventually, odd_properties


@pytest.fixture
def listen(spawn):
    def listen(*options):
        process = spawn("analyze", "--for", "10m", *options)
        process.wait_for("listening for")
        return process

    return listen


def report_of(process):
    process.signal(signal.SIGINT)
    assert process.wait() == 0
    return json.loads(process.output[process.output.index("{") :])


def test_it_measures_a_route_and_its_binds_and_takes_nothing(write, client, node, listen):
    write(
        "twopool.toml",
        """
        namespace = "shop"
        [routes.prices]
        kind = "reference"
        bind = [{ exchange = "amq.topic", key = "price.*" }]
        dedup = { key = "json:sku" }
        """,
    )
    declare()
    analysis = listen("prices", "--cost", "50ms", "--json", "--save", "trace")
    client.publish_many("shop", "prices", [{"sku": "secret", "n": n} for n in range(1500)])
    client.publish_many("amq.topic", "price.set", [{"sku": n % 486} for n in range(487)])
    for raw in odd_properties().values():
        client.publish("shop", "prices", b"\xff", raw=raw)
    report = report_of(analysis)

    assert (report["messages"], report["without_key"], report["missed"]) == (2000, 13, False)
    assert report["duplicate_share"] == 0.75
    assert (report["hottest"][0]["key"], report["hottest"][0]["messages"]) == ("secret", 1500)
    assert '["json:sku"]' in report["advice"]["toml"]
    assert client.count("shop.prices.primary") == 2000
    eventually(lambda: "amq.gen" not in str(node.api("GET", "queues", client.vhost)))

    assert "secret" not in Path("trace").read_text()
    again = json.loads(twopool("analyze", "--from", "trace", "--cost", "50ms", "--json").stdout)
    assert again == report | {"hottest": [hot | {"key": None} for hot in report["hottest"]]}


@pytest.mark.parametrize(
    ("subject", "keys"), [(["tasks"], 4), (["--exchange", "shop", "--key", "tasks"], 2)]
)
def test_two_tasks_and_two_groups_are_not_duplicates(write, client, listen, subject, keys):
    route = 'format = "celery"\ngroup = { key = "header:tenant" }'
    write("twopool.toml", f'namespace = "shop"\n[routes.tasks]\n{route}')
    declare()
    analysis = listen(*subject, "--json")
    for task, tenant in [*itertools.product(["remind", "bill"], "ab")] * 2:
        client.publish("shop", "tasks", [[1], {}, None], headers={"task": task, "tenant": tenant})
    report = report_of(analysis)
    assert report["duplicate_share"] == 1 - keys / 8
    assert all("remind" in hot["key"] or "bill" in hot["key"] for hot in report["hottest"])


def test_hot_keys_of_any_exchange_are_shown_and_not_obeyed(client, listen):
    client.declare_queue("theirs", bind=("amq.topic", "#"))
    analysis = listen("--exchange", "amq.topic", "--key", "a.*")
    client.publish_many("amq.topic", "a.b", [b"\x1b[2J[red]\xff"] * 4)
    client.publish("amq.topic", "other", b"")
    analysis.signal(signal.SIGINT)

    assert analysis.wait() == 0
    assert r"100.0%  a.b \x1b[2J[red]\xff" in analysis.output
    assert "75.0%; 1 distinct key(s)" in analysis.output
    assert "--kind" in analysis.output


def test_a_stalled_listener_holds_no_producer_up_and_admits_what_it_missed(client, listen):
    analysis = listen("--exchange", "amq.fanout", "--json")
    analysis.signal(signal.SIGSTOP)
    client.publish_many("amq.fanout", "", [b""] * 2500)  # more than its prefetch
    for _ in range(9):
        client.publish("amq.fanout", "", bytes(8 << 20))
    analysis.signal(signal.SIGCONT)
    report = report_of(analysis)

    assert report["missed"]
    assert report["messages"] < 2509
    assert "missed" in report["notes"][0]


@pytest.mark.parametrize("set_by", ["argument", "policy"])
def test_it_will_not_take_messages_from_an_alternate_exchange(
    client, node, management_url, listen, set_by
):
    alternate = {"alternate-exchange": "amq.fanout"}
    arguments = alternate if set_by == "argument" else None
    client.call(Exchange.Declare(exchange="events", exchange_type="topic", arguments=arguments))
    if set_by == "policy":
        policy = {"pattern": "^events$", "definition": alternate}
        node.api("PUT", "policies", client.vhost, "alternate", body=policy)
    client.declare_queue("theirs")
    client.call(Queue.Bind(queue="theirs", exchange="events", routing_key="order.*"))

    refused = twopool("analyze", "--exchange", "events")
    assert (refused.exit_code, "alternate exchange" in refused.stderr) == (2, True)
    assert report_of(listen("--exchange", "events", "--key", "order.*", "--json"))["messages"] == 0


def test_a_missing_exchange_is_named(url):
    done = twopool("analyze", "--exchange", "nowhere")
    assert (done.exit_code, done.stderr) == (
        1,
        "Error: there is no exchange 'nowhere' to listen to\n",
    )
