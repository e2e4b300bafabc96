"""The main process's log, written by another process through the application's own log set-up."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from twopool.executors.processes.pipe import Pipe

DIRECT = "_direct"  # an `extra`, for a record that the log writer would not live to write
MOST_UNSENT = 1 << 20  # bytes; past this, the application's log handlers are taken to hang
_PLAIN = (str, int, float, bool, type(None))
_FORMATTED = {"args": (), "exc_info": None, "exc_text": None}


@contextmanager
def forwarding(pipe: Pipe) -> Iterator[None]:
    root, own = logging.getLogger(), logging.getLogger("twopool")
    direct, level = root.handlers, own.level
    root.handlers = [_Forwarder(pipe, direct)]
    own.setLevel(logging.DEBUG)  # the log writer knows the level
    try:
        yield
    finally:
        root.handlers = direct
        own.setLevel(level)


class _Forwarder(logging.Handler):
    """It writes directly what the log writer cannot take."""

    def __init__(self, pipe: Pipe, direct: list[logging.Handler]) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._pipe = pipe
        self._direct = direct

    def emit(self, record: logging.LogRecord) -> None:
        pipe, is_in_loop = self._pipe, asyncio._get_running_loop() is self._loop
        is_direct = vars(record).pop(DIRECT, False) or not is_in_loop
        if not is_direct and not pipe.closed.done() and pipe.unsent < MOST_UNSENT:
            fields = {k: v if type(v) in _PLAIN else str(v) for k, v in vars(record).items()}
            pipe.send("log", fields | {"msg": self.format(record), **_FORMATTED})
        elif record.levelno >= logging.getLogger().level:
            for handler in self._direct:
                handler.handle(record)
