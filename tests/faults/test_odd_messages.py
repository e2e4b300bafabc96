"""Messages that are huge, crowded with headers, or full of invalid ones."""

import json
from datetime import UTC, datetime

from tests.support import encode, eventually, header_entries
from twopool.headers import HEADERS

FRAME_ROOM = 131072 - 20


def test_another_systems_death_record_costs_no_attempt(rig, ledger):
    rig.configure()
    rig.worker()
    death = {
        "count": 50,
        "reason": "rejected",
        "queue": "theirs",
        "time": datetime.now(UTC),
        "exchange": "theirs",
        "routing-keys": ["theirs"],
    }
    headers = {"x-death": [death], "x-delivery-count": 50}
    id = rig.send(fail=99, properties={"headers": headers})

    rig.settle()

    assert [(run.attempt, run.pool) for run in ledger.runs(id)] == [
        (1, "primary"),
        (2, "secondary"),
        (3, "secondary"),
    ]


def test_an_invalid_value_in_any_of_twopools_headers_is_handled_or_parked_with_a_reason(
    rig, ledger
):
    rig.configure("[routes.work]\n[routes.folding]\nkind = 'reference'\ndedup = { window = 0.1 }")
    worker = rig.worker()
    invalid = ["soon", "", "x" * 10_000, -1, 2**62, 1e30, True, None, [1], {"a": 1}]
    for route in ("work", "folding"):
        for header in [*sorted(HEADERS), b"twopool-wait-25", b"twopool-unheard-of"]:
            for value in invalid:
                rig.send(route, fail=1, properties={"headers": {header.decode(): value}})

    rig.settle()

    assert ledger.parked
    assert all(raw.header("twopool-reason") for raw in ledger.parked.values())
    assert worker.alive
    assert "reconnected" not in worker.output


def test_a_message_with_no_room_for_more_headers_is_retried_and_parked_whole(rig, ledger):
    rig.configure()
    worker = rig.worker()
    spare = FRAME_ROOM - len(encode(headers={"filler": ""}))
    fillers = {}
    for short_by in (0, 100, 1000, 9000):
        raw = encode(headers={"filler": "x" * (spare - short_by)})
        rig.send(fail=1, properties={"raw": raw})
        fillers[rig.send(fail=99, properties={"raw": raw})] = header_entries(raw)[b"filler"]

    rig.settle()

    assert set(ledger.parked) == set(fillers)
    for id, filler in fillers.items():
        assert ledger.attempts(id) == [1, 2, 3]
        assert filler in ledger.parked[id].properties + ledger.parked[id].body
    assert "reconnected" not in worker.output


def test_error_text_is_cut_and_headers_stop_growing(rig, ledger):
    rig.configure("[routes.work]\nretry = { attempts = 200 }")
    rig.worker()
    young, old = rig.send_all([{"do": "complain", "until": runs} for runs in (11, 101)])

    rig.settle()

    assert ledger.attempts(old) == list(range(1, 102))
    assert len(ledger.parked[old].properties) == len(ledger.parked[young].properties) < 2000


def test_a_fifteen_mebibyte_body_is_retried_and_parked_unchanged(rig, ledger):
    rig.configure()
    rig.worker()
    orders = {"fail": 99, "pad": "".join(map("{:015x}".format, range(2**20)))}
    id = rig.send(**orders)

    eventually(lambda: len(ledger.runs(id)) == 3)
    rig.settle()

    is_same = ledger.parked[id].body == json.dumps({"id": id, **orders}).encode()
    assert is_same  # kept apart, so that a failure does not print both bodies
