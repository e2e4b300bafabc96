"""Plain data between two of a worker's own processes, as marshalled frames on a socket pair."""

import asyncio
import marshal
import socket
import struct
from collections.abc import Callable
from typing import Any, Self

_LENGTH = struct.Struct("Q")
_FORMAT = 2  # later ones look for objects that repeat, which costs more than it saves


def frame(*fields: object) -> bytes:
    data = marshal.dumps(fields, _FORMAT)  # type: ignore[arg-type]
    return _LENGTH.pack(len(data)) + data


def receive(sock: socket.socket) -> Any:
    """Block for one frame. Raises `EOFError` once the other side is gone."""
    (length,) = _LENGTH.unpack(_read(sock, _LENGTH.size))
    return marshal.loads(_read(sock, length))


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise EOFError
        data += more
    return data


def _ignore(*_: object) -> None:
    pass


class Pipe(asyncio.Protocol):
    """The event loop's end. A frame is a name and its arguments: `handle` is called with both."""

    _transport: asyncio.WriteTransport

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.handle: Callable[..., None] = _ignore
        self._unread = bytearray()

    @classmethod
    async def over(cls, sock: socket.socket, handle: Callable[..., None] | None = None) -> Self:
        pipe = cls()
        pipe.handle = handle or pipe.handle
        await asyncio.get_running_loop().create_unix_connection(lambda: pipe, sock=sock)
        return pipe

    @property
    def unsent(self) -> int:
        return 0 if self.closed.done() else self._transport.get_write_buffer_size()

    def send(self, *fields: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(*fields))

    def close(self) -> None:
        self._transport.close()

    def close_writing(self) -> None:
        if not self._transport.is_closing():
            self._transport.write_eof()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if end > len(unread):
                break
            fields = marshal.loads(memoryview(unread)[_LENGTH.size : end])
            del unread[:end]
            self.handle(*fields)

    def connection_lost(self, exc: Exception | None) -> None:
        self.handle = _ignore  # a cycle would keep its owner's descriptors open until a collection
        if not self.closed.done():
            self.closed.set_result(None)
