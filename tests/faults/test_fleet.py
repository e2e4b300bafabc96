"""Several workers on routes that need one view: owners, limits, groups, and Redis going away."""

import os
import random
import signal
import time

import pytest
from redis import Redis

from tests.faults.ledger import most_at_once
from tests.faults.rig import open_gate, queue
from tests.support import eventually
from tests.support.probes import Probe

CAPPED = """
    [routes.work]
    group = { key = "json:customer", concurrency = 3 }
    limit = { concurrency = 7 }
"""
REFERENCES = '[routes.work]\nkind = "reference"\ndedup = { key = "json:key" }'
GROUPED = '[routes.work]\ngroup = { key = "json:customer" }'


@pytest.fixture
def shared(redis_server, monkeypatch):
    monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_server.url)
    return redis_server


@pytest.fixture(params=["an owner", "Redis"])
def any_view(request):
    return request.getfixturevalue("shared") if request.param == "Redis" else None


def start(rig, count=2, *options, **keywords):
    workers = [rig.start(*options, **keywords) for _ in range(count)]
    for worker in workers:
        worker.wait_for("ready")
    return workers


def owner_first(rig, workers):
    owner = rig.prove_working().worker
    return sorted(workers, key=lambda worker: worker.pid != owner)


def stale_keys(ledger):
    """A run reads as it begins and writes as it ends, so the last to end must have read last."""
    last = {run.key: run for run in ledger.done()}
    return {
        sent.key for sent in ledger.sent.values() if sent.key and last[sent.key].began < sent.at
    }


def update_keys(rig, keys, chance):
    for _ in range(3):
        rig.send_all([{"key": f"k{n}", "sleep": chance.random() / 10} for n in keys])


def test_two_workers_reach_both_caps_and_pass_neither(rig, ledger, any_view):
    rig.configure(CAPPED)
    start(rig)
    rig.send_all([{"customer": "alone", "sleep": 0.1}] * 12)
    rig.settle()
    assert most_at_once(ledger.done()) == 3
    for key in ("work", "work.secondary"):
        rig.send_all([{"customer": n % 4, "sleep": 0.1} for n in range(60)], key)
    rig.settle()
    runs = ledger.done()
    assert most_at_once(runs) == 7
    assert max(most_at_once([r for r in runs if r.group == str(n)]) for n in range(4)) <= 3
    assert len({run.worker for run in runs}) == (2 if any_view else 1)
    assert {run.attempt for run in runs} == {1}


def test_two_workers_share_one_rate(rig, ledger, any_view):
    rig.configure(
        '[routes.work]\nlimit = { rate = "30/s" }\ngroup = { key = "json:c", rate = "10/s" }'
    )
    start(rig)
    for groups, rate in ((1, 10), (6, 30)):
        began = time.time()
        rig.send_all([{"c": f"{groups}/{n % groups}"} for n in range(2 * rate)])
        rig.settle()
        times = sorted(run.began for run in ledger.done() if run.began > began)
        assert all(at - began >= (index - 1) / rate for index, at in enumerate(times))


@pytest.mark.parametrize("processes", [(2, 1), (1, 2)], ids=["two workers", "two processes"])
def test_with_no_redis_no_reference_ends_stale(rig, ledger, processes):
    rig.configure(REFERENCES)
    start(rig, processes[0], "--processes", processes[1])
    chance = random.Random(1)
    for first in range(0, 200, 10):
        update_keys(rig, range(first, first + 10), chance)
    rig.settle()
    assert not stale_keys(ledger)


@pytest.mark.parametrize("fault", ["kill", "pause", "flush"])
def test_no_reference_ends_stale_when_redis_fails_in_the_middle(rig, ledger, shared, fault):
    rig.configure(REFERENCES)
    workers, chance, keys = start(rig), random.Random(1), iter(range(0, 10**6, 5))

    def keep_updating(until):
        eventually(lambda: update_keys(rig, range(n := next(keys), n + 5), chance) or until())

    def count(text):
        return sum(worker.output.count(text) for worker in workers)

    keep_updating(lambda: len(ledger.done()) > 50)
    if fault == "flush":
        shared.flush()
    else:
        shared.kill() if fault == "kill" else os.kill(shared.pid, signal.SIGSTOP)
        keep_updating(lambda: count("owns route work"))
        rig.prove_working()
        shared.start() if fault == "kill" else os.kill(shared.pid, signal.SIGCONT)
        keep_updating(lambda: count("store is back") == count("store is down"))
    since = len(ledger.done())
    keep_updating(lambda: len({run.worker for run in ledger.done()[since:]}) == 2)
    rig.settle()
    eventually(lambda: not stale_keys(ledger))


def test_while_redis_is_away_a_limit_is_not_multiplied(rig, ledger, shared):
    rig.configure(CAPPED)
    start(rig)
    orders = [{"customer": n % 5, "sleep": 0.1} for n in range(100)]
    for fault in (shared.kill, shared.start):
        before = len(ledger.done())
        rig.send_all(orders)
        eventually(lambda before=before: len(ledger.done()) > before + 10)
        fault()
        rig.settle()
    assert most_at_once(ledger.done()) == 7
    with Redis.from_url(shared.url) as admin:
        eventually(lambda: not admin.keys("*:runs"))


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_standby_takes_over_and_loses_nothing(rig, ledger, ending):
    rig.configure(CAPPED)
    owner, standby = owner_first(rig, start(rig))
    rig.send_all([{"customer": n % 5, "sleep": 0.1} for n in range(100)])
    eventually(lambda: len(ledger.done()) > 10)
    getattr(owner, ending)()
    rig.settle()
    assert rig.prove_working().worker == standby.pid
    assert (most_at_once(ledger.done()), ledger.parked) == (7, {})


def test_a_run_that_outlives_its_owners_connection_is_followed_by_another(rig, ledger, proxy):
    rig.configure(REFERENCES)
    (owner,) = start(rig, 1, url=proxy.url)
    start(rig, 1)
    late = rig.send(key="k", gate="go", gate_again="twopool.toml")
    eventually(lambda: ledger.started([late]))
    proxy.refusing = True
    proxy.cut()
    newer = rig.send(key="k")
    eventually(lambda: not rig.gap())
    open_gate("go")
    eventually(lambda: any(run.worker == owner.pid for run in ledger.done()))
    proxy.refusing = False
    eventually(lambda: ledger.done()[-1].began > ledger.sent[newer].at)


def test_owned_routes_spread_over_the_workers_and_standbys_are_ready(rig, free_port):
    names = ["work", "b", "c", "d"]
    rig.configure("".join(f'[routes.{name}]\nkind = "reference"\n' for name in names))
    start(rig, 1)
    start(rig, 1, "--http", free_port)
    eventually(lambda: Probe(free_port).sum("owner") == 2)
    assert Probe(free_port).ready
    assert len({rig.prove_working(name).worker for name in names}) == 2


def test_one_pool_of_a_route_that_needs_an_owner_is_refused_with_the_fix(rig):
    rig.configure(REFERENCES)
    worker = rig.start("--pool", "primary")
    assert worker.wait() == 2
    assert "TWOPOOL_DEDUP_URL" in worker.output


def overflowed(rig):
    return sum(rig.client.count(queue("primary", f"work:overflow-{n}")) for n in range(8))


def test_a_quiet_group_passes_a_flood_that_waits_in_the_broker(rig, ledger):
    rig.configure(GROUPED)
    start(rig, 1)
    flood = rig.send_all([{"customer": "big", "gate": "go"}] * 3000)
    quiet = rig.send(customer="small")
    eventually(lambda: ledger.handled([quiet]))
    eventually(lambda: overflowed(rig) > 2900)
    assert sum(bool(ledger.runs(id)) for id in flood) == 12
    open_gate("go")
    rig.settle()
    assert ledger.duplicates == 0


def test_turning_groups_on_and_off_strands_nothing(rig, ledger, cli, management_url):
    rig.configure()
    (before,) = start(rig, 1)
    rig.configure(GROUPED)
    (grouped,) = start(rig, 1, "--grace", 0)
    rig.send_all([{"customer": "big", "gate": "go"}] * 500)
    eventually(lambda: overflowed(rig) > 300)
    assert grouped.stop() == 0
    open_gate("go")
    rig.settle()

    assert before.stop() == 0
    rig.send_all([{}] * 50, "work:overflow-3.secondary")
    rig.configure()
    start(rig, 1)
    rig.settle()
    checked = cli("declare", "--check")
    assert (checked.returncode, "lab.work:overflow-3.secondary" in checked.stdout) == (3, True)


def test_a_dead_group_parks_nothing_and_goes_on_when_it_is_back(rig, ledger, any_view):
    rig.configure(
        '[routes.work]\ngroup = { key = "json:c", breaker = { failures = 5, cooldown = "500ms" } }'
    )
    start(rig)
    dead = rig.send_all([{"c": "dead", "fail_until": "back"}] * 500)
    eventually(lambda: rig.client.count(queue("secondary", "work:stopped")) > 450)
    alive = rig.send(c="alive", fail=1)
    eventually(lambda: ledger.handled([alive]))
    assert sum(len(ledger.runs(id)) for id in dead) < 100
    open_gate("back")
    rig.settle()
    assert not ledger.parked
