"""Runs throwaway nodes from the RabbitMQ that is installed on this machine."""

import glob
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from twopool.devbroker.processes import LOOPBACK, reserved_port
from twopool.errors import TwopoolError
from twopool.process_group import process_group

# These come before PATH, where Debian and Fedora keep a wrapper that switches user.
FOLDERS = (
    "/usr/lib/rabbitmq/bin",
    "/usr/lib64/rabbitmq/bin",
    "/opt/homebrew/opt/rabbitmq/sbin",
    "/opt/homebrew/opt/erlang*/bin",
    "/usr/local/opt/rabbitmq/sbin",
    "/usr/local/opt/erlang*/bin",
)


def find(program: str, *first: Path) -> Path | None:
    known = [folder for pattern in FOLDERS for folder in glob.glob(pattern)]
    path = os.pathsep.join([*map(str, first), *known, *os.get_exec_path()])
    found = shutil.which(program, path=path)
    return Path(found) if found else None


class Installed:
    """The nodes share a private epmd, Erlang's name server, so that no daemon is left behind."""

    interface = LOOPBACK

    def __init__(self, server: Path, stack: ExitStack) -> None:
        epmd = find("epmd", server.parent)
        if epmd is None:
            raise TwopoolError(f"{server} needs Erlang's epmd, which is not on PATH")
        self._server = server
        self._inherited = {
            "PATH": os.pathsep.join([str(epmd.parent), *os.get_exec_path()]),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(stack.enter_context(reserved_port())),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        stack.enter_context(process_group([epmd], env=self._inherited))

    def node_name(self, name: str) -> str:
        return f"{name}@localhost"

    @contextmanager
    def serve(
        self, folder: Path, env: Mapping[str, str], ports: Sequence[int]
    ) -> Iterator[Callable[[], str | None]]:
        console = folder / "console.log"
        with (
            console.open("wb") as output,
            process_group(
                [self._server],
                cwd=folder,
                env={**self._inherited, **env},
                stdout=output,
                stderr=output,
            ) as process,
        ):
            yield lambda: None if process.poll() is None else console.read_text(errors="replace")

    def control(self, env: Mapping[str, str], arguments: Sequence[str]) -> tuple[int, bytes]:
        done = subprocess.run(
            [self._server.with_name("rabbitmqctl"), *arguments],
            env={**self._inherited, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return done.returncode, done.stdout
