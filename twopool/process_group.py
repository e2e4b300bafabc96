"""Processes that do not outlast this one, even if it is killed."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def if_orphaned(script: str, argument: object) -> Iterator[None]:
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


def killed_if_orphaned(group: int) -> AbstractContextManager[None]:
    return if_orphaned('kill -s KILL -- "-$0"', group)


@contextmanager
def process_group(
    command: Sequence[str | Path], **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process, and kill it with all its children at the end. `options` are `Popen`'s."""
    options = {"stdin": subprocess.DEVNULL, **options}
    with (
        subprocess.Popen(command, start_new_session=True, **options) as process,
        killed_if_orphaned(process.pid),
    ):
        try:
            yield process
        finally:
            # For a group that has already exited, macOS raises the second of these.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
