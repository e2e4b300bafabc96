"""The message transport: it sits between the socket and aio-pika, and carries only messages.

aio-pika's decoder closes the connection on ordinary foreign messages, and its encoder changes
header values. So deliveries, returns and confirms never reach it. All other frames do.
"""

import asyncio
import math
import time
from typing import Any, Protocol, cast

from aiormq.connection import TransportFactory
from yarl import URL

from twopool.broker.dial import dial
from twopool.wire import frames
from twopool.wire.frames import Blocked, Closed, Delivery, Signal
from twopool.wire.tables import Malformed

CATCH_UP = 1  # seconds to read what piled up in the socket, and to find its end if it has one

# A busy ladder lets messages out a few at a time, and a worker handles a hundred almost as cheaply.
GATHER = 0.01  # seconds
SMALL_READ = 32 << 10  # bytes


class Listener(Protocol):
    """The owner of one channel's messages."""

    def on_deliveries(self, deliveries: list[Delivery]) -> None: ...

    def on_signal(self, signal: Signal) -> None:
        """`Closed` comes last, also when the whole connection is lost."""


class MessageTransport(TransportFactory, asyncio.Protocol):
    """The socket. It reads and writes messages itself, and leaves other frames to aiormq."""

    def __init__(self) -> None:
        self.listeners: dict[int, Listener] = {}
        self.closed: Closed | None = None
        self.may_gather = False
        self.longest_gap = math.inf  # between reads, while heartbeats flow
        self._read_at = self._before_gap = self._gap_ended = -math.inf
        self._splitter = frames.Splitter()
        self._socket: asyncio.WriteTransport | None = None
        self._client = asyncio.Protocol()
        self._client_fed = 0.0
        self._last_read = 0  # bytes

    @property
    def heard_at(self) -> float:
        """After this process was paused, the first bytes that it reads may be of any age."""
        is_stale = time.monotonic() - self._gap_ended < CATCH_UP
        return self._before_gap if is_stale else self._read_at

    async def create(
        self, url: URL, **kwargs: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await dial(url)
        client = writer.transport.get_protocol()
        assert isinstance(client, asyncio.Protocol)
        self.attach(writer.transport, client)
        writer.transport.set_protocol(self)
        return reader, writer

    def attach(self, socket: asyncio.WriteTransport, client: asyncio.Protocol) -> None:
        """The client gets the frames that are not about messages."""
        self._socket, self._client = socket, client

    def write(self, data: bytes) -> None:
        """Whole frames only: aio-pika writes to the same socket."""
        if self._socket is not None and not self._socket.is_closing():
            self._socket.write(data)

    def gather(self) -> None:
        """After a small read, let what comes next pile up in the socket for a moment."""
        socket = cast(asyncio.Transport, self._socket)
        is_worthwhile = self.may_gather and self._last_read < SMALL_READ
        if is_worthwhile and not socket.is_closing() and socket.is_reading():
            socket.pause_reading()
            asyncio.get_running_loop().call_later(GATHER, self._read_on, socket)

    def _read_on(self, socket: asyncio.Transport) -> None:
        if self.closed is None and not socket.is_closing():
            socket.resume_reading()

    def abort(self, cause: str) -> None:
        self._end(Closed(0, cause))
        if self._socket is not None:
            self._socket.abort()

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        if now - self._read_at > self.longest_gap:
            self._before_gap, self._gap_ended = self._read_at, now
        self._read_at, self._last_read = now, len(data)
        try:
            lifted = self._splitter.feed(data)
        except Malformed as error:
            self.abort(str(error))
            return
        for channel, deliveries in lifted.deliveries.items():
            if deliveries and channel in self.listeners:
                self.listeners[channel].on_deliveries(deliveries)
        for channel, signal in lifted.signals:
            self._signal(channel, signal)
        # aiormq takes silence for a dead peer, and hears nothing while all traffic is messages.
        if lifted.others or (self.listeners and now - self._client_fed > 1):
            self._client_fed = now
            self._client.data_received(b"".join(lifted.others) or frames.HEARTBEAT)

    def _signal(self, channel: int, signal: Signal) -> None:
        if isinstance(signal, Blocked):
            for listener in list(self.listeners.values()):
                listener.on_signal(signal)
        elif isinstance(signal, Closed) and channel == 0:
            self._end(signal)
        elif channel in self.listeners:
            listener = self.listeners[channel]
            if isinstance(signal, Closed):
                del self.listeners[channel]
            listener.on_signal(signal)

    def _end(self, closed: Closed) -> None:
        self.closed = self.closed or closed
        while self.listeners:
            self.listeners.popitem()[1].on_signal(self.closed)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(Closed(0, "the connection was lost"))
        self._client.connection_lost(exc)

    def eof_received(self) -> bool | None:
        self._end(Closed(0, "the broker closed the connection"))
        return self._client.eof_received()

    def pause_writing(self) -> None:
        self._client.pause_writing()

    def resume_writing(self) -> None:
        self._client.resume_writing()
