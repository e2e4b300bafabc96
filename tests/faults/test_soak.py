"""Waves of messages, each met by a fault, in a seeded order. `--long-soak` runs the long form.

Two workers share the load. One is killed, stopped and paused; the other lives through it all, and
its memory is watched.
"""

import os
import random
import signal
import statistics
import time

import psutil
import pytest

from tests.faults.rig import queue
from tests.support import eventually
from tests.support.nodes import QUICK_DEAD_LETTERS, close_connections, crash, memory_alarm
from twopool.devbroker.node import throwaway_node

PLAIN = "[routes.work]\n[routes.idle]"
ORDERED = """
    [routes.work]
    order = { key = "json:order" }
    group = { key = "json:customer", concurrency = 8 }
    [routes.idle]
"""
GROUPED = ORDERED.replace('order = { key = "json:order" }', "limit = { concurrency = 24 }")
FOLDING = """
    [routes.work]
    buffer = { size = 50, max_wait = "100ms" }
    dedup = { key = "json:id", window = "10s" }
    [routes.references]
    kind = "reference"
    buffer = { size = 50, max_wait = "100ms" }
    dedup = { key = "json:key", window = "500ms" }
    [routes.idle]
"""


MOST_BEHIND = 6000  # messages, so that memory is measured in a steady state
FORMS = {"plain": PLAIN, "folding": FOLDING, "grouped": GROUPED, "ordered": ORDERED}


@pytest.fixture
def node():
    with throwaway_node(advanced=QUICK_DEAD_LETTERS) as own:
        yield own


def work_off(rig, leave=0):
    """A route with limits falls behind the waves. It may take its time, but not stand still."""
    while (left := len(rig.gap())) > leave:
        rig.settle(leave=max(left - 100, leave))


def pause(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    time.sleep(0.5)
    os.kill(pid, signal.SIGCONT)


class Storm:
    """Each fault checks that it happened, and returns once its cause is gone."""

    def __init__(self, rig, node, proxy, redis):
        self.rig, self.node, self.proxy, self.redis = rig, node, proxy, redis
        self.survivor = rig.start(url=proxy.url)
        self.victim = rig.start(url=proxy.url)

    def wait_for_both_workers(self):
        unseen = {self.survivor.pid, self.victim.pid}

        def both_answer():
            assert self.survivor.alive
            assert self.victim.alive
            probes = self.rig.send_all([{"sleep": 0.01}] * 4, "idle")
            eventually(lambda: self.rig.ledger.handled(probes))
            unseen.difference_update(self.rig.ledger.runs(id)[-1].worker for id in probes)
            return not unseen

        eventually(both_answer)

    def kill_worker(self):
        assert self.victim.kill() == -signal.SIGKILL
        self.victim = self.rig.start(url=self.proxy.url)

    def kill_handler_processes(self):
        pools = ("idle", "idle.secondary")
        runs = [self.rig.prove_working(pool) for pool in pools]
        for run in runs:
            os.kill(run.pid, signal.SIGKILL)
        for pool, killed in zip(pools, runs, strict=True):
            assert self.rig.prove_working(pool).pid != killed.pid

    def stop_worker(self):
        assert self.victim.stop() == 0
        self.victim = self.rig.start(url=self.proxy.url)

    def pause_worker(self):
        pause(self.victim.pid)

    def cut(self):
        assert self.proxy.cut()

    def stall_then_cut(self):
        assert self.proxy.stall()
        time.sleep(0.5)
        self.proxy.cut()

    def slow_network(self):
        self.proxy.delay = 0.1
        began = time.monotonic()
        self.rig.prove_working("idle")
        assert time.monotonic() - began >= 0.1
        self.proxy.delay = 0

    def close_from_broker(self):
        close_connections(self.node, self.rig.client.vhost, expected=4)

    def delete_queue(self):
        self.rig.client.delete_queue(queue("secondary", "idle"))
        eventually(lambda: self.rig.client.consumers(queue("secondary", "idle")))

    def alarm(self):
        with memory_alarm(self.node):
            time.sleep(0.3)

    def crash_node(self):
        crash(self.node)
        self.node.start()
        self.rig.reconnect()

    def pause_redis(self):
        pause(self.redis.pid)

    def flush_redis(self):
        self.redis.flush()

    def kill_redis(self):
        self.redis.kill()
        self.rig.send_all([{"customer": "noisy"}] * 10)  # in case the wave is over already
        work_off(self.rig)
        self.redis.start()


FAULTS = [
    Storm.kill_worker,
    Storm.kill_handler_processes,
    Storm.stop_worker,
    Storm.pause_worker,
    Storm.cut,
    Storm.stall_then_cut,
    Storm.slow_network,
    Storm.close_from_broker,
    Storm.delete_queue,
    Storm.alarm,
    Storm.crash_node,
]


def send_wave(rig, chance, number, size, folding):
    """Returns the ids that can only end up parked."""
    failures = chance.choices([0, 1, 2, 99], weights=[80, 15, 4, 1], k=size)
    orders = [{"sleep": 0.02, "fail": count} for count in failures]
    for order in orders:  # one customer is noisy, and each key spans several waves
        order["order"] = key = number // 3 * 100 + chance.randrange(100)
        order |= {"customer": key % 100 if key % 2 else "noisy"}
    if folding:
        # Each key is in two waves, so a success in the first must not cover the second.
        keys = [f"{number + chance.randrange(2)}/{chance.randrange(50)}" for _ in range(size // 2)]
        rig.send_all([{"key": key, "fail": chance.randrange(2)} for key in keys], "references")
        orders = orders[size // 2 :]
    ids = rig.send_all(orders)
    return {id for id, each in zip(ids, orders, strict=True) if each["fail"] == 99}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("form", FORMS)
def test_mixed_faults_lose_nothing(
    rig, ledger, node, proxy, redis_server, request, monkeypatch, form
):
    rounds = 10 if request.config.getoption("--long-soak") else 1
    size = 2000 if rounds > 1 and form in ("plain", "folding") else 500  # the others have limits
    chance = random.Random(7)
    faults = chance.sample(FAULTS * rounds, len(FAULTS) * rounds)
    folding = form == "folding"
    if form in ("folding", "grouped"):
        monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_server.url)
        for fault in [Storm.pause_redis, Storm.flush_redis] * rounds:
            faults.insert(chance.randrange(len(faults)), fault)
        faults.insert(len(faults) // 2, Storm.kill_redis)
    rig.configure(FORMS[form])
    storm = Storm(rig, node, proxy, redis_server)
    doomed, memory = set(), []

    for number, fault in enumerate(faults):
        storm.wait_for_both_workers()
        doomed |= send_wave(rig, chance, number, size, folding)
        fault(storm)
        work_off(rig, leave=MOST_BEHIND)
        memory.append(storm.survivor.memory / 1e6)
    work_off(rig)

    third = len(memory) // 3
    middle, last = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    blamed = [raw.header("twopool-reason") for id, raw in ledger.parked.items() if id not in doomed]
    print(
        f"{len(ledger.sent)} messages, {len(faults)} faults, none lost, {len(doomed)} parked,"
        f" {len(blamed)} blamed, {ledger.duplicates} duplicates; memory in MB: {memory[0]:.0f}"
        f" after the first fault, {middle:.0f} in the middle third, {last:.0f} in the last"
    )
    assert doomed <= set(ledger.parked)
    # A healthy suspect is parked if three more faults meet it, which takes a long soak.
    assert blamed == ["crashed"] * min(len(blamed), rounds // 2)
    if form == "ordered":  # a key that went back may still be catching up
        eventually(lambda: not ledger.out_of_order())
    assert last - middle < 10
