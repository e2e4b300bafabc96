"""A blocking sender's connection: opened when needed, and replaced when it is lost or silent."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from pamqp.commands import Confirm
from yarl import URL

from twopool.broker.backoff import log
from twopool.broker.blocking_connection import BlockingConnection
from twopool.broker.confirms import Confirms
from twopool.broker.handshake import LoggedIn, log_in_to_any
from twopool.broker.send_queue import PAUSE
from twopool.config import describe
from twopool.errors import AccessRefused, Unavailable
from twopool.log_limit import LogLimit

DOUBTED_AFTER = 1  # seconds of silence, after which the broker is asked for a sign of life
LONGEST_SILENCE = 20  # while messages are in flight, which a new connection could duplicate


class BlockingSession:
    """No call here waits. `wake` is called, from another thread, when a login has ended."""

    def __init__(
        self, urls: Sequence[URL], name: str, timeout: float, wake: Callable[[], None]
    ) -> None:
        self.connection: BlockingConnection | None = None
        self._urls = deque(urls)
        self._name = name
        self._patience = min(timeout / 4, 1)
        self._wake = wake
        self._login: Future[LoggedIn] | None = None
        self._retry_at = -math.inf
        self._pause = PAUSE / 2
        self._faults = LogLimit(log)

    def exchange(self) -> None:
        if connection := self.connection:
            connection.exchange()
            if connection.is_closing():
                self.connection = None
                self._urls.rotate(-1 - self._urls.index(connection.url))  # it is now tried last

    def connect(self) -> None:
        """Start a login, or take its result. Raises `Unavailable` once for each that fails."""
        if self._login is None and time.monotonic() >= self._retry_at:
            self._login = self._start_login()
        if self._login is None or not self._login.done():
            return
        login, self._login = self._login, None
        try:
            self.connection = BlockingConnection(login.result())
        except AccessRefused:
            raise
        except Unavailable as fault:
            self._retry_at, self._pause = time.monotonic() + self._pause, min(self._pause * 2, 1)
            self._faults.warning(f"cannot publish, and will keep trying: {fault}")
            raise
        if self._retry_at > -math.inf:
            log.info("reconnected to %s (%s)", describe(self.connection.url), self._name)
            self._faults.flush()
        self._retry_at, self._pause = -math.inf, PAUSE / 2

    def is_alive(self, confirms: Confirms | None) -> bool:
        """False while in doubt: a firewall can drop an idle connection and tell neither end."""
        connection, now = self.connection, time.monotonic()
        assert connection is not None
        if confirms and confirms.blocked is not None:
            return True  # such a broker reads no question
        if connection.asked_at is None:
            if confirms and now - connection.heard_at > DOUBTED_AFTER:
                connection.ask(confirms.channel.number, Confirm.Select())  # it changes nothing
            return connection.asked_at is None
        was_quiet = connection.asked_at - connection.heard_at > DOUBTED_AFTER
        is_idle = was_quiet and not (confirms and confirms.is_awaited)
        if now - connection.asked_at > (self._patience if is_idle else LONGEST_SILENCE):
            connection.transport.abort("the broker went silent")
        return False

    def _start_login(self) -> Future[LoggedIn]:
        """Only a thread can be left waiting for a name server when the caller's time is up."""
        login: Future[LoggedIn] = Future()
        urls = list(self._urls)

        def log_in() -> None:
            try:
                login.set_result(log_in_to_any(urls, self._name))
            except Unavailable as fault:
                login.set_exception(fault)
            self._wake()

        try:
            threading.Thread(target=log_in, name="twopool dial", daemon=True).start()
        except RuntimeError:  # from Python 3.12, an `atexit` function can start none
            log_in()
        return login
