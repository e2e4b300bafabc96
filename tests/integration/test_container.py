"""`twopool broker` through testcontainers and Docker's own client, on a stand-in for the daemon."""

import json
import os
import re
import signal
import struct
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.web import serving

IMAGE_USER = 999


class Daemon:
    """Its container checks what the image needs of its files, then plays the management API."""

    def __init__(self, stack):
        self.created = self.failure = None
        self.removed = []
        self.security = []
        self._stack = stack

    def answer(self, method, path, body):
        match method, re.sub(r"^/v[\d.]+/|^/|\?.*", "", path).split("/"):
            case "GET", ["version"]:
                return 200, {"ApiVersion": "1.47", "Components": [{"Name": "Engine"}]}
            case "GET", ["info"]:
                return 200, {"SecurityOptions": self.security}
            case "POST", ["containers", "create"]:
                self.created = body
            case "POST", ["containers", _, "start"]:
                self._start()
            case "GET", ["containers", _, "logs"]:
                words = self.failure.encode() if "stdout=1" in path else b""
                return 200, struct.pack(">BxxxL", 1, len(words)) + words
            case "DELETE", [kind, _]:
                self.removed.append(kind)
            case (_, ["networks" | "images", *_]) | ("GET", ["containers", *_]):
                pass
            case _:
                return 404, {"message": f"no {method} {path}"}
        state = {"Status": "exited" if self.failure else "running"}
        return 200, {"Id": "1", "State": state, "Config": {"Tty": False}}

    def _start(self):
        env = dict(each.split("=", 1) for each in self.created["Env"])
        home = Path(env["HOME"])
        assert self.created["HostConfig"]["Binds"] == [f"{home}:{home}:rw"]
        user = int(self.created["User"].partition(":")[0])
        if user == 0 and not self.created["Entrypoint"]:
            user = IMAGE_USER
        if self.security:  # without a root daemon, the container's root is the caller
            user = os.getuid() if user == 0 else 100_000 + user
        if any(path.stat().st_uid != user for path in (home, *home.iterdir())):
            self.failure = "eacces"
        if not self.failure:
            port = re.search(r"management.tcp.port = (\d+)", (home / "rabbitmq.conf").read_text())
            (binding,) = self.created["HostConfig"]["PortBindings"][f"{port[1]}/tcp"]
            api = serving(lambda *_: (200, {"rabbitmq_version": "4.3"}), int(binding["HostPort"]))
            self._stack.enter_context(api)


@pytest.fixture
def daemon(monkeypatch, tmp_path):
    with ExitStack() as stack:
        daemon = Daemon(stack)
        port = stack.enter_context(serving(daemon.answer))
        for name in [name for name in os.environ if name.startswith("DOCKER_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path))  # a settings file there could name another daemon
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{port}")
        monkeypatch.setenv("TESTCONTAINERS_RYUK_DISABLED", "true")
        monkeypatch.setenv("TWOPOOL_TEST_BROKER", "rabbitmq:4")
        yield daemon


@pytest.mark.parametrize("security", [[], ["name=rootless"]])
def test_the_container_can_read_its_files_and_is_published_on_loopback(daemon, spawn, security):
    daemon.security = security
    broker = spawn("broker", "--json")
    broker.wait_for("RabbitMQ 4.3 is running")

    port = re.search(r":(\d+)/$", json.loads(broker.output.splitlines()[0])["url"])[1]
    bindings = daemon.created["HostConfig"]["PortBindings"]
    assert bindings[f"{port}/tcp"] == [{"HostIp": "127.0.0.1", "HostPort": port}]
    assert {each["HostIp"] for (each,) in bindings.values()} == {"127.0.0.1"}
    assert daemon.created["Image"] == "rabbitmq:4"
    broker.signal(signal.SIGINT)
    assert (broker.wait(), daemon.removed) == (0, ["containers", "networks"])


def test_a_container_that_exits_gives_its_last_words(daemon, cli):
    daemon.failure = "BOOT FAILED"
    result = cli("broker")
    assert (result.returncode, result.stderr) == (1, "Error: RabbitMQ did not start: BOOT FAILED\n")
    assert daemon.removed == ["containers", "networks"]


def test_a_daemon_that_does_not_answer_is_one_line(daemon, cli, free_port):
    result = cli("broker", env={"DOCKER_HOST": f"tcp://127.0.0.1:{free_port}"})
    assert result.returncode == 1
    assert re.fullmatch(r"Error: .*Docker does not answer.*\n", result.stderr)
