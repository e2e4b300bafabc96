"""Order per key, with real workers that are killed, stopped and cut off."""

import os
import random
import signal

import pytest

from tests.faults.rig import open_gate, queue
from tests.support import eventually
from tests.support.probes import Probe

ORDERED = '[routes.work]\norder = { key = "json:order" }\n'
SLOW_RETRY = ORDERED + 'retry = { first = "10m", longest = "10m" }'


def start(rig, *options, **keywords):
    worker = rig.start(*options, **keywords)
    worker.wait_for("ready")
    return worker


def send_keys(rig, keys, count, sleep=0):
    chance = random.Random(1)
    failures = iter(chance.choices([0, 1, 2], [80, 15, 5], k=keys * count))
    names = chance.sample(list(range(keys)) * count, keys * count)
    rig.send_all([{"order": name, "fail": next(failures), "sleep": sleep} for name in names])


def stored(rig):
    return sum(rig.client.count(queue("primary", f"work:overflow-{n}")) for n in range(8))


def test_with_two_workers_and_failures_none_is_out_of_order(rig, ledger):
    rig.configure(ORDERED)
    start(rig), start(rig)
    send_keys(rig, 100, 20)
    rig.settle()
    assert (ledger.out_of_order(), ledger.duplicates, ledger.parked) == ({}, 0, {})


def test_order_holds_while_owners_and_their_processes_are_killed_and_stopped(rig, ledger, proxy):
    rig.configure(ORDERED)
    workers = {each.pid: each for each in [start(rig, url=proxy.url) for _ in range(2)]}
    send_keys(rig, 100, 10, sleep=0.02)
    for fault in ("kill", "process", "stop", "cut", "kill"):
        before = len(ledger.done())
        send_keys(rig, 100, 4, sleep=0.02)  # however much ran during the last fault
        eventually(lambda before=before: len(ledger.done()) > before + 150)
        run = ledger.done()[-1]
        if fault == "process":
            os.kill(run.pid, signal.SIGKILL)
        elif fault == "cut":
            assert proxy.cut()
        else:
            getattr(workers.pop(run.worker), fault)()
            new = rig.start(url=proxy.url)
            workers[new.pid] = new
    rig.settle()
    eventually(lambda: not ledger.out_of_order())
    assert not ledger.parked


def test_a_blocked_keys_followers_rest_in_the_broker_and_outlast_its_owner(
    rig, ledger, cli, free_port
):
    rig.configure(SLOW_RETRY)
    first, probe = start(rig, "--http", free_port), Probe(free_port)
    rig.send(order="blocked", fail=1)
    rig.send_all([{"order": "blocked"}] * 5000)
    other = rig.send(order="other")
    eventually(lambda: ledger.handled([other]) and stored(rig) == 5000)
    rig.prove_working()
    eventually(lambda: probe.sum("messages_total", outcome="overflowed") in (5000, 5001))
    assert (probe.sum("blocked_keys"), probe.sum("followers")) == (1, 5000)
    assert "blocked" in cli("status").stdout

    first.kill()
    start(rig)
    rig.send(order="blocked")
    rig.prove_working()
    assert len(ledger.done()) == 3
    assert cli("waiting", "run", "work").returncode == 0
    rig.settle()
    assert not ledger.out_of_order()


def test_a_retry_may_wait_for_longer_than_a_delivery_may_be_held(rig, ledger, monkeypatch):
    monkeypatch.setenv("TWOPOOL_ACK_TIMEOUT", "3s")
    rig.configure(ORDERED + 'timeout = "1s"\nretry = { first = "4s" }')
    start(rig)
    rig.send(order="a", fail=1)
    rig.send_all([{"order": "a"}] * 50)
    eventually(lambda: stored(rig) == 50)
    rig.settle()
    assert (ledger.out_of_order(), ledger.duplicates) == ({}, 0)


def test_a_message_that_kills_its_process_is_parked_in_its_turn_and_a_replay_joins_last(
    rig, ledger, cli
):
    rig.configure(ORDERED)
    start(rig)
    orders = [{}, {"do": "crash"}, {"fail_until": "mended"}, {}]
    first, crashes, fails, last = rig.send_all([each | {"order": "a"} for each in orders])
    eventually(lambda: ledger.handled([last]))
    assert ledger.runs(crashes)[-1].began < ledger.runs(fails)[0].began
    open_gate("mended")
    assert cli("parked", "replay", "work", "--reason", "exhausted").returncode == 0
    rig.settle()
    assert [run.id for run in ledger.done()] == [first, last, fails]
    assert ledger.parked[crashes].header("twopool-reason") == "crashed"


def test_priorities_change_no_order_among_messages_that_wait_for_their_key(rig, ledger, cli):
    rig.configure(SLOW_RETRY)
    worker = start(rig)
    ids = [rig.send(order="a", fail=1)]
    eventually(lambda: ledger.started(ids))
    for priority in (0, 9, 4, 9):
        rig.send(order="a", properties={"priority": priority})
        rig.prove_working()
    eventually(lambda: stored(rig) == 4)
    worker.wait_for("its messages have different AMQP priorities")
    cli("waiting", "run", "work")
    rig.settle()
    assert not ledger.out_of_order()


def test_turning_order_on_and_off_with_messages_waiting_loses_nothing(rig, ledger, cli):
    unordered = '[routes.work]\nretry = { first = "10m", longest = "10m" }'
    rig.configure(unordered)
    before = start(rig)
    early = rig.send(order="a", fail=1)
    eventually(lambda: ledger.started([early]))
    rig.configure(SLOW_RETRY)
    ordered = start(rig)
    assert before.stop() == 0
    rig.send(order="a", fail=1)
    rig.send_all([{"order": "a"}] * 10)
    eventually(lambda: stored(rig) == 10)
    assert ordered.stop() == 0
    rig.configure(unordered)
    start(rig)
    cli("waiting", "run", "work")
    rig.settle()
    assert (ledger.duplicates, ledger.parked) == (0, {})


def test_a_pause_keeps_the_order_and_is_refused_for_one_pool(rig, ledger, cli):
    rig.configure(ORDERED)
    start(rig)
    send_keys(rig, 20, 30, sleep=0.05)
    eventually(ledger.done)
    assert "has `order`" in cli("pause", "work", "--pool", "secondary").stderr
    assert cli("pause", "work").returncode == 0
    eventually(lambda: not rig.client.consumers(queue("primary")))
    assert cli("resume", "work").returncode == 0
    rig.settle()
    assert (ledger.out_of_order(), ledger.duplicates) == ({}, 0)


@pytest.mark.parametrize("processes", ["0", "1"])
def test_a_thread_that_outlives_its_timeout_ends_before_its_key_goes_on(rig, ledger, processes):
    rig.configure(f'{ORDERED.replace("work", "plain")}timeout = "500ms"\n[routes.other]')
    start(rig, "--processes", processes)
    neighbour = rig.send("other", gate="end")  # so that the process is not replaced at once
    eventually(lambda: ledger.started([neighbour]))
    slow, next_one = rig.send_all(
        [{"order": "a", "do": "block once", "seconds": 3}, {"order": "a"}], "plain"
    )
    eventually(lambda: ledger.successes(slow) == 2 and ledger.successes(next_one))
    assert [run.id for run in ledger.done()] == [slow, slow, next_one]
