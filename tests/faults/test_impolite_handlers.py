"""User code that burns the CPU, hangs or ends its process harms only its own message."""

import os
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.faults.rig import open_gate, queue
from tests.support import eventually

ONCE = "retry = { attempts = 1 }"


def is_gone(pid):
    return not psutil.pid_exists(pid)


def outcome(ledger, id):
    return tuple(ledger.parked[id].header(f"twopool-{name}") for name in ("reason", "error"))


@pytest.fixture
def custom(rig, write):
    """Start a worker on this code. `note(*words)` writes a line that `notes()` reads."""

    def start(routes, code, *options):
        head = """
            import asyncio, os, sys, time
            from pydantic import BaseModel, field_validator
            from twopool import App, Message
            app = App()
            def note(*words):
                with open("notes", "a") as file:
                    print(*words, file=file)
        """
        write("notes", "")
        write("custom.py", textwrap.dedent(head) + textwrap.dedent(code))
        rig.configure(routes)
        return rig.worker(*options, app="custom:app")

    return start


def notes():
    return Path("notes").read_text().splitlines()


@pytest.mark.parametrize("route", ["work", "plain"])
def test_fresh_messages_run_while_a_retry_holds_the_interpreter(rig, ledger, route):
    rig.configure(f"[routes.{route}]\ntimeout = '10m'")
    worker = rig.worker()
    fresh = rig.prove_working(route)
    id = rig.send(f"{route}.secondary", do="backtrack")
    eventually(lambda: ledger.started([id]))
    assert rig.prove_working(route).pid == fresh.pid
    worker.kill()


@pytest.mark.parametrize("misdeed", ["spin", "backtrack", "hang"])
@pytest.mark.parametrize("route", ["work", "plain"])
def test_a_run_that_never_ends_is_killed_at_its_timeout(rig, ledger, route, misdeed):
    rig.configure(f"[routes.{route}]\ntimeout = '500ms'\n{ONCE}")
    rig.worker()
    id = rig.send(route, do=misdeed)
    rig.settle()
    assert outcome(ledger, id) == ("exhausted", "TimeoutError: the handler took longer than 0.5 s")
    (run,) = ledger.runs(id)
    eventually(lambda: is_gone(run.pid))
    rig.prove_working(route)


def test_hung_threads_are_all_parked_and_their_neighbour_finishes_undisturbed(rig, ledger):
    rig.configure("[routes.work]\n[routes.plain]\ntimeout = '1s'\nsecondary.concurrency = 6")
    rig.worker()
    neighbour = rig.send(gate="go")
    eventually(lambda: ledger.started([neighbour]))
    hung = rig.send_all([{"do": "hang"}] * 6, "plain")
    eventually(lambda: rig.gap() == [neighbour])
    assert [ledger.attempts(id) for id in hung] == [[1, 2, 3]] * 6
    rig.prove_working("plain")
    open_gate("go")
    rig.settle()
    (run,) = ledger.runs(neighbour)
    eventually(lambda: is_gone(run.pid))


@pytest.mark.parametrize("route", ["work", "plain"])
def test_runs_frozen_beside_a_backtracking_regex_run_again_and_spend_nothing(rig, ledger, route):
    rig.configure(f"[routes.other]\n{ONCE}\n[routes.{route}]\ntimeout = '1s'\n{ONCE}")
    rig.worker()
    frozen = rig.send("other", gate="go")
    eventually(lambda: ledger.started([frozen]))
    culprit = rig.send(route, do="backtrack")
    eventually(lambda: ledger.started([culprit]))
    rig.prove_working("other")
    open_gate("go")
    rig.settle()
    assert list(ledger.parked) == [culprit]
    assert ledger.attempts(frozen) == [1, 1]


def test_a_handler_that_blocks_within_its_timeout_runs_once_and_holds_up_no_other(custom, rig):
    code = """
        @app.handler("work")
        async def block(message):
            note("began", message.data["id"])
            while message.data.get("blocks") and not os.path.exists("go"):
                time.sleep(0.02)
    """
    custom("[routes.work]", code)
    rig.send(blocks=True)
    eventually(notes)
    rig.send_all([{}] * 50)
    eventually(lambda: len(notes()) == 51)
    open_gate("go")
    rig.send()
    eventually(lambda: len(notes()) >= 52)
    assert sorted(notes()) == sorted(f"began {id}" for id in range(1, 53))


KEYED = f"[routes.work]\nkind = 'reference'\ntimeout = '1s'\n{ONCE}\n"
VALIDATED = """
    class Item(BaseModel):
        id: int
        do: str = ""

        @field_validator("do")
        @classmethod
        def check(cls, do):
            note("validated", do)
            while do == "hang":
                pass
            return do

    def key(message):
        if message.data.do == "cancel":
            raise asyncio.CancelledError
        while message.data.do == "hang in key":
            pass
        return message.data.id

    @app.handler("work", key=key if {has_key} else None)
    async def handle(message: Message[Item]):
        note("ran", message.data.do)
"""


@pytest.mark.parametrize(
    ("settings", "misdeed", "error"),
    [
        ("", "hang", "TimeoutError"),
        ("dedup = { key = 'json:id' }", "hang", "TimeoutError"),
        ("# a key function", "hang in key", "TimeoutError"),
        ("# a key function", "cancel", "asyncio.exceptions.CancelledError"),
    ],
)
def test_validators_and_key_functions_fail_as_handlers_do(
    custom, rig, ledger, settings, misdeed, error
):
    custom(KEYED + settings, VALIDATED.format(has_key="#" in settings))
    bad = rig.send(do=misdeed)
    eventually(lambda: not rig.gap())
    assert outcome(ledger, bad)[1].startswith(error)
    rig.send(do="fine")
    eventually(lambda: "ran fine" in notes())
    assert notes() == [f"validated {misdeed}", "validated fine", "ran fine"]


def test_one_message_that_kills_a_batchs_process_is_parked_alone(rig, ledger):
    rig.configure("[routes.work]\nbuffer = { size = 500, idle = '50ms' }")
    orders = [{}] * 5000
    orders[2345] = {"do": "crash"}
    culprit = rig.send_all(orders)[2345]
    worker = rig.worker()
    rig.settle()
    assert list(ledger.parked) == [culprit]
    assert outcome(ledger, culprit) == ("crashed", "its process exited with status 70")
    others = [run for id in ledger.sent if id != culprit for run in ledger.runs(id)]
    assert {(run.attempt, run.pool) for run in others} == {(1, "primary")}
    assert worker.alive


def test_every_way_to_end_a_process_is_a_failed_run(rig, ledger):
    rig.configure("[routes.work]\n[routes.plain]")
    worker = rig.worker()
    neighbours = rig.send_all([{"gate": "go"}] * 3)
    eventually(lambda: ledger.started(neighbours))
    endings = {"crash": "status 70", "abort": "signal 6", "kill": "signal 9"}
    ids = {rig.send(route, do=do): do for route in ("work", "plain") for do in endings}
    eventually(lambda: rig.gap() == neighbours)
    open_gate("go")
    rig.settle()
    assert ledger.parked.keys() == ids.keys()
    for id, misdeed in ids.items():
        reason, error = outcome(ledger, id)
        assert (reason, endings[misdeed] in error) == ("crashed", True)
    assert {run.attempt for id in neighbours for run in ledger.runs(id)} == {1}
    assert worker.alive


@pytest.mark.parametrize("processes", [0, 1])
def test_an_exit_inside_another_task_fails_only_that_run(custom, rig, ledger, processes):
    code = """
        async def leave():
            sys.exit(0)

        @app.handler("work")
        async def handle(message):
            note(os.getpid())
            await asyncio.gather(leave())
    """
    worker = custom(f"[routes.work]\n{ONCE}", code, "--processes", processes)
    for _ in range(2):
        id = rig.send()
        rig.settle()
        assert outcome(ledger, id) == ("exhausted", "SystemExit: 0")
    assert len(set(notes())) == 1
    assert worker.alive


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_failed_runs_memory_is_freed_at_once(custom, rig, kind):
    code = f"""
        import gc, weakref
        gc.disable()

        class Large:
            pass

        @app.handler("work")
        {kind} handle(message):
            large = Large()
            weakref.finalize(large, note, "freed")
            try:
                raise ValueError("inner")
            except ValueError as error:
                kept = error
                if message.data["id"] % 2:
                    raise KeyError("outer") from error
                message.fail(error)
    """
    custom(f"[routes.work]\n{ONCE}", code)
    rig.send_all([{}] * 6)
    eventually(lambda: len(notes()) == 6)


def test_with_its_own_process_each_run_is_apart_and_the_process_is_reused(rig, ledger):
    rig.configure("[routes.work]\nexecutor = 'process'\nprimary = { concurrency = 3 }")
    rig.worker()
    ids = rig.send_all([{"gate": "go"}] * 3 + [{}] * 20)
    eventually(lambda: ledger.started(ids[:3]))
    pids = {ledger.runs(id)[0].pid for id in ids[:3]}
    assert (len(pids), ledger.runs(ids[3])) == (3, [])
    os.kill(ledger.runs(ids[0])[0].pid, 6)
    eventually(lambda: ledger.attempts(ids[0]) == [1, 2])
    open_gate("go")
    rig.settle()
    assert [ledger.attempts(id) for id in ids[1:3]] == [[1], [1]]
    assert len({ledger.runs(id)[0].pid for id in ids}) <= 4


def test_its_own_process_is_killed_at_the_timeout_and_past_max_memory(rig, ledger):
    rig.configure(
        f"[routes.plain]\nexecutor = 'process'\ntimeout = '3s'\nmax_memory = '150MB'\n{ONCE}"
    )
    rig.worker()
    orders = [{"do": "backtrack"}, *({"do": "allocate", "bytes": n} for n in (200 << 20, 1 << 20))]
    slow, large, small = rig.send_all(orders, "plain")
    rig.settle()
    assert outcome(ledger, slow) == ("exhausted", "TimeoutError: the handler took longer than 3 s")
    assert outcome(ledger, large)[1] == "MemoryError: the handler took more than max_memory, 150 MB"
    assert ledger.handled([small])
    eventually(lambda: all(is_gone(ledger.runs(id)[0].pid) for id in (slow, large)))


def test_a_worker_whose_handler_slows_down_hands_its_excess_back(rig, ledger):
    rig.configure()
    rig.send_all([{}] * 10_000)
    slow = rig.send_all([{"gate": "go"}] * 1500)
    first = rig.worker()
    eventually(lambda: ledger.started(slow[:16]))
    eventually(lambda: rig.client.count(queue("primary")) >= 1500 - 3 * 16)
    second = rig.start()
    eventually(lambda: sum(bool(ledger.runs(id)) for id in slow) == 32)
    assert {run.worker for id in slow for run in ledger.runs(id)} == {first.pid, second.pid}
    open_gate("go")
    rig.settle()
    assert (ledger.duplicates, ledger.parked) == (0, {})


def test_a_payload_that_a_stop_cut_short_runs_at_once_on_the_next_worker(
    rig, ledger, redis_url, monkeypatch
):
    monkeypatch.setenv("TWOPOOL_DEDUP_URL", redis_url)
    rig.configure("[routes.work]\ntimeout = '10m'\ndedup = { key = 'json:id', window = '1h' }")
    id = rig.send(gate="never")
    for runs in range(1, 4):  # from the second on it is a copy, and not a redelivery
        worker = rig.start("--grace", 0)
        eventually(lambda runs=runs: len(ledger.runs(id)) == runs)
        assert worker.stop() == 0
