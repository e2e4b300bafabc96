"""What operators and producers do to a broker that a worker is using."""

import secrets
from contextlib import suppress

import psutil
import pytest
from pamqp.commands import Queue
from yarl import URL

from tests.faults.rig import NAMESPACE, open_gate, queue
from tests.support import eventually
from tests.support.client import Refused
from tests.support.nodes import close_connections
from tests.support.probes import Probe
from twopool.config import load_config
from twopool.topology import plan

MIB = 1 << 20


def memory(worker):
    total = worker.memory
    for process in worker.descendants:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def test_large_messages_after_many_small_ones_keep_to_the_byte_limit(rig, ledger):
    rig.configure(
        "[routes.work]\nprimary.concurrency = 2\nsecondary.concurrency = 1\n[routes.other]"
    )
    worker = rig.worker()
    rig.prove_working()
    idle = memory(worker)
    worker.stop()
    rig.send_all([{}] * 6000)
    large = [rig.send(gate="open", pad="x" * 8 * MIB) for _ in range(50)]
    worker = rig.worker()

    # Not always the first two: runs that are taken back from a slow process can be overtaken.
    eventually(lambda: sum(ledger.started([id]) for id in large) == 2)
    rig.prove_working("other")
    open_gate("open")

    samples = []
    eventually(lambda: samples.append(memory(worker)) or not rig.gap())
    assert max(samples) - idle < 250 * MIB  # of 400
    assert [[run.pool for run in ledger.runs(id)] for id in large] == [["primary"]] * 50


def test_a_queue_that_is_deleted_and_at_once_made_again_is_read_and_bound(rig, tmp_path):
    rig.configure('[routes.work]\nbind = [{ exchange = "amq.topic", key = "order.*" }]')
    items = plan.everything(load_config(tmp_path / "twopool.toml"))
    primary = next(item for item in items if getattr(item, "name", "") == queue("primary"))
    worker = rig.worker()
    rig.prove_working()

    rig.client.delete_queue(primary.name)
    rig.client.declare_queue(primary.name, dict(primary.arguments))

    def is_bound():
        try:
            return rig.send_all([{}], "order.new", exchange="amq.topic")
        except Refused:
            return False

    eventually(is_bound)
    rig.settle()
    assert worker.alive


def test_a_worker_is_ready_only_if_the_broker_took_its_bindings(rig, write, free_port, cli):
    key = "#.a.#.b.#"
    rig.configure("[routes.work]\n[routes.other]")
    rig.client.declare_queue("trial")
    try:
        rig.client.call(Queue.Bind(queue="trial", exchange="amq.topic", routing_key=key))
        reason = None
    except Refused as refusal:  # from RabbitMQ 4.3
        reason = str(refusal)
    rig.client.delete_queue("trial")
    rig.client.delete_queue(queue("primary", "other"))
    binds = ", ".join(f'{{ exchange = "amq.topic", key = "{each}" }}' for each in (key, "fine"))
    write(
        "twopool.toml",
        f'namespace = "{NAMESPACE}"\n[routes.work]\nbind = [{binds}]\n[routes.other]',
    )
    rig.worker("--http", f"127.0.0.1:{free_port}")

    rig.prove_working("other")
    rig.send_all([{}], "fine", exchange="amq.topic")
    if reason is None:
        eventually(lambda: Probe(free_port).ready)
        rig.send_all([{}], "x.a.y.b", exchange="amq.topic")
    else:
        status, text = Probe(free_port).get("/readyz")
        assert (status, reason in text, key in text) == (503, True, True)
    rig.settle()
    declared = cli("declare")
    assert declared.returncode == (3 if reason else 0)
    assert (reason or "") in declared.stderr


@pytest.fixture
def user(node, rig):
    name, rights = secrets.token_hex(4), dict.fromkeys(["configure", "write", "read"], ".*")
    node.api("PUT", "users", name, body={"password": "old", "tags": ""})
    node.api("PUT", "permissions", rig.client.vhost, name, body=rights)
    yield name
    node.api("DELETE", "users", name)


@pytest.mark.parametrize("others", ["", ",amqp://127.0.0.1:{port}/{vhost}"])
def test_a_worker_whose_password_was_changed_exits(rig, node, user, free_port, others):
    rig.configure()
    url = str(URL(rig.url).with_user(user).with_password("old"))
    worker = rig.worker(url=url + others.format(port=free_port, vhost=rig.client.vhost))

    node.api("PUT", "users", user, body={"password": "new", "tags": ""})
    close_connections(node, rig.client.vhost, expected=2)

    assert worker.wait() == 1
    assert "refused the login" in worker.output
    assert "Traceback" not in worker.output


def test_a_refused_repair_makes_that_route_unready_with_the_reason(rig, node, user, free_port):
    rig.configure("[routes.work]\n[routes.other]")
    url = str(URL(rig.url).with_user(user).with_password("old"))
    rig.worker("--http", f"127.0.0.1:{free_port}", url=url)
    rights = {"configure": ".*", "write": r"^(?!lab\.other\.primary)", "read": ".*"}
    node.api("PUT", "permissions", rig.client.vhost, user, body=rights)
    close_connections(node, rig.client.vhost, expected=2)  # they remember what was allowed

    eventually(lambda: "ACCESS_REFUSED" in Probe(free_port).get("/readyz")[1])
    rig.client.delete_queue(queue("primary"))
    eventually(lambda: rig.client.consumers(queue("primary")))

    node.api("PUT", "permissions", rig.client.vhost, user, body=rights | {"write": ".*"})
    eventually(lambda: Probe(free_port).ready)
    rig.prove_working()


def test_a_long_timeout_is_asked_of_the_broker_or_refused_with_what_to_set(rig, node, monkeypatch):
    rig.configure('[routes.work]\ntimeout = "1h"')
    worker = rig.start()
    if tuple(map(int, node.version.split(".")[:2])) >= (4, 3):

        def of_the_route():
            consumers = node.api("GET", "consumers", rig.client.vhost)
            return [each for each in consumers if each["queue"]["name"].startswith("lab.work.")]

        timeouts = {each["arguments"]["x-consumer-timeout"] for each in eventually(of_the_route)}
        assert timeouts == {4_200_000}
    else:
        assert worker.wait() == 2
        assert "consumer_timeout = 4200000" in worker.output
        assert 'ack_timeout = "1h10m"' in worker.output
        monkeypatch.setenv("TWOPOOL_ACK_TIMEOUT", "1h10m")
        rig.start()
    rig.prove_working()
