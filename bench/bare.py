"""AMQP on a bare socket: it fills queues for every contestant alike, and is the speed limit."""

import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pamqp import frame
from pamqp.base import Frame
from pamqp.commands import Basic, Channel, Confirm, Connection, Exchange, Queue
from pamqp.header import ProtocolHeader

_HEAD = struct.Struct(">BHI")
_CONTENT = struct.Struct(">HHQ")
_HEADER_FRAME, _BODY_FRAME = 2, 3
_FRAME_MAX = 131072
_BODY_MAX = _FRAME_MAX - _HEAD.size - 1
_WRITE_BYTES = 256_000
_UNCONFIRMED = 5000
_PAGE = 4000


@dataclass(frozen=True)
class Sample:
    """A message exactly as a contestant's own client sent it, and the queue that it reached."""

    queue: str
    exchange: str
    key: str
    properties: bytes
    body: bytes

    def encoder(self) -> Callable[[bytes], bytes]:
        """Turns another body of the same length into the frames that publish it."""
        publish = Basic.Publish(exchange=self.exchange, routing_key=self.key)
        header = _CONTENT.pack(Basic.frame_id, 0, len(self.body)) + self.properties
        lead = frame.marshal(publish, 1) + _frame(_HEADER_FRAME, header)
        starts = range(0, len(self.body), _BODY_MAX)
        return lambda body: b"".join(
            [lead, *[_frame(_BODY_FRAME, body[start : start + _BODY_MAX]) for start in starts]]
        )


def _frame(kind: int, content: bytes) -> bytes:
    return _HEAD.pack(kind, 1, len(content)) + content + b"\xce"


class BareClient:
    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port or 5672), 60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self.socket.makefile("rb")
        self._published = self._confirmed = 0
        self._confirmed_early: set[int] = set()
        self._call(ProtocolHeader(), channel=0)
        login = f"\0{address.username}\0{address.password}"
        self._call(Connection.StartOk(response=login), channel=0)
        self._send(Connection.TuneOk(channel_max=1, frame_max=_FRAME_MAX, heartbeat=0), channel=0)
        self._call(Connection.Open(virtual_host=address.path[1:]), channel=0)
        self._call(Channel.Open())
        self._call(Confirm.Select())

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def declare(self, queue: str, arguments: dict[str, Any]) -> None:
        self._call(Queue.Declare(queue=queue, durable=True, arguments=arguments))

    def bind(self, queue: str, exchange: str) -> None:
        self._call(Exchange.Declare(exchange=exchange, durable=True))
        self._call(Queue.Bind(queue=queue, exchange=exchange, routing_key=queue))

    def inspect(self, queue: str) -> tuple[int, int]:
        """How many messages are ready, and how many consumers there are."""
        reply = self._call(Queue.Declare(queue=queue, passive=True))
        return reply.message_count, reply.consumer_count

    def take(self, queue: str) -> Sample | None:
        reply = self._call(Basic.Get(queue=queue, no_ack=True))
        if isinstance(reply, Basic.GetEmpty):
            return None
        header = self._read()[_HEAD.size : -1]
        body = b""
        while len(body) < _CONTENT.unpack_from(header)[2]:
            body += self._read()[_HEAD.size : -1]
        return Sample(queue, reply.exchange, reply.routing_key, header[_CONTENT.size :], body)

    def publish(self, message: bytes, count: int = 1) -> None:
        self.socket.sendall(message)
        self._published += count

    def fill(self, messages: Iterable[bytes]) -> None:
        for chunk in _chunks(messages):
            self.publish(b"".join(chunk), len(chunk))
            self.await_confirms(leave=_UNCONFIRMED)
        self.await_confirms()

    def await_confirms(self, leave: int = 0) -> None:
        while self._published - self._confirmed > leave:
            reply = self._reply()
            if not isinstance(reply, Basic.Ack):
                raise ConnectionError(f"the broker answered a publish with {reply.name}")
            if reply.multiple:
                self._confirmed = max(self._confirmed, reply.delivery_tag)
            else:
                self._confirmed_early.add(reply.delivery_tag)
            while self._confirmed + 1 in self._confirmed_early:
                self._confirmed += 1

    def drain(self, queue: str, prefetch: int) -> Iterator[tuple[int, bytes]]:
        """Acknowledges messages of one frame unread. Yields the total, and the latest frames."""
        self._call(Basic.Qos(prefetch_count=prefetch))
        self._send(Basic.Consume(queue=queue))
        before = 0
        for total, frames in self._deliveries():
            if total > before:
                self._send(Basic.Ack(delivery_tag=total, multiple=True))
            before = total
            yield total, frames

    def look(self, queue: str, count: int) -> None:
        """Takes so many messages of one frame, unread, and hands them back by closing."""
        for start in range(0, count, _PAGE):
            size = min(_PAGE, count - start)
            self._call(Basic.Qos(prefetch_count=size))
            self._send(Basic.Consume(queue=queue, consumer_tag=f"{start:09}"))
            next(total for total, _ in self._deliveries() if total == size)
            self._call(Basic.Cancel(consumer_tag=f"{start:09}"))
        self._call(Channel.Close(reply_code=200, class_id=0, method_id=0))

    def move(self, queue: str, count: int, copy: bytes, sender: "BareClient") -> None:
        """For each message, unread, it sends `copy`, and acknowledges once that is confirmed."""
        self._call(Basic.Qos(prefetch_count=_PAGE))
        self._send(Basic.Consume(queue=queue, consumer_tag="move"))
        sent = acked = 0
        for total, _ in self._deliveries():
            sender.publish(copy * (total - sent), total - sent)
            sent = total
            sender.await_confirms(leave=0 if sent == count else _PAGE // 4)
            if sender._confirmed >= min(acked + _PAGE // 2, count):
                acked = sender._confirmed
                self._send(Basic.Ack(delivery_tag=acked, multiple=True))
            if sent == count:
                break
        self._call(Basic.Cancel(consumer_tag="move"))  # which flushes the acknowledgements

    def _deliveries(self) -> Iterator[tuple[int, bytes]]:
        pending, total = b"", 0
        while received := self._reader.read1(1 << 20):
            pending += received
            start = 0
            while start + _HEAD.size <= len(pending):
                kind, _, size = _HEAD.unpack_from(pending, start)
                if start + _HEAD.size + size >= len(pending):
                    break
                start += _HEAD.size + size + 1
                total += kind == _BODY_FRAME
            yield total, pending[:start]
            pending = pending[start:]

    def _send(self, method: Frame | ProtocolHeader, channel: int = 1) -> None:
        self.socket.sendall(frame.marshal(method, channel))

    def _call(self, method: Frame | ProtocolHeader, channel: int = 1) -> Any:
        self.await_confirms()
        self._send(method, channel)
        return self._reply()

    def _reply(self) -> Any:
        reply = frame.unmarshal(self._read())[2]
        if isinstance(reply, Channel.Close | Connection.Close):
            raise ConnectionError(reply.reply_text)
        return reply

    def _read(self) -> bytes:
        head = self._reader.read(_HEAD.size)
        if not head:
            raise ConnectionError("the broker hung up")
        return head + self._reader.read(_HEAD.unpack(head)[2] + 1)


def _chunks(messages: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk: list[bytes] = []
    for message in messages:
        chunk.append(message)
        if len(chunk) * len(message) >= _WRITE_BYTES:
            yield chunk
            chunk = []
    yield chunk
