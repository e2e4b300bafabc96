"""Processes, folders and ports that do not outlast this process, even if it is killed."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"


@contextmanager
def _if_orphaned(script: str, argument: object) -> Iterator[None]:
    """Run a shell script if this process dies inside the block, which closes the shell's input."""
    with subprocess.Popen(
        ["/bin/sh", "-c", f"read line || {{ {script}; }}", str(argument)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()


@contextmanager
def tethered(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process, and kill it with all its children at the end. `options` are `Popen`'s."""
    options = {"stdin": subprocess.DEVNULL, **options}
    with (
        subprocess.Popen(command, start_new_session=True, **options) as process,
        _if_orphaned('kill -s KILL -- "-$0"', process.pid),
    ):
        try:
            yield process
        finally:
            # For a group that has already exited, macOS raises the second of these.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="twopool-")).resolve()
    with _if_orphaned('sleep 1; rm -rf "$0"', folder):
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
