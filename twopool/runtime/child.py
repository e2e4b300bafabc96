"""One place in a supervisor's team: a worker process, and each that replaces it."""

import json
import logging
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import BinaryIO

from twopool.errors import TwopoolError
from twopool.observe import report
from twopool.observe.report import Report, Series, total, without_gauges
from twopool.process_group import process_group
from twopool.runtime import uplink

log = logging.getLogger("twopool.supervisor")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
STEADY_AFTER = 30  # a process that lived this long is replaced at once again


class Child:
    _process: subprocess.Popen[bytes]
    _pipe: BinaryIO
    _unread: bytes

    def __init__(self, command: Sequence[str]) -> None:
        self.status: int | None = None  # None while it runs
        self.error: TwopoolError | None = None  # what it gave up on
        self.has_worked = False
        self._command = command
        self._resources = ExitStack()
        self._past: Series = {"restarts": [0]}
        self._report = Report(self._past, ["starting"], [])  # replaced whole: threads read it
        self._heard: float | None = None
        self._restart_at: float | None = None
        self._pause = FIRST_PAUSE
        self._start()

    def read(self) -> Report:
        (series, unready, stuck), heard = self._report, self._heard
        if heard is not None and (silent := time.monotonic() - heard) > report.STALLED_AFTER:
            unready = stuck = [f"silent for {silent:.0f} s"]
        who = f"process {self._process.pid}"
        return Report(series, *([f"{who}: {why}" for why in each] for each in (unready, stuck)))

    def poll(self) -> None:
        if self.status is not None:
            return
        status = self._process.poll()
        *lines, self._unread = (self._unread + (self._pipe.read() or b"")).split(b"\n")
        for line in lines:
            self._hear(line)
        if status is not None:
            self.close()
            self.status, self._heard = status, None
            self._past = total([without_gauges(self._report.series), {"restarts": [1]}])
            self._report = Report(self._past, ["ended"], [])

    def revive(self) -> None:
        """Replace a process that has ended, after a pause that doubles while they keep ending."""
        if self.status is None:
            return
        now = time.monotonic()
        if self._restart_at is None:
            pause = FIRST_PAUSE if now - self._began > STEADY_AFTER else self._pause
            self._restart_at, self._pause = now + pause, min(pause * 2, LONGEST_PAUSE)
            ending = f"failed: {self.error}" if self.error else _ending(self.status)
            log.error("process %d %s; another starts in %g s", self._process.pid, ending, pause)
        elif now >= self._restart_at:
            self.status = self.error = self._restart_at = None
            self._start()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        """Kill it, and whatever it started."""
        self._resources.close()

    def _start(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._pipe = self._resources.enter_context(os.fdopen(reading, "rb"))
        self._unread = b""
        self._began = time.monotonic()
        environment = os.environ | {uplink.VARIABLE: str(writing)}
        with os.fdopen(writing, "wb"):
            # In a session of its own, it hears of a terminal's Ctrl-C only from the supervisor.
            process = process_group(self._command, env=environment, pass_fds=[writing])
            self._process = self._resources.enter_context(process)

    def _hear(self, line: bytes) -> None:
        match json.loads(line):
            case {"report": [series, unready, stuck]}:
                self._report = Report(total([self._past, series]), unready, stuck)
                self._heard = time.monotonic()
                self.has_worked |= unready != ["starting"]
            case {"error": text, "status": status}:
                self.error = TwopoolError(text)
                self.error.exit_status = status


def _ending(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
