import subprocess

import pytest

from tests.faults.rig import open_gate
from tests.support import eventually
from tests.support.probes import Probe

ROUTES = """
[routes.work]
[routes.plain]
[routes.prices]
kind = "reference"
dedup = { key = "json:key" }
buffer = { size = 10, max_wait = "100ms" }
"""


@pytest.fixture
def probe(free_port):
    return Probe(free_port)


@pytest.mark.parametrize("options", [("--processes", n) for n in (0, 2)], ids=str)
def test_metrics_agree_with_the_ledger(rig, ledger, probe, options):
    rig.configure(ROUTES)
    rig.start("--http", probe.port, *options)
    eventually(lambda: probe.ready)
    mixed = [{}] * 200 + [{"fail": 1}] * 30 + [{"fail": 9}] * 7 + [{"do": "park"}] * 5
    sent = {route: rig.send_all(mixed, route) for route in ("work", "plain")}
    sent["prices"] = rig.send_all([{"key": f"k{n % 5}"} for n in range(300)], "prices")
    rig.settle()
    ends = ("succeeded", "parked", "folded")
    eventually(
        lambda: sum(probe.sum("messages_total", outcome=o) for o in ends) == len(ledger.sent)
    )
    retries = sum(run.attempt > 1 for id in ledger.sent for run in ledger.runs(id))
    eventually(lambda: probe.sum("messages_total", outcome="retried") == retries)

    for route, ids in sent.items():
        runs = [run for id in ids for run in ledger.runs(id)]
        successes, parked = sum(map(ledger.successes, ids)), len(ledger.parked.keys() & ids)
        assert {o: probe.sum("messages_total", route=route, outcome=o) for o in ends} == {
            "succeeded": successes,
            "parked": parked,
            "folded": len(ids) - successes - parked,
        }
        retried = probe.sum("messages_total", route=route, outcome="retried")
        assert retried == sum(run.attempt > 1 for run in runs)
        for pool in ("primary", "secondary"):
            count = sum(run.pool == pool for run in runs)
            assert probe.sum("runs_total", route=route, pool=pool) == count
            assert probe.sum("wait_seconds_count", route=route, pool=pool) == count
    assert probe.sum("parked_total", reason="exhausted") == 14
    assert probe.sum("parked_total", reason="rejected") == 10
    assert probe.sum("handler_seconds_count", route="work") == 242 + 30 + 14
    assert probe.sum("batch_size_sum") == probe.sum("runs_total", route="prices")
    assert probe.sum("flushes_total") >= probe.sum("batch_size_count") > 0

    text = probe.get("/metrics")[1]
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert lint.returncode == 0, lint.stderr


def test_without_its_broker_a_worker_is_live_but_not_ready(rig, proxy, probe):
    rig.configure()
    rig.worker("--http", probe.port, url=proxy.url)
    eventually(lambda: probe.ready)
    proxy.refusing = True
    proxy.cut()
    eventually(lambda: probe.sum("consumers") == 0)
    status, why = probe.get("/readyz")
    assert (status, probe.live) == (503, True)
    assert "the primary pool of route work is not consuming" in why

    proxy.refusing = False
    eventually(lambda: probe.ready)
    assert probe.sum("reconnects_total") == probe.sum("consumers") == 2


def test_slots_and_the_breaker_show_their_state(rig, ledger, probe):
    rig.configure('[routes.work]\nbreaker = { failures = 2, cooldown = "1h" }')
    worker = rig.worker("--http", probe.port)
    held = rig.send_all([{"gate": "go"}] * 3)
    eventually(lambda: ledger.started(held))
    eventually(lambda: probe.sum("slots_in_use") == 3)
    assert (probe.sum("slots", pool="primary"), probe.sum("breaker_open")) == (16, 0)

    rig.send_all([{"fail": 1}] * 2)
    worker.wait_for("the breaker of work opened")
    assert probe.sum("breaker_open") == 1
    open_gate("go")
    worker.wait_for("the breaker of work closed")
    eventually(lambda: probe.sum("slots_in_use") == probe.sum("breaker_open") == 0)


def test_a_pool_that_is_stuck_is_not_live(rig, probe):
    rig.configure('[routes.plain]\ntimeout = "50ms"\nprimary = { concurrency = 100 }')
    rig.start("--http", probe.port, "--pool", "primary", "--processes", 0)
    eventually(lambda: probe.ready)
    assert probe.live
    rig.send_all([{"do": "hang"}] * 200, "plain")
    eventually(lambda: not probe.live)
    assert "primary pool of route plain is stuck" in probe.get("/healthz")[1]
    assert probe.sum("hung_runs") == 200
