"""The worked topologies in topology/prices and topology/storefront."""

import importlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

from tests.support import eventually
from tests.support.commands import ROOT
from twopool.devbroker.processes import is_listening
from twopool.testing import Harness

PRICES, STOREFRONT = ROOT / "topology" / "prices", ROOT / "topology" / "storefront"


@pytest.fixture
def load(monkeypatch):
    """Import a topology's module. They all use the same names, so none may stay imported."""

    def load(folder, module):
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module(module)

    yield load
    for name in ("handlers", "database", "web"):
        sys.modules.pop(name, None)


def views():
    with closing(sqlite3.connect("views.db")) as database, suppress(sqlite3.OperationalError):
        return dict(database.execute("SELECT page, count(*) FROM views GROUP BY page"))


def menu():
    return json.loads(Path("menu.json").read_text()) if Path("menu.json").exists() else {}


def test_a_burst_of_costs_is_one_batch_and_the_last_change_gets_a_run(load):
    web = load(PRICES, "web")
    with Harness(web.app) as harness:
        for cents in range(100, 1001, 100):
            for sku in ("tea", "rye"):
                web.set_cost(sku, web.Amount(cents=cents))
        harness.advance("100ms")
        (run,) = harness.runs
        assert [(each.data.sku, each.copies) for each in run.messages] == [("tea", 10), ("rye", 10)]
        assert web.get_price("tea") == web.get_price("rye") == {"cents": 1300}

        web.set_cost("tea", web.Amount(cents=10))
        harness.drain()
        assert harness.runs[1].at >= run.at + 2
        assert web.get_price("tea") == {"cents": 13}


def test_fastapi_publishes_to_its_embedded_worker_and_stops_it(client, spawn, free_port):
    server = spawn(
        *("-m", "uvicorn", "web:api", "--app-dir", PRICES, "--port", free_port),
        program=sys.executable,
    )
    eventually(lambda: is_listening(free_port) or not server.alive)
    with httpx.Client(base_url=f"http://127.0.0.1:{free_port}", timeout=60, trust_env=False) as api:
        assert api.get("/prices/tea").status_code == 404
        for cents in (100, 200, 300):
            assert api.put("/costs/tea", json={"cents": cents}).status_code == 202
        eventually(lambda: api.get("/prices/tea").json() == {"cents": 390})
    server.stop()

    assert "Application shutdown complete" in server.output
    assert "Traceback" not in server.output
    eventually(lambda: not client.consumers("prices.reprice.primary"))


def test_signals_fold_while_each_view_counts_once_even_if_redelivered(load, write):
    write("catalog.json", '[{"name": "sencha", "category": "tea"}]')
    with Harness(load(STOREFRONT, "handlers").app) as harness:
        harness.redeliver("views")
        for number in range(20):
            harness.send("amq.topic", "catalog.changed", b"")
            harness.send("amq.topic", "page.home.viewed", {"id": str(number), "page": "home"})
        harness.drain()

        assert len([run for run in harness.runs if run.route == "refresh"]) == 2
        assert [len(run.messages) for run in harness.runs if run.route == "views"] == [20, 20]
    assert menu() == {"tea": ["sencha"]}
    assert views() == {"home": 20}


@pytest.mark.skipif(not shutil.which("npm") and not os.environ.get("CI"), reason="needs Node.js")
def test_a_producer_in_node_feeds_both_routes(url, spawn):
    shutil.copytree(STOREFRONT, ".", dirs_exist_ok=True)
    worker = spawn("run", "handlers:app")
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run(install, check=True)
    worker.wait_for("ready")
    subprocess.run(["node", "producer.mjs"], check=True)

    eventually(lambda: views() == {"home": 199, "offer": 1})
    eventually(lambda: sum(map(len, menu().values())) == 50)
    assert worker.stop() == 0
