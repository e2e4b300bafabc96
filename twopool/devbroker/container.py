"""Runs throwaway nodes in containers, through testcontainers."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from docker.errors import DockerException  # type: ignore[import-untyped]
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network

from twopool.devbroker.processes import LOOPBACK
from twopool.errors import TwopoolError

RABBITMQ_USER = 999  # and its group, in the official image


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
            .with_volume_mapping(folder, str(folder), "rw")
            .with_network(self._network)
            .with_network_aliases(folder.name)
        )
        # `with_bind_ports` cannot name an interface. Docker's client, which gets these, can.
        bindings: dict[str, Any] = {f"{port}/tcp": (LOOPBACK, port) for port in ports}
        container.ports.update(bindings)
        with ExitStack() as stack:
            try:
                container.with_kwargs(hostname=folder.name, **_as_owner(container, folder))
                self._running[env["RABBITMQ_NODENAME"]] = stack.enter_context(container)
            except DockerException as error:
                raise TwopoolError(f"cannot run {self._image}: {error}") from error
            yield lambda: _last_words(container)

    def control(self, env: Mapping[str, str], arguments: Sequence[str]) -> tuple[int, bytes]:
        status, output = self._running[env["RABBITMQ_NODENAME"]].exec(["rabbitmqctl", *arguments])
        return status, output


def _as_owner(container: DockerContainer, folder: Path) -> dict[str, str]:
    """The server must run as the owner of its files, which only that user may read."""
    if "name=rootless" in container.get_docker_client().client.info().get("SecurityOptions", []):
        # We are root in there, and the image's entrypoint would leave root for another user.
        return {"user": "0:0", "entrypoint": "rabbitmq-server"}
    if os.getuid() != 0:
        return {"user": f"{os.getuid()}:{os.getgid()}"}
    for path in (folder, *folder.iterdir()):
        os.chown(path, RABBITMQ_USER, RABBITMQ_USER, follow_symlinks=False)
    return {"user": f"{RABBITMQ_USER}:{RABBITMQ_USER}"}


def _last_words(container: DockerContainer) -> str | None:
    container.reload()
    if container.status != "exited":
        return None
    return b"".join(container.get_logs()).decode(errors="replace")
