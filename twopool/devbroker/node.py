"""A private RabbitMQ on loopback, thrown away with its data afterwards."""

import base64
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

from twopool.devbroker import installed
from twopool.devbroker.processes import LOOPBACK, is_listening, reserved_port, scratch_folder
from twopool.errors import ConfigError, TwopoolError
from twopool.extras import needs_extra

SETTING = "TWOPOOL_TEST_BROKER"
DEFAULT_IMAGE = "rabbitmq:4"
LOGIN = "guest:guest"
BOOT_SECONDS = 120


class Tls(NamedTuple):
    """The server's certificate and key, as PEM."""

    certificate: bytes
    key: bytes


class Host(Protocol):
    """Where nodes run: on this machine, or in containers."""

    interface: str

    def node_name(self, name: str) -> str: ...

    def serve(
        self, folder: Path, env: Mapping[str, str], ports: Sequence[int]
    ) -> AbstractContextManager[Callable[[], str | None]]:
        """Run a server. The value gives its output once it has exited, and None until then."""

    def control(self, env: Mapping[str, str], arguments: Sequence[str]) -> tuple[int, bytes]: ...


@dataclass
class Endpoint:
    """What a client can do with a throwaway node, whoever started it."""

    port: int
    management_port: int
    log_file: Path

    @property
    def url(self) -> str:
        return f"amqp://{LOGIN}@{LOOPBACK}:{self.port}/"

    @property
    def management_url(self) -> str:
        return f"http://{LOGIN}@{LOOPBACK}:{self.management_port}"

    @property
    def version(self) -> str:
        return str(self.api("GET", "overview")["rabbitmq_version"])

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def api(self, method: str, *path: str, body: object = None) -> Any:
        """Call the management API, as in `api("GET", "queues", vhost, name)`."""
        target = "/api/" + "/".join(quote(part, safe="") for part in path)
        headers = {
            "Authorization": "Basic " + base64.b64encode(LOGIN.encode()).decode(),
            "Content-Type": "application/json",
        }
        with closing(HTTPConnection(LOOPBACK, self.management_port, timeout=60)) as http:
            http.request(method, target, None if body is None else json.dumps(body), headers)
            response = http.getresponse()
            answer = response.read()
        if response.status >= 400:
            raise TwopoolError(f"{method} {target} gave {response.status}: {answer!r}")
        return json.loads(answer) if answer else None

    @contextmanager
    def vhost(self, name: str | None = None) -> Iterator[str]:
        """The URL of a new, empty vhost, which is deleted afterwards."""
        name = name or f"test-{secrets.token_hex(4)}"
        self.api("PUT", "vhosts", name)  # which also lets its creator in
        try:
            yield self.url + quote(name, safe="")
        finally:
            self.api("DELETE", "vhosts", name)


class Node(Endpoint):
    """A node of this process's own, which can be killed and started again."""

    def __init__(self, host: Host, folder: Path, stack: ExitStack) -> None:
        port, management_port, self.tls_port, cluster_port = (
            stack.enter_context(reserved_port()) for _ in range(4)
        )
        super().__init__(port, management_port, folder / "rabbit.log")
        self.name = host.node_name(folder.name)
        self._host = host
        self._folder = folder
        self._env = _environment(folder, self.name, cluster_port)
        self._server = stack.enter_context(ExitStack())

    def configure(
        self, config: Mapping[str, object], advanced: str, tls: Tls | None, cookie: str
    ) -> None:
        interface = self._host.interface
        files = {
            ".erlang.cookie": cookie.encode(),
            "plugins": b"[rabbitmq_management].",
            "advanced.config": advanced.encode(),
        }
        settings: dict[str, object] = {
            "listeners.tcp.1": f"{interface}:{self.port}",
            "management.tcp.ip": interface,
            "management.tcp.port": self.management_port,
            "loopback_users": "none",  # a container sees its clients come from elsewhere
            "log.file": self.log_file,
        }
        if tls:
            files |= {"certificate.pem": tls.certificate, "key.pem": tls.key}
            settings |= {
                "listeners.ssl.1": f"{interface}:{self.tls_port}",
                "ssl_options.certfile": self._folder / "certificate.pem",
                "ssl_options.keyfile": self._folder / "key.pem",
                "ssl_options.verify": "verify_none",
            }
        lines = (f"{key} = {value}\n" for key, value in {**settings, **config}.items())
        files["rabbitmq.conf"] = "".join(lines).encode()
        self._folder.mkdir()
        for name, content in files.items():
            (self._folder / name).write_bytes(content)
            (self._folder / name).chmod(0o600)

    def start(self) -> None:
        """Boot, with the same ports and data as before, and wait until clients are served."""
        ports = (self.port, self.management_port, self.tls_port)
        last_words = self._server.enter_context(self._host.serve(self._folder, self._env, ports))
        deadline = time.monotonic() + BOOT_SECONDS
        while not self._is_serving():
            if (output := last_words()) is not None:
                raise TwopoolError(f"RabbitMQ did not start: {' '.join(output.split())[:600]}")
            if time.monotonic() > deadline:
                raise TwopoolError(f"RabbitMQ did not start within {BOOT_SECONDS} s")
            time.sleep(0.1)

    def kill(self) -> None:
        """As SIGKILL does it. Returns once the node no longer answers."""
        self._server.close()
        while is_listening(self.port):
            time.sleep(0.02)

    def ctl(self, *arguments: str) -> str:
        """Run `rabbitmqctl` on this node."""
        status, output = self._host.control(self._env, ["--quiet", *arguments])
        if status:
            raise TwopoolError(f"rabbitmqctl {arguments[0]} failed: {output!r}")
        return output.decode()

    def _is_serving(self) -> bool:
        try:
            self.api("GET", "health", "checks", "protocol-listener", "amqp")
            return bool(self.version)  # on 4.2 the overview fails for a moment longer
        except (OSError, HTTPException, TwopoolError):
            return False


def _environment(folder: Path, name: str, cluster_port: int) -> dict[str, str]:
    """Every path is the node's own, so that nothing of the machine's RabbitMQ is read."""
    paths = {
        "HOME": "",
        "RABBITMQ_CONF_ENV_FILE": "rabbitmq-env.conf",
        "RABBITMQ_CONFIG_FILE": "rabbitmq.conf",
        "RABBITMQ_CONFIG_FILES": "conf.d",
        "RABBITMQ_ADVANCED_CONFIG_FILE": "advanced.config",
        "RABBITMQ_ENABLED_PLUGINS_FILE": "plugins",
        "RABBITMQ_MNESIA_BASE": "data",
        "RABBITMQ_LOG_BASE": "",
    }
    return {key: str(folder / path) for key, path in paths.items()} | {
        "LANG": "C.UTF-8",
        "RABBITMQ_NODENAME": name,
        "RABBITMQ_DIST_PORT": str(cluster_port),
        # Schedulers that spin, or are pinned to cores, starve the workers beside them.
        "RABBITMQ_SCHEDULER_BUSY_WAIT_THRESHOLD": "none",
        "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
    }


def _choose_host(stack: ExitStack) -> Host:
    choice = os.environ.get(SETTING) or str(installed.find("rabbitmq-server") or DEFAULT_IMAGE)
    if choice.startswith(("/", ".")):
        if not shutil.which(choice):
            raise ConfigError(f"{SETTING}={choice!r} is not a program")
        return installed.Installed(Path(choice).absolute(), stack)
    with needs_extra("docker", f"without rabbitmq-server, running {choice} in Docker"):
        from twopool.devbroker.container import Containers
    return Containers(choice, stack)


@contextmanager
def throwaway_cluster(
    size: int,
    *,
    config: Mapping[str, object] | None = None,
    advanced: str = "[].",
    tls: Tls | None = None,
) -> Iterator[list[Node]]:
    """Start `size` nodes as one cluster.

    `config` adds lines to their `rabbitmq.conf`, and `advanced` is their `advanced.config`.

    TWOPOOL_TEST_BROKER picks the broker: the path of a `rabbitmq-server`, or a container image.
    Without it, the installed server runs, or else the official image.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        host = _choose_host(stack)
        nodes = [Node(host, folder / f"node{number}", stack) for number in range(size)]
        peers: dict[str, object] = {}  # only those that are up, or a node would wait for the rest
        cookie = secrets.token_hex(16)
        for number, node in enumerate(nodes):
            peers[f"cluster_formation.classic_config.nodes.{number}"] = node.name
            node.configure({**peers, **(config or {})}, advanced, tls, cookie)
            node.start()
        yield nodes


@contextmanager
def throwaway_node(
    *, config: Mapping[str, object] | None = None, advanced: str = "[].", tls: Tls | None = None
) -> Iterator[Node]:
    """A cluster of one."""
    with throwaway_cluster(1, config=config, advanced=advanced, tls=tls) as (node,):
        yield node
