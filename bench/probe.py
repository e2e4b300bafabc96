"""How the harness watches a contestant without slowing it: shared memory, and a file of waits.

Each process counts in a row of its own, because `+= 1` on a shared cell would lose counts. Nothing
is opened before it is used, so that a worker can fork after it has imported the handlers.
"""

import fcntl
import mmap
import os
import struct
import time
from functools import cached_property
from pathlib import Path

DONE, FAILED = range(2)  # the cells of a process's row
_ROWS_TAKEN, OUTAGE = range(2)  # the cells of the first row, which is for all
_ROW, _ROWS = 8, 512
_MOST_IDS = 2_000_000
_WAIT, _RUN = struct.Struct("qq"), struct.Struct("qqq")


class Probe:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._logs: dict[str, int] = {}
        os.register_at_fork(after_in_child=lambda: vars(self).pop("cells", None))

    def _map(self, name: str, size: int) -> mmap.mmap:
        with (self._folder / name).open("a+b") as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)

    @cached_property
    def shared(self) -> "memoryview[int]":
        return memoryview(self._map("cells", 8 * _ROW * _ROWS)).cast("q")

    @cached_property
    def cells(self) -> "memoryview[int]":
        """This process's own row."""
        with (self._folder / "cells").open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            row = self.shared[_ROWS_TAKEN] = self.shared[_ROWS_TAKEN] + 1
        return self.shared[row * _ROW : (row + 1) * _ROW]

    @cached_property
    def has_failed(self) -> mmap.mmap:
        """A byte for each message's id, since its retry may run in another process."""
        return self._map("failed", _MOST_IDS)

    def total(self, cell: int) -> int:
        return sum(self.shared[_ROW + cell : (self.shared[_ROWS_TAKEN] + 1) * _ROW : _ROW])

    def _append(self, name: str, record: bytes) -> None:
        if name not in self._logs:
            self._logs[name] = os.open(self._folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(self._logs[name], record)

    def _records(self, name: str, form: struct.Struct) -> list[tuple[int, ...]]:
        (file := self._folder / name).touch()
        return list(form.iter_unpack(file.read_bytes()))

    def record_wait(self, sent_ns: int) -> None:
        self._append("waits", _WAIT.pack(sent_ns, time.monotonic_ns()))

    def starts(self) -> dict[int, int]:
        """When each timed message first reached a handler, by when it was sent."""
        return dict(reversed(self._records("waits", _WAIT)))

    def record_run(self, customer: int, began_ns: int) -> None:
        self._append("runs", _RUN.pack(customer, began_ns, time.monotonic_ns()))

    def runs(self) -> list[tuple[int, ...]]:
        """The customer of each logged run, and when it began and ended."""
        return self._records("runs", _RUN)
