"""Logging in to a broker on a blocking socket."""

import socket
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from aiormq import AuthenticationError
from pamqp import frame
from pamqp.base import Frame
from pamqp.commands import Connection
from pamqp.common import FieldTable
from pamqp.header import ProtocolHeader
from yarl import URL

from twopool.broker.diagnosis import diagnose
from twopool.broker.dial import open_socket
from twopool.config import vhost
from twopool.errors import AccessRefused, Unavailable
from twopool.wire.frames import Closed, Splitter
from twopool.wire.tables import Malformed

F = TypeVar("F", bound=Frame)

_CAPABILITIES: FieldTable = dict.fromkeys(
    ["authentication_failure_close", "basic.nack", "connection.blocked", "publisher_confirms"], True
)
# Nobody is there to send heartbeats between two calls, so the kernel keeps the path open.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class LoggedIn(NamedTuple):
    """A socket that has passed the handshake, and the limits that were agreed."""

    url: URL
    socket: socket.socket
    frame_max: int
    channel_max: int


def log_in_to_any(urls: Sequence[URL], name: str) -> LoggedIn:
    """Try each address once."""
    faults = []
    for url in urls:
        handshake = _Handshake(url, name)
        try:
            return handshake.run()
        except Exception as error:
            faults.append(diagnose(url, handshake.closed, error))
    refused = all(isinstance(fault, AccessRefused) for fault in faults)
    raise (AccessRefused if refused else Unavailable)("; ".join(sorted(map(str, faults))))


class _Handshake:
    """One attempt at one address. It reads a URL as the async connection does."""

    def __init__(self, url: URL, name: str) -> None:
        self.closed: Closed | None = None
        self._url = url
        self._name = url.query.get("name", f"twopool {name}")
        self._splitter = Splitter()
        self._frames: deque[bytes] = deque()

    def run(self) -> LoggedIn:
        self._socket, context = open_socket(self._url)
        try:
            self._set_options()
            if context:
                self._socket = context.wrap_socket(self._socket, server_hostname=self._url.host)
            return self._log_in()
        except BaseException:
            self._socket.close()
            raise

    def _set_options(self) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def _log_in(self) -> LoggedIn:
        url = self._url
        start = self._call(ProtocolHeader(), Connection.Start)
        mechanism = url.query.get("auth", "plain").upper()
        logins = {"PLAIN": f"\0{url.user or 'guest'}\0{url.password or 'guest'}", "EXTERNAL": ""}
        if mechanism not in logins or mechanism not in start.mechanisms.split():
            raise AuthenticationError(mechanism)
        about: FieldTable = {
            "product": "twopool",
            "connection_name": self._name,
            "capabilities": _CAPABILITIES,
        }
        tune = self._call(Connection.StartOk(about, mechanism, logins[mechanism]), Connection.Tune)
        agreed = Connection.TuneOk(tune.channel_max, tune.frame_max, heartbeat=0)
        self._socket.sendall(frame.marshal(agreed, 0))
        self._call(Connection.Open(vhost(url)), Connection.OpenOk)
        return LoggedIn(url, self._socket, tune.frame_max or 2**31, tune.channel_max or 2047)

    def _call(self, method: Frame | ProtocolHeader, expected: type[F]) -> F:
        self._socket.sendall(frame.marshal(method, 0))
        while not self._frames:
            if not (data := self._socket.recv(4096)):
                raise ConnectionError("the broker closed the connection")
            lifted = self._splitter.feed(data)
            self._frames += lifted.others
            self.closed = next((s for _, s in lifted.signals if isinstance(s, Closed)), None)
        reply = frame.unmarshal(self._frames.popleft())[2]
        if isinstance(reply, Connection.Close):
            self._socket.sendall(frame.marshal(Connection.CloseOk(), 0))
        if not isinstance(reply, expected):
            raise Malformed("the peer does not speak AMQP 0-9-1")
        return reply
