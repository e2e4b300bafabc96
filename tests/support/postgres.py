"""A private PostgreSQL on loopback. It will not run as root, so root starts it as `nobody`."""

import glob
import os
import pwd
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psycopg

from tests.support.waiting import eventually
from twopool.devbroker.processes import LOOPBACK, reserved_port, scratch_folder
from twopool.process_group import process_group


def _program(name):
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, "PostgreSQL is not installed: run scripts/test"
    return found


class Postgres:
    """`durable` makes commits wait for the disk, as they do in production."""

    def __init__(self, *, durable=False):
        self._settings = [] if durable else ["-c", "fsync=off"]
        self._password = secrets.token_hex(8)
        self._stack, self._running = ExitStack(), ExitStack()

    def __enter__(self):
        self.port = self._stack.enter_context(reserved_port())
        folder = self._stack.enter_context(scratch_folder())
        self._stack.callback(self.stop)
        self._options = {"cwd": folder, "env": {"LC_ALL": "C"}}
        (folder / "password").write_text(self._password)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        create = "-D data -U twopool -A scram-sha-256 --pwfile password -E UTF8 --no-sync"
        command = [_program("initdb"), *create.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._options)
        self.start()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self):
        listen = ["-h", LOOPBACK, "-p", str(self.port), "-k", ""]
        command = [_program("postgres"), "-D", "data", *listen, *self._settings]
        server = process_group(command, stderr=subprocess.DEVNULL, **self._options)
        self._server = self._running.enter_context(server)
        eventually(self._answers)

    def stop(self):
        """As in a crash, but it frees its shared memory."""
        with self._running, suppress(AttributeError):
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()

    def url(self, name):
        return f"postgresql://twopool:{self._password}@{LOOPBACK}:{self.port}/{name}"

    def run(self, sql, name="postgres"):
        with psycopg.connect(self.url(name), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def database(self):
        """The URL of an empty one."""
        name = f"test_{secrets.token_hex(4)}"
        self.run(f"CREATE DATABASE {name}")
        yield self.url(name)
        self.run(f"DROP DATABASE {name} WITH (FORCE)")

    def _answers(self):
        assert self._server.poll() is None, "PostgreSQL has exited"
        with suppress(psycopg.OperationalError):
            return self.run("SELECT 1")
