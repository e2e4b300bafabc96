"""Real users, with exactly the permissions that the manual lists."""

import asyncio
import json
import re
import secrets

import pytest
from yarl import URL

from tests.support import eventually
from tests.support.commands import ROOT
from tests.support.sampling import quickly_sampling_node
from twopool.broker.session import RabbitSession
from twopool.errors import Rejected

ROW = re.compile(r"^\| (\w+) \| `(.*)` \| `(.*)` \| `(.*)` \| (\w+) \|$", re.MULTILINE)
SHOP = """
    namespace = "shop"
    [routes.emails]
    bind = [{ exchange = "amq.topic", key = "order.*" }]
    retry = { attempts = 2, first = "100ms" }
"""
HANDLERS = """
    from twopool import App

    app = App()

    @app.handler("emails")
    async def send(message):
        raise RuntimeError("down")
"""


@pytest.fixture(scope="module")
def node():
    with quickly_sampling_node() as started:
        yield started


@pytest.fixture
def users(node, url, client, write):
    """The environment of each role."""
    write("twopool.toml", SHOP)
    write("handlers.py", HANDLERS)
    api = str(URL(node.management_url).with_user(None))
    names, environments = [], {}
    for role, *patterns, tag in ROW.findall((ROOT / "docs/reference/permissions.md").read_text()):
        names.append(name := f"{role}-{secrets.token_hex(4)}")
        node.api("PUT", "users", name, body={"password": "pw", "tags": tag.replace("none", "")})
        patterns = [pattern.replace(r"\|", "|") for pattern in patterns]
        rights = dict(zip(("configure", "write", "read"), patterns, strict=True))
        node.api("PUT", "permissions", client.vhost, name, body=rights)
        address = str(URL(url).with_user(name).with_password("pw"))
        environments[role] = {"TWOPOOL_URL": address, "TWOPOOL_MANAGEMENT_URL": api}
    yield environments
    for name in names:
        node.api("DELETE", "users", name)


def test_each_role_can_do_its_job(users, cli, spawn, client):
    assert cli("declare", env=users["declarer"]).returncode == 0
    for delay in ([], ["--delay", "200ms"]):
        assert cli("publish", "emails", "{}", *delay, env=users["producer"]).returncode == 0
    worker = spawn("run", "handlers:app", "--no-declare", env=users["worker"])
    eventually(lambda: client.count("shop.emails.parked") == 2)
    assert worker.stop() == 0

    check = cli("declare", "--check", env=users["checker"])
    assert (check.returncode, "Not checked" in check.stdout) == (0, False)


def test_an_operator_steers_a_worker_that_keeps_a_schedule(users, cli, spawn, write, client):
    write("twopool.toml", SHOP + '    [schedules.often]\n    route = "emails"\n    every = "1s"')
    cli("declare", env=users["declarer"])
    worker = spawn("run", "handlers:app", "--no-declare", env=users["worker"])
    eventually(lambda: client.count("shop.emails.parked"))
    assert cli("pause", "emails", env=users["operator"]).returncode == 0
    worker.wait_for("paused 'route emails'")
    status = json.loads(cli("status", "--json", env=users["operator"]).stdout)
    assert (status["warnings"], status["not_checked"], len(status["workers"])) == ([], None, 1)
    for command in ("waiting list", "parked replay emails", "resume emails"):
        assert cli(*command.split(), env=users["operator"]).returncode == 0
    assert "grant" not in worker.output


def test_a_worker_with_the_first_releases_permissions_runs_and_says_what_it_lacks(
    users, cli, spawn, client, node
):
    cli("declare", env=users["declarer"])
    rights = {
        "configure": "^$",
        "write": r"^shop(\.delay\.\d+)?$",
        "read": r"^shop\.[^.]+\.(primary|secondary|suspect)$",
    }
    node.api(
        "PUT", "permissions", client.vhost, URL(users["worker"]["TWOPOOL_URL"]).user, body=rights
    )
    worker = spawn("run", "handlers:app", "--no-declare", env=users["worker"])
    client.publish("shop", "emails", 1)
    eventually(lambda: client.count("shop.emails.parked") == 1)
    assert (
        r"may miss one: grant its user configure, write and read on ^shop\.fleet" in worker.output
    )
    assert "does not report, and may ignore pauses" in cli("status", env=users["operator"]).stdout
    assert "grant its user" in cli("pause", "emails", env=users["producer"]).stderr
    assert worker.stop() == 0


def test_a_declarer_can_migrate(users, cli, write, client):
    cli("declare", env=users["declarer"])
    client.publish("shop", "emails", b"kept")
    write("twopool.toml", SHOP + '    primary.demote_after = "1h"')
    assert cli("declare", "--migrate", env=users["declarer"]).returncode == 0
    assert [message.body for message in client.take("shop.emails.primary")] == [b"kept"]


def test_a_missing_permission_is_one_line(users, cli):
    result = cli("declare", env=users["worker"])
    assert result.returncode == 1
    assert re.fullmatch(
        r"Error: .*access to exchange 'shop[.\w]*' .* refused for user .*\n", result.stderr
    )


async def test_a_worker_can_count_its_queue_but_a_lock_takes_more(users, cli, client):
    await asyncio.to_thread(cli, "declare", env=users["declarer"])
    client.publish_many("shop", "emails", range(3))
    async with RabbitSession([URL(users["worker"]["TWOPOOL_URL"])], "test") as session:
        for queue, backlog in (("shop.emails.primary", 3), ("shop.emails.secondary", 0)):
            assert await (await session.subscribe(queue, lambda _: None)).backlog() == backlog
        with pytest.raises(Rejected) as refusal:
            await session.try_lock("shop.lock")
        assert (refusal.value.code, session.reconnects) == (403, 0)
