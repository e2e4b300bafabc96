"""A private Redis or Valkey on loopback that keeps nothing on disk."""

import shutil
import subprocess
from contextlib import ExitStack

from redis import Redis

from tests.support.waiting import eventually
from twopool.devbroker.processes import LOOPBACK, is_listening
from twopool.process_group import process_group


class RedisServer:
    def __init__(self, port, folder):
        self.port = port
        self.url = f"redis://{LOOPBACK}:{port}/0"
        self._folder = folder
        self._running = ExitStack()

    def start(self):
        """Starts empty, also after `kill`."""
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "redis-server is not installed: run scripts/test"
        command = [program, "--bind", LOOPBACK, "--port", str(self.port), "--save", ""]
        server = process_group(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        self.pid = self._running.enter_context(server).pid
        eventually(lambda: is_listening(self.port))

    def flush(self):
        with Redis.from_url(self.url) as admin:
            admin.flushall()

    def kill(self):
        self._running.close()
