"""Standard output and error that never block the worker, even when nobody reads them."""

import atexit
import os
import select
import stat
import threading
import time
from collections import deque
from contextlib import suppress

from twopool.executors.processes.fork_server import flush_output

MOST_WAITING = 4 << 20  # bytes
STALLED_AFTER = 0.5  # seconds in which the reader took nothing


class Relay:
    """It stands between descriptors and a pipe or socket. Past its limit, it drops whole lines.

    A slow reader only slows the writers. Every process of the worker inherits the descriptors.
    """

    def __init__(self, descriptors: list[int]) -> None:
        self.dropped = 0  # lines
        self._target = os.dup(descriptors[0])
        self._source, writing = os.pipe()
        for descriptor in descriptors:
            os.dup2(writing, descriptor)
        os.close(writing)
        self._chunks: deque[bytes] = deque()
        self._size = self._untold = 0
        self._wrote_at = time.monotonic()
        self._changed = threading.Condition()

    def start(self) -> None:
        for work in (self._read, self._write):
            threading.Thread(target=work, name="twopool output", daemon=True).start()

    def drain(self) -> None:
        self._wrote_at = time.monotonic()
        while not self._is_stalled():
            with self._changed:
                if not self._chunks and not select.select([self._source], [], [], 0)[0]:
                    return
            time.sleep(0.002)

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._wrote_at > STALLED_AFTER

    def _read(self) -> None:
        while select.select([self._source], [], []):
            with self._changed:
                while self._size > MOST_WAITING and not self._is_stalled():
                    self._changed.wait(0.05)
                if not (chunk := os.read(self._source, 1 << 16)):
                    return
                if self._size > MOST_WAITING:
                    self.dropped += chunk.count(b"\n")
                    self._untold += chunk.count(b"\n")
                    continue
                if self._untold:
                    chunk = b"\ntwopool dropped %d unread lines\n%b" % (self._untold, chunk)
                    self._untold = 0
                self._chunks.append(chunk)
                self._size += len(chunk)
                self._changed.notify_all()

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
            left = chunk = self._chunks[0]
            with suppress(OSError):  # the reader is gone
                while left and select.select([], [self._target], []):
                    left = left[os.write(self._target, left[: select.PIPE_BUF]) :]
                    self._wrote_at = time.monotonic()
            with self._changed:
                self._chunks.popleft()
                self._size -= len(chunk)
                self._changed.notify_all()


class Output:
    """A relay for each of the two streams that can block. Files and terminals are left alone."""

    def __init__(self) -> None:
        streams: dict[tuple[int, int], list[int]] = {}
        for descriptor in (1, 2):
            with suppress(OSError):
                facts = os.fstat(descriptor)
                if stat.S_ISFIFO(facts.st_mode) or stat.S_ISSOCK(facts.st_mode):
                    streams.setdefault((facts.st_dev, facts.st_ino), []).append(descriptor)
        self._relays = list(map(Relay, streams.values()))

    @property
    def dropped(self) -> int:
        return sum(relay.dropped for relay in self._relays)

    def start(self) -> None:
        """After any fork that must not inherit threads."""
        for relay in self._relays:
            relay.start()
        atexit.register(self.drain)

    def drain(self) -> None:
        flush_output()
        for relay in self._relays:
            relay.drain()
