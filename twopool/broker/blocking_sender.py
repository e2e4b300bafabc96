"""Publishing in the caller's own thread or greenlet, with one connection for all of them.

Each caller queues its message. One of those who wait does the reading and writing for all, and
hands that job on when its own message is confirmed.
"""

import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

from pamqp import commands
from yarl import URL

from twopool.broker.blocking_connection import BlockingConnection, Poll, poller
from twopool.broker.blocking_future import BlockingFuture
from twopool.broker.blocking_session import BlockingSession
from twopool.broker.confirms import Channel
from twopool.broker.port import Sealed
from twopool.broker.send_queue import TICK, KnownQueues, SendQueue
from twopool.errors import BrokerError, Rejected, Unavailable
from twopool.wire.frames import Closed, address

JUST_NOW = 0.002

open_calls = ContextVar("open_calls", default=0)
"""In a signal handler or a log handler: how many blocking calls it has interrupted."""


class _Polling(threading.local):
    """Each thread has its own, since gevent's belongs to the thread that made it."""

    socket: object = None
    poll: Poll


class BlockingSender:
    """A sender whose futures and coroutines block. Any number of callers may use it at once."""

    def __init__(
        self, urls: Sequence[URL], name: str, timeout: float, *, resend_nacked: bool = True
    ) -> None:
        self._timeout = timeout
        self._queue = SendQueue(timeout, lambda: None, self._later, resend_nacked=resend_nacked)
        self._session = BlockingSession(urls, name, timeout, self._wake_driver)
        self._known = KnownQueues()
        self._lookups: deque[tuple[str, BlockingFuture]] = deque()
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._tick_at = 0.0
        self._is_opening = self._is_looking = False
        # Not a lock: Ctrl-C just after `acquire` would leave no way to tell who must release it.
        self._turn: dict[str, object] = {}
        self._driver = 0  # the thread that has the turn
        self._sleepers: deque[BlockingFuture] = deque()
        self._woken, self._waker = socket.socketpair()
        self._woken.setblocking(False)
        self._waker.setblocking(False)
        self._own = _Polling()

    @property
    def url(self) -> URL | None:
        connection = self._session.connection
        return connection.url if connection else self._queue.url

    def send(self, exchange: str, key: str, properties: bytes, body: bytes) -> BlockingFuture:
        """It is written once a caller waits for it."""
        future = BlockingFuture(self.wait)
        self._queue.add(exchange, key, properties, body, future)
        return future

    def send_and_wait(self, message: Sealed) -> None:
        future = BlockingFuture(self.wait)
        self.wait(future, math.inf, message)
        future.result()

    async def require(self, queue: str) -> None:
        if queue not in self._known:
            future = BlockingFuture(self.wait)
            self._lookups.append((queue, future))
            self.wait(future, time.monotonic() + self._timeout)
            await future

    def close(self, *, inherited: bool = False) -> None:
        """A connection that came with a fork is still the parent's, so nothing is said on it."""
        if inherited or self._turn.setdefault("of", self) is self:
            if connection := self._session.connection:
                connection.abort() if inherited else connection.close()
            self._woken.close()
            self._waker.close()

    # Taking turns.

    def wait(
        self, future: BlockingFuture, deadline: float = math.inf, unsent: Sealed | None = None
    ) -> None:
        outer = open_calls.get()
        try:
            open_calls.set(outer + 1)  # before it takes the turn: a signal may come at any time
            if unsent is not None and not self._send_alone(future, *unsent):
                self._queue.add(*unsent, future)
            while not future.is_done:
                if self._turn.setdefault("of", future) is future:
                    self._drive(future, deadline)
                else:
                    self._sleep(future)
                if not future.is_done and time.monotonic() > deadline:
                    raise Unavailable(self._queue.trouble)
            self._leave(future, outer)
        except BaseException:  # not `finally`, since Ctrl-C may also strike while it leaves
            self._leave(future, outer)
            raise

    def _leave(self, future: BlockingFuture, outer: int) -> None:
        future.is_done = True  # an interrupted caller's message is not sent later
        if self._turn.get("of") is future:
            self._driver = 0
            self._turn.clear()
        open_calls.set(outer)
        if self._sleepers and not self._turn:
            self._hand_over()

    def _sleep(self, future: BlockingFuture) -> None:
        if future.sleeper is None:
            future.sleeper = threading.Lock()
            future.sleeper.acquire()
            self._sleepers.append(future)
            self._wake_driver()
        if self._driver == threading.get_ident():
            time.sleep(0.001)  # greenlets with threads left unpatched: a lock would stop them all
        elif self._turn and not future.done():
            future.sleeper.acquire(timeout=TICK)

    def _hand_over(self) -> None:
        """Wake the caller who has waited longest. Should this miss, each sleeps only a tick."""
        with suppress(IndexError):
            while (future := self._sleepers.popleft()).done():
                pass
            self._sleepers.appendleft(future)
            future.wake()

    def _wake_driver(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def _drive(self, future: BlockingFuture, deadline: float) -> None:
        self._driver = threading.get_ident()
        queue, is_busy = self._queue, True
        try:
            if self._fresh_connection() and queue.confirms:
                queue.flush()
            else:
                self._step(future)
            while not future.is_done and time.monotonic() <= deadline:
                is_busy = False
                self._wait_for_news()
                is_busy = True
                self._step(future)
        except BaseException:
            if is_busy:
                self._abort()
            raise
        queue.has_waiting()  # which frees the bodies that are confirmed

    # Reading and writing, by one caller at a time.

    def _send_alone(
        self, future: BlockingFuture, exchange: str, key: str, properties: bytes, body: bytes
    ) -> bool:
        """Whether it was written. A lone message is queued only if its answer is no plain confirm.

        That spares a third of a call's CPU time.
        """
        if self._sleepers or self._turn.setdefault("of", future) is not future:
            return False
        self._driver = threading.get_ident()
        connection, confirms = self._fresh_connection(), self._queue.confirms
        if connection is None or confirms is None:
            return False
        data, confirm = confirms.frame_alone(address(exchange, key), properties, body)
        if not data:
            return False
        if (own := self._own).socket is not connection.socket:
            own.poll, own.socket = poller([self._woken, connection.socket]), connection.socket
        try:
            connection.write(data)
            if not connection.unsent:
                own.poll(TICK * 1000)
            if (answer := connection.read()) == confirm:
                confirms.count_confirmed()
                future.is_done = True
            else:
                self._queue.add(exchange, key, properties, body, future, written_on=confirms)
                if answer is not None:
                    connection.receive(answer)
        except BaseException:
            self._abort()
            raise
        return True

    def _fresh_connection(self) -> BlockingConnection | None:
        """Any other is read first, so that nothing is written to one that has closed."""
        connection = self._session.connection
        is_fresh = connection is not None and time.monotonic() - connection.heard_at < JUST_NOW
        return connection if is_fresh and not self._lookups else None

    def _abort(self) -> None:
        """Ctrl-C can strike between any two lines, and leave the messages misnumbered."""
        if connection := self._session.connection:
            connection.transport.abort("the publisher was interrupted")

    def _wait_for_news(self) -> None:
        readers, writer = [self._woken], None
        if connection := self._session.connection:
            if connection.is_closing():
                return
            readers.append(connection.socket)
            writer = connection.socket if connection.unsent else None
        ready = poller(readers, writer)(max(self._tick_at - time.monotonic(), 0) * 1000)
        if self._woken.fileno() in dict(ready):
            with suppress(OSError):
                self._woken.recv(4096)

    def _step(self, own: BlockingFuture) -> None:
        self._session.exchange()
        if not own.is_done:
            self._run_timers()
            self._write()

    def _later(self, delay: float, function: Callable[[], None]) -> None:
        self._timers.append((time.monotonic() + delay, function))

    def _run_timers(self) -> None:
        if (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + TICK
            self._queue.tick()
            timers, self._timers = self._timers, []
            for due, function in timers:
                function() if due <= now else self._timers.append((due, function))

    def _write(self) -> None:
        queue, session = self._queue, self._session
        if session.connection is None:
            self._connect()
        connection = session.connection
        if connection is None or not session.is_alive(queue.confirms):
            return
        if queue.confirms is None and not self._is_opening:
            self._is_opening = True
            connection.request(commands.Confirm.Select(), partial(self._opened, connection))
        if self._lookups and not self._is_looking:
            self._look(connection)
        queue.flush()

    def _connect(self) -> None:
        if time.monotonic() >= self._queue.reopen_at:
            try:
                self._session.connect()
            except Unavailable as fault:
                if not self._queue.could_not_open(fault):
                    while self._lookups:
                        self._lookups.popleft()[1].set_exception(type(fault)(str(fault)))

    def _opened(self, connection: BlockingConnection, number: int, closed: Closed | None) -> None:
        self._is_opening = False
        if closed:
            self._queue.lost(closed, pause=True)
            return
        close = partial(connection.close_channel, number)
        url, transport = connection.url, connection.transport
        self._queue.opened(Channel(url, transport, number, connection.frame_max, close))

    def _look(self, connection: BlockingConnection) -> None:
        while self._lookups:
            queue, future = self._lookups[0]
            if not future.done() and queue not in self._known:
                self._is_looking = True
                look = commands.Queue.Declare(queue=queue, passive=True)
                connection.request(look, partial(self._looked, connection))
                return
            self._lookups.popleft()[1].set_result(None)

    def _looked(self, connection: BlockingConnection, number: int, closed: Closed | None) -> None:
        self._is_looking = False
        if connection.transport.closed:
            return
        if closed is None:
            connection.close_channel(number)
        queue, future = self._lookups.popleft()
        try:
            found = closed is None or self._known.may_exist(Rejected(closed.text, closed.code))
            self._known.note(queue, found)
        except BrokerError as error:
            future.set_exception(error)
        else:
            future.set_result(None)
