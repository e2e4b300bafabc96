"""How the harness watches a contestant without slowing it: shared memory, and a file of waits."""

import mmap
import os
import struct
import time
from pathlib import Path

DONE, FAILED, OUTAGE = range(3)
_WAIT = struct.Struct("qq")


class Probe:
    def __init__(self, folder: str) -> None:
        self._waits = Path(folder, "waits")
        self._log = self._waits.open("ab", buffering=0)
        with Path(folder, "cells").open("a+b") as file:
            os.truncate(file.fileno(), mmap.PAGESIZE)
            self.cells = memoryview(mmap.mmap(file.fileno(), mmap.PAGESIZE)).cast("q")

    def record_wait(self, sent_ns: int) -> None:
        self._log.write(_WAIT.pack(sent_ns, time.monotonic_ns()))

    def starts(self) -> dict[int, int]:
        """When each timed message first reached a handler, by when it was sent."""
        records = list(_WAIT.iter_unpack(self._waits.read_bytes()))
        return dict(reversed(records))

    def close(self) -> None:
        self._log.close()
