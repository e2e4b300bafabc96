"""The `twopool` command as a real process."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
TWOPOOL = Path(sys.executable).with_name("twopool")


def has_ended(process):
    """Of a psutil process, whether or not its parent has reaped it."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until_ended(processes):
    eventually(lambda: all(map(has_ended, processes)))


class Process:
    """A command in the background. Its two output streams go to one file."""

    def __init__(self, popen, output_file):
        self.pid = popen.pid
        self._popen = popen
        self._output_file = output_file

    @property
    def output(self):
        return self._output_file.read_text(errors="replace")

    @property
    def alive(self):
        return self._popen.poll() is None

    @property
    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    @property
    def memory(self):
        """Resident bytes."""
        return psutil.Process(self.pid).memory_info().rss

    @property
    def cpu_seconds(self):
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    def wait_for(self, text):
        eventually(lambda: not self.alive or text in self.output)
        assert text in self.output

    def signal(self, number):
        self._popen.send_signal(number)

    def wait(self, timeout=PATIENCE):
        return self._popen.wait(timeout)

    def stop(self):
        """SIGTERM, and the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """Handler processes outlive their worker by a moment, in which a run could still end."""
        descendants = self.descendants
        self.signal(signal.SIGKILL)
        status = self.wait()
        wait_until_ended(descendants)
        return status
