"""Where each runner's table lies in the memory that a handler process shares with the main one."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from twopool.executors import run_table
from twopool.executors.base import RunnerId
from twopool.executors.run_table import Cells

_CELL = 8  # bytes


def new_file() -> int:
    if hasattr(os, "memfd_create"):  # a container may have no folder to write in
        return os.memfd_create("twopool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedMemory:
    """The first cell is the stop flag. Both processes lay out the rest from the same slots."""

    def __init__(self, descriptor: int, slots: Mapping[RunnerId, int]) -> None:
        self._spans, end = {}, 1
        for runner, count in slots.items():
            self._spans[runner] = slice(end, end := end + run_table.size_of(count))
        os.ftruncate(descriptor, end * _CELL)
        self._cells: Any = memoryview(mmap.mmap(descriptor, end * _CELL)).cast("d")
        os.close(descriptor)
        self.stop_flag: Any = self._cells[:1]

    def table(self, runner: RunnerId) -> "Cells[float]":
        cells: Cells[float] = self._cells[self._spans[runner]]
        return cells
