"""The process that imports the application once, so that handler processes can be forks of it.

It runs no handler. The main process's log needs the user's log set-up, so a fork of it writes that.
Where it cannot be forked, it does so itself.
"""

import fcntl
import gc
import logging
import os
import random
import socket
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from twopool.errors import TwopoolError
from twopool.executors.application import Application
from twopool.executors.processes import child, fork_server
from twopool.executors.processes.pipe import frame, receive

Load = Callable[[], Application]


def enter(load: Load, pipe: socket.socket, extra: int, is_fork: bool = False) -> None:
    """Where each forked process begins. It does nothing until the main one is watching it."""
    (order,) = receive(pipe)
    gc.freeze()  # a walk over the inherited objects would copy their pages
    before = _descriptors()
    try:
        application = load()
    except TwopoolError as error:
        pipe.sendall(frame("failed", str(error), error.exit_status))
        return
    if order == "handle":
        child.serve(application, pipe, extra, is_fork)
        return
    try:
        if order == "describe":
            pipe.sendall(frame("loaded", _describe(application), why := _unforkable(before)))
            if why is None:
                gc.freeze()  # a collection would copy every page that the forks share
                entry = partial(enter, lambda: application, is_fork=True)
                fork_server.serve(
                    socket.socket(fileno=extra), entry, {pipe: partial(receive, pipe)}
                )
        while True:
            _log(*receive(pipe))
    finally:
        child.run_exit_functions()


def _describe(application: Application) -> dict[str, Any]:
    settings = application.settings
    secrets = {name: getattr(settings, name) for name in ("url", "dedup_url")}
    return {
        "config": application.config.written(),
        "settings": {name: value.get_secret_value() for name, value in secrets.items() if value},
        "handlers": {route: tuple(info) for route, info in application.describe().items()},
        "has_hooks": bool(application.hooks),
    }


def _log(_: str, fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        with suppress(Exception):  # the user's filters may raise
            logger.handle(record)


def _unforkable(before: set[int]) -> str | None:
    """A fork would lack the import's threads, and garble the connections that it shares."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            return f"starts a thread, {thread.name}"
    for descriptor in _descriptors() - before:
        mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if not (stat.S_ISCHR(mode) or flags & os.O_APPEND):
            return "opens a file or a connection"
    if "numpy.random" in sys.modules:  # unlike `random`, it would repeat its numbers in each fork
        return "loads NumPy's random generators"
    if _has_own_random_generator():
        return "makes a random.Random"
    return "starts a thread in native code" if _has_native_threads() else None


def _has_own_random_generator() -> bool:
    """Python seeds only the module's own anew in a fork."""
    shared = random.random.__self__  # type: ignore[attr-defined]
    # `isinstance` would wake lazy proxies.
    kinds = (type(each).__mro__ for each in gc.get_objects() if each is not shared)
    return any(random.Random in bases and random.SystemRandom not in bases for bases in kinds)


def _has_native_threads() -> bool:
    """Those that are ready for a fork, such as NumPy's, end before each one, and do not count."""
    tasks = Path("/proc/self/task")
    if not tasks.exists() or len(list(tasks.iterdir())) == 1:
        return False
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(list(tasks.iterdir())) > 1


def _descriptors() -> set[int]:
    listed = os.listdir("/dev/fd")  # this has one of its own, which is closed by now
    return {int(name) for name in listed if os.path.exists(f"/dev/fd/{name}")}
