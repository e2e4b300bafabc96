"""A connection with no event loop: it reads and writes only when its owner says so."""

import asyncio
import itertools
import select
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from pamqp import commands, frame
from pamqp.base import Frame

from twopool.broker.handshake import LoggedIn
from twopool.broker.transport import MessageTransport
from twopool.wire.frames import Closed, Delivery, Signal

CLOSE_TIMEOUT = 0.25

_READ_BYTES = 4096  # as a rule only confirms come, and a larger buffer takes longer to make
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Answer = Callable[[int, Closed | None], None]  # a channel's number, and why it closed, if it did
Poll = Callable[[float], list[tuple[int, int]]]  # waits so many ms at most, for files to be ready


def poller(readers: list[socket.socket], writer: socket.socket | None = None) -> Poll:
    """gevent patches these calls, and eventlet takes `poll` away."""
    if not hasattr(select, "poll"):
        sets = (readers, [writer] if writer else [], list[socket.socket]())
        return lambda ms: [(each.fileno(), 0) for each in select.select(*sets, ms / 1000)[0]]
    poll = select.poll()
    for each in readers:
        poll.register(each.fileno(), select.POLLIN | (select.POLLOUT if each is writer else 0))
    return poll.poll


def _raise_unless_from_socket(error: OSError) -> None:
    """A signal handler's `TimeoutError` is one too, and may follow a read or write that worked."""
    if error.errno is None:
        raise error


class _Request(NamedTuple):
    """Listens on a channel until its first method is answered."""

    number: int
    answer: Answer

    def on_deliveries(self, deliveries: list[Delivery]) -> None:
        """It consumes nothing."""

    def on_signal(self, signal: Signal) -> None:
        if isinstance(signal, Closed):
            self.answer(self.number, signal)


class BlockingConnection(asyncio.WriteTransport, asyncio.Protocol):
    """The socket under a `MessageTransport`, and the client above it. Only `close` waits."""

    def __init__(self, login: LoggedIn) -> None:
        super().__init__()
        self.url, self.socket, self.frame_max, channel_max = login
        self.socket.setblocking(False)
        self.transport = MessageTransport()
        self.transport.attach(self, self)
        self.unsent = bytearray()
        self.heard_at = time.monotonic()
        self.asked_at: float | None = None  # when a question was put, with nothing heard since
        self._numbers = itertools.cycle(range(1, channel_max + 1))
        self._is_tls = login.url.scheme == "amqps"

    def request(self, method: Frame, answer: Answer) -> None:
        """Open a channel and send one method on it."""
        number = next(n for n in self._numbers if n not in self.transport.listeners)
        self.transport.listeners[number] = _Request(number, answer)
        self.ask(number, commands.Channel.Open(), method)

    def ask(self, channel: int, *methods: Frame) -> None:
        self.asked_at = self.asked_at or time.monotonic()
        self._send(channel, *methods)

    def close_channel(self, number: int) -> None:
        self.transport.listeners.pop(number, None)
        self._send(number, commands.Channel.Close(200, "", 0, 0))

    def exchange(self) -> None:
        """Write what is left over, and read what has come."""
        if self.unsent and self._write_some() and self.asked_at:
            self.asked_at = time.monotonic()  # the question is still on its way
        while not self.is_closing() and (data := self.read()) is not None:
            self.receive(data)
            if len(data) < _READ_BYTES and not self._is_tls:  # TLS may hold more than it gave
                break

    def receive(self, data: bytes) -> None:
        if data:
            self.transport.data_received(data)
        else:
            self.transport.abort("the connection was lost")

    def read(self) -> bytes | None:
        """To be passed to `receive`. It is None if nothing has come, and empty at the end."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except _WOULD_BLOCK:
            return None
        except OSError as error:
            _raise_unless_from_socket(error)
            return b""
        self.heard_at, self.asked_at = time.monotonic(), None
        return data

    def close(self) -> None:
        """A blocked or silent broker never answers, so the socket is cut at a deadline."""
        deadline = time.monotonic() + CLOSE_TIMEOUT
        try:
            self._send(0, commands.Connection.Close(200, "", 0, 0))
            while not self.is_closing() and (left := deadline - time.monotonic()) > 0:
                poller([self.socket])(left * 1000)
                self.exchange()
        finally:
            self.abort()

    def _send(self, channel: int, *methods: Frame) -> None:
        self.transport.write(b"".join(frame.marshal(method, channel) for method in methods))

    def _write_some(self) -> bool:
        before = len(self.unsent)
        # A failed write shows in the next read, after whatever the broker gave as its reason.
        try:
            while self.unsent and (count := self.socket.send(self.unsent)):
                del self.unsent[:count]
        except OSError as error:
            _raise_unless_from_socket(error)
        return len(self.unsent) < before

    # What the message transport calls.

    def write(self, data: Any) -> None:
        self.unsent += data
        self._write_some()

    def is_closing(self) -> bool:
        return self.socket.fileno() < 0

    def abort(self) -> None:
        self.socket.close()

    def data_received(self, data: bytes) -> None:
        while data:
            size, number, method = frame.unmarshal(data)
            data = data[size:]
            match method:
                case commands.Confirm.SelectOk() | commands.Queue.DeclareOk():
                    if isinstance(request := self.transport.listeners.get(number), _Request):
                        request.answer(number, None)
                case commands.Channel.Close():
                    self._send(number, commands.Channel.CloseOk())
                case commands.Connection.Close():
                    self._send(0, commands.Connection.CloseOk())
                    self.abort()
                case commands.Connection.CloseOk():
                    self.abort()
