import json
import time

import pytest
from pamqp.commands import Exchange, Queue

from tests.integration.operating import twopool
from tests.support import eventually
from twopool.broker.rabbit import Rabbit
from twopool.config import Route, parse_urls
from twopool.errors import TopologyError
from twopool.topology.declare import NotReady, ensure_route, ensure_shared
from twopool.topology.names import Names

SHOP = """
    namespace = "shop"
    [routes.prices]
    [routes.emails]
"""
PRIMARY = "shop.emails.primary"
NAMES = Names("shop")


def differences():
    result = twopool("declare", "--check", "--json")
    found = json.loads(result.stdout)["differences"]
    assert result.exit_code == (3 if found else 0)
    return {(each["action"], each["name"]) for each in found}


@pytest.fixture
def shop(write, url):
    """`shop(line)` rewrites the file, with more settings for the emails route."""
    write("twopool.toml", SHOP)
    return lambda line: write("twopool.toml", f"{SHOP}    {line}")


@pytest.fixture(params=["management", "amqp"])
def seen_through(request):
    if request.param == "management":
        request.getfixturevalue("management_url")
    return request.param


@pytest.fixture
async def session(url):
    async with Rabbit(parse_urls(url)).session("test") as connected:
        yield connected


def test_a_plan_creates_nothing_and_a_second_declare_changes_nothing(
    shop, seen_through, node, client
):
    plan = twopool("declare", "--dry-run")
    assert plan.exit_code == 0
    assert f"+ queue     {PRIMARY}\n" in plan.stdout
    assert "+ ladder    shop.delay.00 to shop.delay.25\n" in plan.stdout
    assert ("Not checked: bindings" in plan.stdout) == (seen_through == "amqp")
    assert ("create", PRIMARY) in differences()
    assert node.api("GET", "queues", client.vhost) == []

    first, second = twopool("declare"), twopool("declare")
    assert "Done: 161 created." in first.stdout
    assert "Route emails retries for about 1h47m, and parks after 20 attempts." in first.stdout
    assert (second.exit_code, second.stdout.splitlines()[0]) == (0, "Nothing changed.")
    queues = node.api("GET", "queues", client.vhost)
    assert {(queue["type"], queue["durable"]) for queue in queues} == {("quorum", True)}

    shop("""
        kind = "reference"
        timeout = "5s"
        rate = "5/s"
        retry = { attempts = 3, first = "7s", factor = 3, longest = "9d", jitter = 0 }
        primary.concurrency = 99
        secondary = { concurrency = 9, rate = "1/s" }
        breaker.overflow = "demote"
        buffer = { size = 7, max_wait = "3s" }
        dedup = { key = "json:a", window = "1m" }
    """)
    assert differences() == set()


def test_a_queue_with_other_arguments_is_named_and_left_alone(shop, seen_through, client):
    twopool("declare")
    client.publish("shop", "emails", b"kept")
    shop('primary.demote_after = "30s"')
    result = twopool("declare")
    assert result.exit_code == 3
    assert result.stderr == (
        f"Error: queue {PRIMARY}: x-message-ttl is unset on the broker, and should be 30000; "
        "stop the route's workers and run `twopool declare --migrate`\n"
    )
    assert differences() == {("replace", PRIMARY)}
    assert [message.body for message in client.take(PRIMARY)] == [b"kept"]


def test_an_exchange_of_another_type_stops_everything(shop, seen_through, client):
    client.call(Exchange.Declare(exchange="shop", exchange_type="topic", durable=True))
    result = twopool("declare")
    assert result.exit_code == 3
    assert "exchange shop: type is topic on the broker, and should be direct" in result.stderr
    assert not client.exists(PRIMARY)


def test_check_finds_each_kind_of_drift(shop, management_url, node, client):
    shop("[routes.old]")
    twopool("declare")
    shop("")
    client.delete_queue("shop.delay.03")
    client.call(Queue.Unbind(queue=PRIMARY, exchange="shop", routing_key="emails"))
    client.call(Queue.Bind(queue=PRIMARY, exchange="amq.topic", routing_key="\x1b[2J"))
    client.declare_queue("shop.someone-elses.primary", bind=("shop", "emails"))
    for kind, name, definition in (
        ("policies", "lossy", {"overflow": "drop-head"}),
        ("operator-policies", "short", {"max-length": 10}),
    ):
        body = {"pattern": "^shop", "definition": definition, "apply-to": "queues"}
        node.api("PUT", kind, client.vhost, name, body=body)

    found = differences()
    assert {each for each in found if "shop.old" not in each[1]} == {
        ("create", "shop.delay.03"),
        ("create", "shop.delay.03 -> shop.delay.03"),
        ("create", f"shop -> {PRIMARY} (emails)"),
        ("remove", f"amq.topic -> {PRIMARY} (\x1b[2J)"),
        ("attend", "lossy"),
        ("attend", "short"),
    }
    assert ("remove", "shop.old.parked") in found

    result = twopool("declare")
    assert (result.exit_code, r"(\x1b[2J)" in result.stdout) == (0, True)
    assert differences() == {each for each in found if each[0] != "create"}


@pytest.mark.parametrize("is_applied", [True, False])
def test_check_judges_the_policy_that_the_broker_applies(
    shop, management_url, node, client, is_applied
):
    """Quorum queues skip a policy with `queue-mode`, so it neither shields them nor harms them."""
    limit, lazy = {"max-length": 3}, {"queue-mode": "lazy"}
    policies = {"lazy": (10, lazy), "short": (0, limit)} if is_applied else {"x": (0, limit | lazy)}
    for name, (priority, definition) in policies.items():
        body = {"pattern": "parked$", "definition": definition, "priority": priority}
        node.api("PUT", "policies", client.vhost, name, body=body)
    expected = {("attend", "short")} if is_applied else set()

    assert {each for each in differences() if each[0] != "create"} == expected
    twopool("declare")
    assert differences() == expected
    client.publish_many("shop", "emails.parked", range(10))
    assert client.count("shop.emails.parked") == (3 if is_applied else 10)


def test_the_broker_decides_whether_a_pattern_in_its_own_dialect_matches(
    shop, management_url, node, client
):
    twopool("declare")
    for name, pattern in (("ours", r"^\p{Ll}+\.stray$"), ("theirs", r"^\p{Lu}")):
        body = {"pattern": pattern, "definition": {"max-length": 3}, "apply-to": "queues"}
        node.api("PUT", "policies", client.vhost, name, body=body)
    assert differences() == {("attend", "ours")}


def test_a_missing_exchange_is_named_after_all_the_rest_is_declared(shop, client):
    shop('bind = [{ exchange = "events", key = "a" }, { exchange = "amq.direct", key = "b" }]')
    result = twopool("declare")
    assert result.exit_code == 3
    assert result.stderr == "Error: a route binds an exchange that does not exist yet: events\n"
    client.publish("amq.direct", "b")
    client.call(Exchange.Declare(exchange="events"))
    assert twopool("declare").exit_code == 0
    client.publish("events", "a")
    assert len(client.take(PRIMARY)) == 2


def test_strays_wait_for_their_route_and_do_not_hold_up_the_others(shop, client):
    twopool("declare")
    client.delete_queue("shop.emails.secondary")
    due = int(time.time() * 1000)
    headers = {"twopool-wait-00": 1, "twopool-attempts": 2, "twopool-due": due}
    for route, count in (("gone", 3), ("emails", 100), ("prices", 5)):
        client.publish_many("shop.delay.00", route, range(count), headers=headers)
    eventually(lambda: client.count("shop.prices.secondary") == 5)
    eventually(lambda: client.count("shop.stray") == 103)

    assert "Returned 100 stray message(s)" in twopool("declare").stdout
    returned = client.take("shop.emails.secondary")
    assert sorted(message.json for message in returned) == list(range(100))
    assert {message.header("twopool-attempts") for message in returned} == {2}
    eventually(lambda: client.count("shop.stray") == 3)


def test_exported_definitions_import_and_pass_the_check(shop, management_url, node, client):
    shop('primary.demote_after = "40d"\nbind = [{ exchange = "amq.topic", key = "a.#" }]')
    node.api("POST", "definitions", body=json.loads(twopool("export").stdout))
    assert differences() == set()
    assert twopool("declare").stdout.startswith("Nothing changed.")


def test_a_management_login_that_is_refused_is_reported_without_its_password(
    shop, management_url, monkeypatch
):
    monkeypatch.setenv("TWOPOOL_MANAGEMENT_URL", management_url.replace(":guest", ":hunter2"))
    plan, migration = twopool("declare", "--dry-run"), twopool("declare", "--migrate")
    assert (plan.exit_code, migration.exit_code) == (0, 1)
    for output in (plan.stdout, migration.stderr):
        assert "refused the login" in output
        assert "hunter2" not in output


def test_the_starter_project_runs(url, cli, spawn):
    cli("init")
    worker = spawn("run", "handlers:app")
    worker.wait_for("ready")
    cli("publish", "emails", '{"to": "ada@example.com"}')
    worker.wait_for("sending to 'ada@example.com', attempt 1")


async def test_a_worker_runs_on_a_changed_demote_after_and_warns(session):
    await ensure_shared(session, NAMES)
    assert await ensure_route(session, NAMES, "a", Route(primary={"demote_after": 5})) == []
    for route, wanted in ((Route(), "unset"), (Route(primary={"demote_after": 9}), "9000")):
        (warning,) = await ensure_route(session, NAMES, "a", route)
        assert f"x-message-ttl is 5000 on the broker, and should be {wanted}" in warning


async def test_a_worker_refuses_a_difference_that_hides_behind_the_ttl(session, client):
    await ensure_shared(session, NAMES)
    client.declare_queue(PRIMARY, {"x-message-ttl": 5000})
    with pytest.raises(TopologyError, match=f"queue {PRIMARY}: .* on the broker") as caught:
        await ensure_route(session, NAMES, "emails", Route())
    assert not isinstance(caught.value, NotReady)


async def test_a_worker_declares_nothing_while_its_route_is_marked(session, client):
    client.call(Exchange.Declare(exchange="shop.emails.migrating"))
    with pytest.raises(NotReady, match="being migrated"):
        await ensure_route(session, NAMES, "emails", Route())
    assert not client.exists(PRIMARY)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_adoption_takes_over_the_bindings_and_the_backlog(shop, management_url, client, kind):
    client.declare_queue("legacy", {"x-queue-type": kind}, bind=("amq.topic", "order.*"))
    client.publish_many("amq.topic", "order.paid", range(500), message_id="same")
    adopt = ("declare", "--adopt", "legacy", "--route", "emails")

    refused = twopool(*adopt)
    assert (refused.exit_code, client.exists(PRIMARY)) == (2, False)
    shop(refused.stderr.partition("write: ")[2])
    assert "Moved 500 message(s) from legacy" in twopool(*adopt).stdout

    client.publish("amq.topic", "order.created")
    assert (len(client.take(PRIMARY)), client.count("legacy")) == (1, 0)
    backlog = client.take("shop.emails.secondary")
    assert [message.json for message in backlog] == list(range(500))
    assert {message.header("twopool-routing-key") for message in backlog} == {"order.paid"}


@pytest.mark.parametrize(
    ("queue", "words"),
    [("nowhere", "no queue 'nowhere'"), ("shop.stray", "twopool's own"), ("picky", "arguments")],
)
def test_what_cannot_be_adopted(shop, management_url, client, queue, words):
    client.declare_queue("picky")
    client.call(Queue.Bind(queue="picky", exchange="amq.headers", arguments={"kind": "a"}))
    result = twopool("declare", "--adopt", queue, "--route", "emails")
    assert (result.exit_code, words in result.stderr) == (2, True)
