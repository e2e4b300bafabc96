"""Celery's own client, on a real broker."""

import json
import shlex
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import Celery, chain, chord, group
from kombu import Exchange, Queue

from tests.support import eventually, soon
from tests.support.commands import ROOT
from tests.support.docs import blocks
from tests.support.embedded import QUICK, parked, running, shop

DAY = 86400
ROUTING = {"*": {"exchange": "shop", "routing_key": "tasks", "exchange_type": "direct"}}


@pytest.fixture
def celery(url):
    """`celery(**settings)` is a producer."""
    made = []

    def producer(**settings):
        made.append(app := Celery(broker=url, set_as_current=False))
        app.conf.update(broker_transport_options={"confirm_publish": True}, **settings)
        return app

    yield producer
    for app in made:
        app.pool.force_close_all()


def recording(**route):
    app, calls = shop(tasks={"format": "celery", "retry": QUICK, **route}), []

    @app.task("tasks", name="remind")
    async def remind(*args, **kwargs):
        calls.append((args, kwargs))

    return app, calls


def answer(cli, *arguments):
    done = cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


EVENTS = Exchange("amq.topic", "topic", no_declare=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"task_routes": ROUTING},
        {"task_routes": ROUTING, "task_compression": "gzip", "result_backend": "rpc://"},
        {"task_routes": ROUTING, "task_default_queue_type": "quorum"},
        {"task_routes": ROUTING, "timezone": "Asia/Tokyo", "enable_utc": False},
        {"task_routes": {"*": {"queue": Queue("shop.tasks.primary", no_declare=True)}}},
        {"task_routes": {"*": {"queue": Queue("old", EVENTS, "jobs.remind")}}},
    ],
    ids=["routed", "compressed", "quorum", "local time", "by queue", "own exchange"],
)
async def test_a_producer_changes_only_its_routing(celery, settings):
    app, calls = recording(bind=[{"exchange": "amq.topic", "key": "jobs.*"}])
    async with running(app):
        producer, began = celery(**settings), time.time()
        producer.send_task("remind", [2], countdown=1, expires=600)
        producer.send_task("remind", [1], {"total": Decimal("19.90")}, priority=3)
        await soon(lambda: len(calls) == 2)
    assert sorted(calls) == [((1,), {"total": Decimal("19.90")}), ((2,), {})]
    assert time.time() - began >= 1


async def test_a_task_that_names_its_old_queue_still_follows_the_routing(celery, client):
    app, calls = recording()
    async with running(app):
        celery(task_routes=ROUTING).send_task("remind", queue="old")
        await soon(lambda: calls)
    assert client.count("old") == 0


async def test_workflows_and_pickles_are_parked_and_a_group_runs(celery, client):
    app, calls = recording()
    producer = celery(task_routes=ROUTING, result_backend="cache+memory://")

    def call(number):
        return producer.signature("remind", [number])

    async with running(app):
        chain(call(1), call(2)).apply_async()
        chord([call(3), call(4)], app=producer)(call(5))
        call(6).apply_async(link=call(7))
        call(8).apply_async(serializer="pickle")
        group([call(9), call(10)], app=producer).apply_async()
        await soon(lambda: len(calls) >= 2)
        errors = [each.header("twopool-error") for each in await parked(client, "tasks", 5)]
    assert sorted(args for args, _ in calls) == [(9,), (10,)]
    for word in ("chain", "chord", "callback", "pickled"):
        assert any(word in error for error in errors)


@pytest.fixture
def project(write):
    write(
        "twopool.toml",
        'namespace = "shop"\n[routes.tasks]\nformat = "celery"\n'
        'bind = [{ exchange = "celery", key = "celery" }]',
    )
    tasks = """
        from twopool import App, Message

        app = App()

        @app.task("tasks", name="remind")
        def remind(message: Message):
            print("ran", message.message_id, message.pool, flush=True)

        @app.task("tasks", name="wait")
        async def wait(message: Message):
            print("awaited", message.message_id, flush=True)
        """
    write("tasks.py", tasks)


def test_adopted_tasks_keep_their_times_until_an_operator_overrules_them(
    celery, project, client, cli, spawn, management_url
):
    old, eta = celery(), datetime.now(UTC).replace(microsecond=0) + timedelta(days=3)
    old.send_task("remind", task_id="later", eta=eta)
    old.send_task("remind", task_id="now")
    # Celery's expires= would also have the broker drop it, perhaps before it is adopted.
    expires = {"expires": (datetime.now(UTC) + timedelta(seconds=2)).isoformat()}
    old.send_task("remind", task_id="stale", countdown=DAY, headers=expires)
    answer(cli, "declare", "--adopt", "celery", "--route", "tasks")
    assert client.count("celery") == 0
    due = answer(cli, "waiting", "show", "tasks", "--id", "later")["due"]
    assert datetime.fromisoformat(due) == eta

    worker = spawn("run", "tasks:app")
    worker.wait_for("ran now secondary")
    new = celery(task_routes=ROUTING)
    new.send_task("wait", task_id="fresh")
    worker.wait_for("awaited fresh")
    eventually(lambda: client.count("shop.tasks.parked"))
    assert "ran later" not in worker.output
    assert "ran stale" not in worker.output

    answer(cli, "parked", "replay", "tasks", "--expired")
    worker.wait_for("ran stale")
    answer(cli, "waiting", "run", "tasks", "--where", "header:task=remind")
    worker.wait_for("ran later")


def test_plain_and_async_tasks_each_run_in_a_process(celery, project, spawn):
    worker = spawn("run", "tasks:app", env={"TWOPOOL_ROUTES__TASKS__EXECUTOR": "process"})
    celery().send_task("remind", task_id="old")  # it declares the exchange that the route binds
    worker.wait_for("ready")
    producer = celery(task_routes=ROUTING)
    producer.send_task("remind", task_id="plain")
    producer.send_task("wait", task_id="async")
    worker.wait_for("ran plain primary")
    worker.wait_for("awaited async")


def test_the_steps_of_the_manual_move_an_application(client, cli, spawn, management_url):
    page = ROOT / "docs" / "guides" / "migrating.md"
    blocks(page, "toml")[0].save()
    before, after, _, routing, calls, *_ = blocks(page, "python")
    steps = [line for block in blocks(page, "sh") for line in block.text.splitlines()]
    declare, run, adopt, *looks = (shlex.split(line, comments=True)[1:] for line in steps)

    def produce(*scripts):
        subprocess.run([sys.executable, "-c", "".join(each.text for each in scripts)], check=True)

    produce(before, calls)
    after.save()
    assert cli(*declare).returncode == 0
    worker = spawn(*run, env={"PYTHONUNBUFFERED": "1"})
    produce(after, routing, calls)
    worker.wait_for("receipt for 42")
    assert client.count("celery") == 2

    assert cli(*adopt).returncode == 0
    eventually(lambda: worker.output.count("receipt for 42") == 2)
    eventually(lambda: answer(cli, *looks[0])["total"] == 2)
    assert answer(cli, *looks[1])["total"] == client.count("celery") == 0
    assert "reminder" not in worker.output
