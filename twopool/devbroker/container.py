"""Runs throwaway nodes in containers, through testcontainers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from docker.errors import DockerException  # type: ignore[import-untyped]
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network

from twopool.devbroker.processes import LOOPBACK
from twopool.errors import TwopoolError


class Containers:
    """A node's folder is mounted at its own path, so its data outlives a killed container."""

    interface = "0.0.0.0"  # inside the container; its ports are published on loopback only

    def __init__(self, image: str, stack: ExitStack) -> None:
        self._image = image
        self._running: dict[str, DockerContainer] = {}
        try:
            self._network = stack.enter_context(Network())
        except DockerException as error:
            raise TwopoolError(
                f"cannot run {image}: Docker does not answer. Start it, or install rabbitmq-server"
            ) from error

    def node_name(self, name: str) -> str:
        return f"rabbit@{name}"

    @contextmanager
    def serve(
        self, folder: Path, env: Mapping[str, str], ports: Sequence[int]
    ) -> Iterator[Callable[[], str | None]]:
        container = (
            DockerContainer(self._image, env=dict(env))
            .with_kwargs(hostname=folder.name, user=f"{os.getuid()}:{os.getgid()}")
            .with_volume_mapping(folder, str(folder), "rw")
            .with_network(self._network)
            .with_network_aliases(folder.name)
        )
        for port in ports:
            container.with_bind_ports(port, (LOOPBACK, port))  # type: ignore[arg-type]
        with ExitStack() as stack:
            try:
                self._running[env["RABBITMQ_NODENAME"]] = stack.enter_context(container)
            except DockerException as error:
                raise TwopoolError(f"cannot run {self._image}: {error}") from error
            yield lambda: _last_words(container)

    def control(self, env: Mapping[str, str], arguments: Sequence[str]) -> tuple[int, bytes]:
        status, output = self._running[env["RABBITMQ_NODENAME"]].exec(["rabbitmqctl", *arguments])
        return status, output


def _last_words(container: DockerContainer) -> str | None:
    container.reload()
    if container.status != "exited":
        return None
    return b"".join(container.get_logs()).decode(errors="replace")
