"""Deliveries that wait on disk, first in and first out, in files that have no name."""

import os
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from typing import IO

from twopool.wire.frames import Delivery

MOST_BYTES = 4 << 30
FILE_BYTES = 128 << 20  # a file's space comes back only once all of it has been read

_ON_DISK = "/var/tmp"  # many systems keep /tmp in memory


@dataclass(slots=True)
class _Entry:
    """What stays in memory of a delivery that waits on disk."""

    tag: int
    redelivered: bool
    address: bytes
    arrived: float
    file: IO[bytes]
    offset: int
    properties_size: int
    size: int


class Spool:
    """The broker still has each of them unacknowledged, so nothing here needs to be durable."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def next_size(self) -> int:
        return self._entries[0].size

    @property
    def next_arrived(self) -> float:
        return self._entries[0].arrived

    def put(self, delivery: Delivery) -> None:
        """Raises `OSError` if there is no room."""
        size = len(delivery.properties) + len(delivery.body)
        if self._bytes + size > MOST_BYTES:
            raise OSError(f"{MOST_BYTES >> 30} GiB wait there already")
        file, offset = self._end()
        file.seek(offset)
        for part in (delivery.properties, delivery.body):
            if file.write(part) != len(part):
                raise OSError("the disk is full")
        about = (delivery.tag, delivery.redelivered, delivery.address, time.monotonic())
        self._entries.append(_Entry(*about, file, offset, len(delivery.properties), size))
        self._bytes += size

    def take(self) -> Delivery:
        entry = self._entries[0]
        entry.file.seek(entry.offset)
        properties = entry.file.read(entry.properties_size)
        body = entry.file.read(entry.size - entry.properties_size)
        self._drop_next()
        return Delivery(entry.tag, entry.redelivered, entry.address, properties, body)

    def clear(self) -> None:
        while self._entries:
            self._drop_next()

    def _end(self) -> tuple[IO[bytes], int]:
        if self._entries and (last := self._entries[-1]).offset + last.size < FILE_BYTES:
            return last.file, last.offset + last.size
        is_default = "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK)
        return tempfile.TemporaryFile(buffering=0, dir=_ON_DISK if is_default else None), 0

    def _drop_next(self) -> None:
        entry = self._entries.popleft()
        self._bytes -= entry.size
        if not self._entries or self._entries[0].file is not entry.file:
            entry.file.close()
