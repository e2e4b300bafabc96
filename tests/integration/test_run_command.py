import signal
import time

import pytest

from tests.support import eventually
from twopool.worker.signals import ECHO

HANDLERS = """
    import asyncio
    from twopool import App

    app = App()

    @app.handler("emails")
    async def send(message):
        print("began", message.pool, flush=True)
        await asyncio.sleep(message.data)
        print("ended", flush=True)
"""


@pytest.fixture(autouse=True)
def _project(write):
    write("twopool.toml", 'namespace = "shop"\n[routes.emails]\n')
    write("two.toml", 'namespace = "shop"\n[routes.emails]\n[routes.sms]\n')
    write("handlers.py", HANDLERS)
    write("broken.py", "import missing_library\n")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("handlers:app --url amqp://guest:guest@127.0.0.1:{free}/", 1, "Connection refused"),
        ("handlers:app --url amqp://guest:hunter2@127.0.0.1:{port}/", 1, "refused the login"),
        ("handlers:app --url amqp://guest:guest@127.0.0.1:{port}/gone", 1, "vhost gone"),
        ("handlers:app --config two.toml", 2, "route sms has no handler"),
        ("handlers:app --route email", 2, "emails"),
        ("handlers:app --primary 2 --secondary 3", 2, "should not exceed"),
        ("handlers:app --no-declare", 3, "run `twopool declare`"),
        ("handlers:worker", 2, "no twopool App named 'worker'; did you mean 'app'?"),
        ("broken:app", 2, "No module named 'missing_library'"),
        ("nowhere:app", 2, "cannot import nowhere: it is neither installed nor in the working"),
        ("../handlers.py", 2, "under the working folder, as in handlers:app"),
        (":app", 2, "under the working folder, as in handlers:app"),
    ],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(
    cli, url, node, free_port, arguments, status, text
):
    result = cli("run", *arguments.format(free=free_port, port=node.port).split())
    (line,) = result.stderr.splitlines()
    assert text in line
    assert "hunter2" not in line
    assert result.returncode == status


def test_flags_choose_the_pool_the_routes_and_the_slots(spawn, client):
    flags = ["--config", "two.toml", "--route", "emails", "--pool", "secondary", "--secondary", "2"]
    worker = spawn("run", "handlers:app", *flags)
    worker.wait_for("ready: emails secondary x2")
    client.publish("shop", "emails", 0)
    client.publish("shop", "emails.secondary", 0)
    worker.wait_for("ended")
    assert worker.stop() == 0
    assert "began primary" not in worker.output
    assert (client.count("shop.emails.primary"), client.exists("shop.sms.primary")) == (1, False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_running_handler_finish(spawn, client, number):
    worker = spawn("run", "handlers:app")
    worker.wait_for("ready")
    client.publish("shop", "emails", 1)
    worker.wait_for("began")
    worker.signal(number)
    assert worker.wait() == 0
    assert "ended" in worker.output
    assert "Traceback" not in worker.output
    assert client.count("shop.emails.primary") == 0


def test_a_second_signal_stops_at_once_and_loses_nothing(spawn, client):
    worker = spawn("run", "handlers:app", "--grace", "10m")
    worker.wait_for("ready")
    client.publish("shop", "emails", 600)
    worker.wait_for("began")
    worker.signal(signal.SIGTERM)
    worker.wait_for("stopping")
    time.sleep(2 * ECHO)
    assert worker.stop() == 1
    eventually(lambda: client.count("shop.emails.primary") == 1)


def test_a_process_that_a_handler_forks_dies_of_its_signal(spawn, client, write):
    forking = """
        import multiprocessing, time
        from twopool import App

        app = App()

        @app.handler("emails")
        def send(message):
            fork = multiprocessing.get_context("fork")
            born = fork.Event()
            child = fork.Process(target=lambda: (born.set(), time.sleep(600)))
            child.start()
            born.wait()
            child.terminate()
            child.join()
            print("exit code", child.exitcode, flush=True)
    """
    write("forking.py", forking)
    worker = spawn("run", "forking:app")
    worker.wait_for("ready")
    client.publish("shop", "emails", 0)
    worker.wait_for("exit code")
    assert "exit code -15" in worker.output
    assert worker.stop() == 0
