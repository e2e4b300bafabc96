"""The private broker, and what a scene may put between it and a contestant."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import trustme
from yarl import URL

from tests.support.proxy import Proxy
from twopool.devbroker.node import Node, Tls, throwaway_node
from twopool.devbroker.processes import LOOPBACK, scratch_folder

Link = Literal["direct", "tls", "delayed"]
ROUND_TRIP_SECONDS = 0.002
ROOT = Path(__file__).parents[1]
RELEASE = "2dab5b4"


@dataclass(frozen=True)
class Arena:
    node: Node
    authority: Path
    processes: list[psutil.Process]  # the broker's; none if it runs in a container

    def released(self) -> Path:
        """A folder with the released package, taken from git when it is first needed."""
        source = self.authority.with_name("released")
        if not source.exists():
            archive = subprocess.check_output(["git", "archive", RELEASE, "twopool"], cwd=ROOT)
            source.mkdir()
            subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
        return source

    def through(self, link: Link, url: str, stack: ExitStack) -> str:
        if link == "tls":
            return str(URL(url).with_scheme("amqps").with_port(self.node.tls_port))
        if link == "delayed":
            proxy = Proxy(url, delay=ROUND_TRIP_SECONDS / 2)  # type: ignore[no-untyped-call]
            return str(stack.enter_context(proxy).url)
        return url


@contextmanager
def open_arena() -> Iterator[Arena]:
    authority = trustme.CA()
    issued = authority.issue_cert(LOOPBACK)
    tls = Tls(issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes())
    with scratch_folder() as folder, throwaway_node(tls=tls) as node:
        authority.cert_pem.write_to_path(folder / "authority.pem")
        started = psutil.Process().children(recursive=True)
        erlang = [process for process in started if process.name().startswith("beam")]
        yield Arena(node, folder / "authority.pem", erlang)
