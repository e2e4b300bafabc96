"""A loopback proxy that reads AMQP frames, so that it can break a connection at a chosen one."""

import queue
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from yarl import URL

from twopool.devbroker.processes import LOOPBACK

PROTOCOL_HEADER = 8
METHOD_FRAME = 1


@dataclass
class Trap:
    """Springs once, in place of the first frame that it matches."""

    method: int
    to_broker: bool
    cut: bool
    sprung: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Connect to `proxy.url` in place of `url`. `delay` is added in each direction."""

    def __init__(self, url, delay=0.0):
        self._broker = URL(url)
        self.delay = delay
        self.refusing = False
        self.connections = 0
        self.sent = Counter()  # what clients sent, by the `index` of each pamqp method
        self._connections = []
        self._traps = []
        self._lock = threading.Lock()
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = str(self._broker.with_port(self._listener.getsockname()[1]))

    def __enter__(self):
        _in_thread(self._accept)
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def lead_to(self, url):
        """New connections go to this node, as behind a load balancer."""
        self._broker = URL(url)

    def cut(self):
        """Close every connection, and say how many there were."""
        connections = self._open_connections()
        for connection in connections:
            connection.cut()
        return len(connections)

    def stall(self):
        """Today's connections stay open but carry nothing more. New ones work."""
        connections = self._open_connections()
        for connection in connections:
            connection.stalled = True
        return len(connections)

    def trap(self, method, *, to_broker, cut):
        """Cut or stall the connection that next carries this pamqp method. The frame is lost."""
        self._traps.append(Trap(method.index, to_broker, cut))
        return self._traps[-1].sprung

    def _open_connections(self):
        return [connection for connection in self._connections if connection.open]

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                _in_thread(self._serve, client)

    def _serve(self, client):
        with suppress(OSError), client:
            if self.refusing:
                return
            with socket.create_connection((self._broker.host, self._broker.port)) as broker:
                connection = _Connection(client, broker)
                self._connections.append(connection)
                broker.sendall(client.recv(PROTOCOL_HEADER, socket.MSG_WAITALL))
                replies = _in_thread(self._carry, connection, broker, client, False)
                self._carry(connection, client, broker, True)
                replies.join()

    def _carry(self, connection, source, target, to_broker):
        outbox = queue.SimpleQueue()
        writer = _in_thread(_deliver, outbox, target)
        for frames in _read_frames(source):
            passed = b"".join(
                frame for frame in frames if self._passes(connection, frame, to_broker)
            )
            outbox.put((time.monotonic() + self.delay, passed))
        outbox.put(None)
        writer.join()
        # A stalled peer learns nothing from the broker; a client that leaves always ends it.
        if to_broker or not connection.stalled:
            connection.cut()

    def _passes(self, connection, frame, to_broker):
        if connection.stalled or not connection.open:
            return False
        if frame[0] != METHOD_FRAME:
            return True
        method = int.from_bytes(frame[7:11])
        with self._lock:
            self.sent[method] += to_broker
            for trap in self._traps:
                if (trap.method, trap.to_broker) == (method, to_broker):
                    self._traps.remove(trap)
                    connection.spring(trap)
                    return False
        return True


class _Connection:
    def __init__(self, *sockets):
        self._sockets = sockets
        self.open = True
        self.stalled = False
        for end in sockets:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def spring(self, trap):
        self.stalled = True
        if trap.cut:
            self.cut()
        trap.sprung.set()

    def cut(self):
        self.open = False
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _read_frames(source):
    """The whole frames of each read, until the socket ends."""
    data = bytearray()
    with suppress(OSError):
        while chunk := source.recv(1 << 18):
            data += chunk
            frames, at = [], 0
            while (end := at + 8 + int.from_bytes(data[at + 3 : at + 7])) <= len(data):
                frames.append(data[at:end])
                at = end
            del data[:at]
            yield frames


def _deliver(outbox, target):
    with suppress(OSError):
        for due, data in iter(outbox.get, None):
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(data)


def _close(listener):
    with suppress(OSError), listener:
        listener.shutdown(socket.SHUT_RDWR)  # wakes the thread in `accept`


def _in_thread(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
