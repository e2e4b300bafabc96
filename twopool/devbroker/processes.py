"""Folders that do not outlast this process, even if it is killed, and ports for its servers."""

import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from twopool.process_group import if_orphaned

LOOPBACK = "127.0.0.1"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="twopool-")).resolve()
    with if_orphaned('sleep 1; rm -rf "$0"', folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free TCP port that stays free while its server starts and restarts.

    It lies below the range of outgoing connections, and holding its UDP twin keeps other callers
    of this function away.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        while True:
            port = 10_000 + secrets.randbelow(20_000)
            with suppress(OSError), socket.socket() as trial:
                trial.bind((LOOPBACK, port))
                claim.bind((LOOPBACK, port))
                break
        yield port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
