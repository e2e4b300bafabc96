"""A supervised worker's pipe to its supervisor: JSON lines, each a report or a fatal error."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from twopool.errors import TwopoolError
from twopool.observe.report import Report

VARIABLE = "_TWOPOOL_UPLINK"  # holds the file descriptor
PERIOD = 0.5


class Uplink:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._lock = threading.Lock()

    @classmethod
    def inherited(cls) -> Self | None:
        descriptor = os.environ.pop(VARIABLE, None)
        return None if descriptor is None else cls(int(descriptor))

    def keep_reporting(self, read: Callable[[], Report]) -> None:
        def report() -> None:
            while True:
                self.send({"report": read()})
                time.sleep(PERIOD)

        threading.Thread(target=report, name="twopool uplink", daemon=True).start()

    def send(self, news: object) -> None:
        line = json.dumps(news).encode() + b"\n"
        with self._lock:
            try:
                while line:
                    line = line[os.write(self._descriptor, line) :]
            except BrokenPipeError:  # the supervisor died before it had process_group this process
                os._exit(1)


@contextmanager
def errors_sent_to(uplink: Uplink | None) -> Iterator[None]:
    """The supervisor tells an error once, however many of its workers meet it."""
    try:
        yield
    except TwopoolError as error:
        if uplink is None:
            raise
        uplink.send({"error": str(error), "status": error.exit_status})
        sys.exit(error.exit_status)
