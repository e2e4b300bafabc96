import json
import os
import re
import signal
import subprocess
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from yarl import URL

from tests.support import Client, Process
from tests.support.commands import TWOPOOL
from tests.support.nodes import slow_down_disk
from tests.support.redis_server import RedisServer
from tests.support.waiting import PATIENCE
from twopool.devbroker.node import Endpoint, Node, throwaway_node
from twopool.devbroker.processes import reserved_port
from twopool.process_group import process_group

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--long-soak", action="store_true", help="over 100 faults for each form")
    parser.addoption("--slow-disk", type=int, metavar="MS", help="nodes write up to this late")


@pytest.fixture(scope="session", autouse=True)
def _slow_disk(request):
    """What loses a race with the broker once in a thousand runs then loses it in most."""
    start = Node.start

    def start_slowed(node):
        start(node)
        slow_down_disk(node, 0, most_ms)

    with pytest.MonkeyPatch.context() as patch:
        if most_ms := request.config.getoption("--slow-disk"):
            patch.setattr(Node, "start", start_slowed)
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No test sees the developer's own broker, `.env` or `twopool.toml`."""
    for name in list(os.environ):
        if name.startswith("TWOPOOL_") and not name.startswith("TWOPOOL_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def node():
    """The node that tests share. One that kills it or raises an alarm starts its own.

    To skip the boot, set TWOPOOL_TEST_NODE to a file with the output of `twopool broker --json`.
    """
    if file := os.environ.get("TWOPOOL_TEST_NODE"):
        facts = json.loads(Path(file).read_text())
        ports = (URL(facts[key]).port for key in ("url", "management_url"))
        yield Endpoint(*ports, Path(facts["log_file"]))
    else:
        with throwaway_node() as started:
            yield started


@pytest.fixture
def url(node, monkeypatch):
    """A vhost for this test alone, also set as TWOPOOL_URL."""
    with node.vhost() as address:
        monkeypatch.setenv("TWOPOOL_URL", address)
        logged = len(node.log())
        yield address
        crashes = re.findall(r"\[error\] \S+ \*\* .{,300}", node.log()[logged:])
        print(*crashes[:50], sep="\n")  # pytest shows this only for a test that failed


@pytest.fixture
def management_url(node, monkeypatch):
    """Also set as TWOPOOL_MANAGEMENT_URL."""
    monkeypatch.setenv("TWOPOOL_MANAGEMENT_URL", node.management_url)
    return node.management_url


@pytest.fixture
def client(url):
    with Client(url) as connected:
        yield connected


@pytest.fixture
def free_port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def redis_server(tmp_path):
    with reserved_port() as port:
        server = RedisServer(port, tmp_path)
        server.start()
        yield server
        server.kill()


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres  # it loads a driver that few tests need

    with Postgres() as server:
        yield server


@pytest.fixture
def write(tmp_path):
    """`write(name, text)` puts dedented text in the test's working folder."""

    def write(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


@pytest.fixture
def cli():
    """`cli("declare", input=..., env=...)` runs `twopool` to its end."""

    def run(*arguments, input="", env=None, cwd=None):
        return subprocess.run(
            [TWOPOOL, *map(str, arguments)],
            input=input,
            text=isinstance(input, str),
            env=os.environ | (env or {}),
            cwd=cwd,
            capture_output=True,
            timeout=PATIENCE,
        )

    return run


@pytest.fixture
def spawn(tmp_path):
    """`spawn("run", "handlers:app")` starts `twopool`, and kills it after the test."""
    started = []

    def start(*arguments, env=None, cwd=None, program=TWOPOOL):
        file = tmp_path / f"process-{len(started)}.log"
        with file.open("wb") as output:
            command = [program, *map(str, arguments)]
            options = {"env": os.environ | (env or {}), "cwd": cwd}
            popen = stack.enter_context(
                process_group(command, stdout=output, stderr=output, **options)
            )
        started.append(Process(popen, file))
        return started[-1]

    with ExitStack() as stack:
        yield start
    for process in started:  # pytest shows this only for a test that failed
        print(f"--- process {process.pid} ---\n{process.output[-4000:]}")
