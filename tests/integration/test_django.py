"""`twopool.django`, through `manage.py`: the manual's steps, and the project in topology/orders."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path

import pytest
import sqlalchemy as sa
from yarl import URL

from tests.support import eventually
from tests.support.commands import ROOT
from tests.support.docs import blocks
from twopool.outbox import Outbox

on_postgres = pytest.mark.parametrize("project", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("project", ["sqlite"], indirect=True)


def manage(*words, status=0):
    done = subprocess.run([sys.executable, "manage.py", *words], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def shell(program):
    return manage("shell", "-v0", "-c", f"exec({textwrap.dedent(program)!r}, {{}})")


def append(file, text):
    with Path(file).open("a") as opened:
        opened.write(textwrap.dedent(text))


@pytest.fixture
def service(spawn):
    def start(*words):
        env = {"PYTHONUNBUFFERED": "1"}
        return spawn("manage.py", *words, program=sys.executable, env=env)

    return start


@pytest.fixture(params=["postgresql", "sqlite"])
def project(request, monkeypatch):
    """A copy of topology/orders in the working folder. Gives its database's SQLAlchemy URL."""
    shutil.copytree(ROOT / "topology" / "orders", ".", dirs_exist_ok=True)
    Path("db.sqlite3").unlink(missing_ok=True)
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    is_postgres = request.param == "postgresql"
    with request.getfixturevalue("postgres").database() if is_postgres else nullcontext() as url:
        if url:
            for name in ("host", "port", "user", "password"):
                monkeypatch.setenv(f"PG{name.upper()}", str(getattr(URL(url), name)))
            monkeypatch.setenv("PGDATABASE", URL(url).name)
        yield url.replace("://", "+psycopg://") if url else "sqlite:///db.sqlite3"


def test_the_manuals_steps_work(url, service, monkeypatch):
    page = ROOT / "docs" / "guides" / "django.md"
    for block in blocks(page, "python"):
        block.save()
    monkeypatch.delenv("TWOPOOL_URL")
    append("mysite/settings.py", f"TWOPOOL['URL'] = {url!r}")
    services = []
    for line in "".join(block.text for block in blocks(page, "sh")).splitlines():
        words = shlex.split(line)[2:]
        if words[-1] in ("run", "relay"):
            services.append(service(*words))
            services[-1].wait_for("ready")
        else:
            manage(*words)
    shell("""
        from django.db import transaction
        from accounts.signup import sign_up
        from accounts.tasks import remind

        with transaction.atomic():
            with transaction.atomic():
                remind.enqueue(sign_up("undone", "undone@example.com").pk)
                transaction.set_rollback(True)
            remind.enqueue(sign_up("ada", "ada@example.com").pk)
    """)
    worker, relay = services
    worker.wait_for("Subject: Welcome")
    worker.wait_for("Subject: Still there?")
    assert (relay.stop(), worker.stop()) == (0, 0)
    assert worker.output.count("To: ") == 2  # the undone user had the same id


@on_postgres
def test_an_order_placed_while_nothing_runs_is_confirmed_and_lost_connections_are_replaced(
    project, client, service, postgres
):
    place = """
        from django.test import Client
        order = {"email": "ann@example.com", "item": "%s"}
        assert Client(SERVER_NAME="localhost").post("/orders", order).status_code == 201
    """
    manage("migrate")
    shell(place % "tea")
    relay = service("twopool", "relay")
    worker = service("twopool", "run", "--primary", "1", "--secondary", "1")
    worker.wait_for("Your tea is on its way")
    eventually(lambda: client.count("orders.delay.22"))  # the task, which waits for a week

    others = f"pg_stat_activity WHERE datname = '{os.environ['PGDATABASE']}'"
    assert len(postgres.run(f"SELECT pg_terminate_backend(pid) FROM {others}")) == 2
    shell(place % "rye")
    worker.wait_for("Your rye is on its way")
    relay.wait_for("the database is back")
    assert "Traceback" not in worker.output + relay.output


def test_the_migration_makes_the_table_that_sqlalchemy_does(project):
    manage("migrate")
    manage("makemigrations", "--check", "--dry-run")
    engine = sa.create_engine(project, poolclass=sa.NullPool)
    Outbox(metadata := sa.MetaData(), table="other")
    metadata.create_all(engine)

    def shape(table):
        found = sa.inspect(engine)
        columns = [(c["name"], str(c["type"]), c["nullable"]) for c in found.get_columns(table)]
        return columns, [index["column_names"] for index in found.get_indexes(table)]

    assert shape("twopool_outbox") == shape("other")


MORE_TESTS = """
    import asyncio

    from asgiref.sync import sync_to_async
    from django.db import connection, transaction
    from django_tasks import default_task_backend, signals, task

    from shop.models import Order
    from twopool import App, Config, ConfigError
    from twopool.django import apublish, publish, publish_many

    seen = []


    @task(takes_context=True)
    async def flaky(context, number, *, text):
        seen.append((context.attempt, context.task_result.id, number, text))
        if context.attempt == 1:
            raise OSError(await Order.objects.acount())


    @task
    def lazy():
        yield


    class MoreTests(TransactionTestCase):
        def test_async_handlers_and_hooks_of_any_app_leave_no_connection(self):
            own, used = App(Config(namespace="own", routes={"a": {"retry": {"attempts": 1}}})), []

            def query(*_):
                Order.objects.count()
                used.append(connection.connection)

            @own.handler("a")
            async def handle(message):
                await sync_to_async(query)()
                await asyncio.sleep(1)
                raise OSError

            own.on_park(query)
            with Harness(own) as harness:
                publish_many("a", [1, 2], namespace="own")
                harness.drain()
            self.assertEqual([each.closed for each in set(used)], [True] * 4)

        def test_only_a_commit_reaches_the_harness(self):
            with Harness(app) as harness:
                harness.stop()
                with transaction.atomic():
                    publish("placed", 1)
                    with transaction.atomic():
                        publish("placed", 2)
                        transaction.set_rollback(True)
                    self.assertEqual(harness.messages("orders.placed.primary"), [])
                sent = harness.messages("orders.placed.primary")
            self.assertEqual([message.data for message in sent], [1])

        async def test_an_async_view_writes_a_row_and_a_typo_is_refused(self):
            from twopool.django.models import OutboxMessage

            made = await apublish("placed", 1, delay=5)
            row = await OutboxMessage.objects.aget()
            self.assertEqual((row.message_id, row.namespace), (made, "orders"))
            with self.assertRaisesRegex(ConfigError, "placed"):
                await apublish("plaecd", 1)

        def test_a_task_is_retried_with_its_context_and_signals(self):
            ends = []

            def note(task_result, **_):
                ends.append(task_result.status)

            signals.task_finished.connect(note)
            with Harness(app) as harness:
                result = flaky.enqueue(7, text="x")
                harness.drain()
            self.assertEqual(seen, [(1, result.id, 7, "x"), (2, result.id, 7, "x")])
            self.assertEqual(ends, ["FAILED", "SUCCESSFUL"])

        def test_what_the_backend_lacks_is_refused(self):
            self.assertFalse(default_task_backend.supports_get_result)
            with self.assertRaises(NotImplementedError):
                flaky.enqueue(1, text="").refresh()
            with self.assertRaisesRegex(Exception, "priority"):
                flaky.using(priority=5)

        def test_a_message_runs_nothing_but_a_task(self):
            names = ["os.getcwd", "this.s", "shop.gone.f", "shop.tests.seen", "shop.tests.lazy", ""]
            with Harness(app) as harness:
                harness.publish_many("default", [{"task": name} for name in names])
                harness.drain()
                reasons = sorted(each.reason for each in harness.parked("default"))
            self.assertEqual(reasons, ["exhausted", *["rejected"] * 5])
"""


@on_postgres
def test_a_projects_own_tests_pass_and_their_database_can_be_dropped(project):
    append("shop/tests.py", MORE_TESTS)
    output = manage("test", "--noinput")
    assert "Ran 7 tests" in output
    assert "Zen of Python" not in output


@on_sqlite
@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("TWOPOOL = {'rootes': {}}", "no key 'rootes'"),
        ("TWOPOOL = {'namespace': 'a', 'routes': {'b': {'timout': 1}}}", "settings.TWOPOOL: "),
        (
            "TASKS['default']['QUEUES'] = ['default', 'mail']; INSTALLED_APPS += ['django_tasks']",
            "'mail'",
        ),
    ],
)
def test_check_names_a_wrong_setting(project, setting, text):
    append("mysite/settings.py", setting)
    assert text in manage("check", status=1)


@on_sqlite
def test_the_relay_says_that_its_table_is_missing_and_routers_are_found(project, url, service):
    output = manage("twopool", "relay", "--settings", "mysite.settings", status=1)
    assert output == "Error: cannot read the outbox: no such table: twopool_outbox\n"
    append("twopool.toml", "[routes.more]")
    append(
        "shop/handlers.py",
        """
        from twopool import Router
        router = Router()
        router.handler("more")(lambda message: print("got", message.data))
        """,
    )
    worker = service("twopool", "run")
    worker.wait_for("ready")
    shell("""
        from django.core.management import call_command
        call_command("twopool", "publish", "more", "5", "--pool", "secondary")
    """)
    worker.wait_for("got 5")
