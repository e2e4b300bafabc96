"""Pairs of features that need real processes, or an operator's commands."""

import json

import pytest

from tests.faults.ledger import most_at_once
from tests.faults.rig import open_gate, queue
from tests.support import eventually

GROUPED = '[routes.work]\ngroup = { key = "json:customer", concurrency = 2 }\n'


def test_caps_and_order_hold_when_each_run_has_a_process_that_may_die(rig, ledger):
    rest = 'executor = "process"\nlimit = { concurrency = 3 }\norder = { key = "json:order" }'
    rig.configure(GROUPED + rest)
    rig.start().wait_for("ready")
    crashes = rig.send(customer=0, order=0, do="crash")
    orders = [{"customer": n % 2, "order": n % 6, "fail": n % 5 == 0} for n in range(30)]
    rig.send_all([each | {"sleep": 0.05} for each in orders])
    rig.settle()
    assert (ledger.out_of_order(), list(ledger.parked)) == ({}, [crashes])
    assert most_at_once(ledger.done()) <= 3
    for group in "01":
        assert most_at_once([run for run in ledger.done() if run.group == group]) <= 2


@pytest.mark.usefixtures("management_url")
def test_a_paused_groups_replay_waits_where_status_and_export_know_of_it(rig, ledger, cli):
    rig.configure(GROUPED)
    (worker := rig.start()).wait_for("ready")
    failed = rig.send(customer="c9", fail_until="mended")
    eventually(lambda: rig.client.count(queue("parked")) == 1)
    open_gate("mended")
    assert cli("pause", "work", "--group", "c9").returncode == 0
    worker.wait_for("paused")
    assert cli("parked", "replay", "work", "--group", "c9").returncode == 0
    rig.send_all([{"customer": "c9"}] * 9)
    eventually(lambda: rig.client.count(queue("secondary", "work:stopped")) == 10)
    eventually(lambda: json.loads(cli("status", "--json").stdout)["overflow"] == {"work": 10})
    exported = {each["name"] for each in json.loads(cli("export").stdout)["queues"]}
    assert {queue("secondary", "work:stopped"), queue("primary", "work:overflow-7")} < exported

    rig.configure()  # a file that has lost its groups must not hide what they left
    eventually(lambda: json.loads(cli("status", "--json").stdout)["overflow"] == {"work": 10})

    rig.configure(GROUPED)
    assert cli("resume", "work", "--group", "c9").returncode == 0
    rig.settle()
    assert ledger.handled([failed])


def test_batches_fold_when_each_has_a_process(rig, ledger, cli):
    folds = 'kind = "reference"\ndedup = { key = "json:key" }\nbuffer = { size = 3 }'
    rig.configure(f'{GROUPED}executor = "process"\n{folds}')
    rig.send_all([{"customer": n % 2, "key": n % 3, "fail": 1} for n in range(60)])
    rig.start().wait_for("ready")
    rig.settle()
    # The ledger knows no groups, so it is content with one group's run of a key.
    eventually(lambda: len({(run.group, run.key) for run in ledger.done()}) == 6)
