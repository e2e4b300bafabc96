"""A small blocking AMQP client that plays the foreign producer and the inspector.

It shares no code with twopool, and leaves properties as bytes.
"""

import json
import socket
import struct
import time
from dataclasses import dataclass

from pamqp import decode, frame
from pamqp.commands import Basic, Channel, Confirm, Connection, Queue
from yarl import URL

from tests.support.properties import encode, header_entries
from tests.support.waiting import eventually

METHOD, HEADER, BODY = 1, 2, 3
FRAME_MAX = 131072
QUEUE_TIMEOUT = 0.25  # then the broker answers for a quorum queue, with two zeros


class Refused(Exception):
    """The broker closed the channel or the connection, or returned or nacked a message."""


@dataclass
class Raw:
    exchange: str
    routing_key: str
    properties: bytes
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    def header(self, name):
        """One decoded header, or None. Odd values in other headers do no harm."""
        value = header_entries(self.properties).get(name.encode())
        return value and decode.embedded_value(value)[1]


def _frame(kind, payload):
    return struct.pack(">BHI", kind, 1, len(payload)) + payload + b"\xce"


def _message(exchange, key, body, properties):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    room = FRAME_MAX - 8
    return b"".join(
        [
            frame.marshal(Basic.Publish(exchange=exchange, routing_key=key, mandatory=True), 1),
            _frame(HEADER, struct.pack(">HHQ", 60, 0, len(body)) + properties),
            *(_frame(BODY, body[at : at + room]) for at in range(0, len(body), room)),
        ]
    )


class Client:
    def __init__(self, url):
        address = URL(url)
        self.vhost = address.path[1:] or "/"
        self._socket = socket.create_connection((address.host, address.port), timeout=60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        self._socket.sendall(b"AMQP\x00\x00\x09\x01")
        self._next_method()
        self.call(Connection.StartOk(response=f"\0{address.user}\0{address.password}"), 0)
        self._send(Connection.TuneOk(channel_max=1, frame_max=FRAME_MAX, heartbeat=0), 0)
        self.call(Connection.Open(virtual_host=self.vhost), 0)
        self._open_channel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._input.close()
        self._socket.close()

    def call(self, method, channel=1):
        """Send any pamqp method, such as `Exchange.Declare`, and return the broker's answer."""
        self._send(method, channel)
        return self._next_method()

    def publish(self, exchange, key, body=b"", raw=None, **properties):
        """Publish and wait for the confirm. A body that is not bytes is sent as JSON.

        Properties are either `raw` bytes, or pamqp's: `headers=`, `expiration=` and so on.
        """
        self.publish_many(exchange, key, [body], raw, **properties)

    def publish_many(self, exchange, key, bodies, raw=None, **properties):
        messages = [_message(exchange, key, body, raw or encode(**properties)) for body in bodies]
        waiting = set(range(self._published + 1, self._published + len(messages) + 1))
        self._published += len(messages)
        self._socket.sendall(b"".join(messages))
        refusals = []
        while waiting:
            answer = self._next_method()
            if not isinstance(answer, Basic.Ack):
                refusals.append(answer.name)
            if isinstance(answer, Basic.Return):
                self._content()
            elif answer.multiple:
                waiting = {tag for tag in waiting if tag > answer.delivery_tag}
            else:
                waiting.discard(answer.delivery_tag)
        if refusals:
            raise Refused(f"{refusals[0]} for {exchange!r}, {key!r}")

    def declare_queue(self, queue, arguments=None, bind=None):
        """A durable queue, classic by default. `bind` is an exchange and a key."""
        self.call(Queue.Declare(queue=queue, durable=True, arguments=arguments))
        if bind:
            self.call(Queue.Bind(queue=queue, exchange=bind[0], routing_key=bind[1]))

    def delete_queue(self, queue):
        self.call(Queue.Delete(queue=queue))

    def exists(self, queue):
        return self._look_at(queue) is not None

    def count(self, queue):
        """Messages that are ready: those in a consumer's hands are left out."""
        return self._counts(queue).message_count

    def consumers(self, queue):
        """Also 0 for a queue that is not there yet."""
        answer = self._look_at(queue)
        return answer.consumer_count if answer else 0

    def take(self, queue):
        """Remove and return the ready messages."""
        return self._read(queue, settle=Basic.Ack(multiple=True))

    def peek(self, queue):
        """Return the ready messages and put them back, which raises their delivery count."""
        return self._read(queue, settle=Basic.Nack(delivery_tag=0, multiple=True, requeue=True))

    def _read(self, queue, settle):
        messages = []
        while isinstance(got := self.call(Basic.Get(queue=queue)), Basic.GetOk):
            messages.append(Raw(got.exchange, got.routing_key, *self._content()))
        if messages:
            self._send(settle)
            self.call(Basic.Qos())  # answered only once the channel has dealt with the above
        return messages

    def _counts(self, queue):
        def answer_in_time():
            began = time.monotonic()
            answer = self.call(Queue.Declare(queue=queue, passive=True))
            return time.monotonic() - began < QUEUE_TIMEOUT and [answer]

        return eventually(answer_in_time)[0]

    def _look_at(self, queue):
        try:
            return self._counts(queue)
        except Refused as refusal:
            if "NOT_FOUND" not in str(refusal):
                raise
            return None

    def _open_channel(self):
        self._published = 0
        self.call(Channel.Open())
        self.call(Confirm.Select())

    def _send(self, method, channel=1):
        self._socket.sendall(frame.marshal(method, channel))

    def _next_frame(self):
        head = self._input.read(7)
        if len(head) < 7:
            raise ConnectionResetError("the broker closed the socket")
        return head + self._input.read(int.from_bytes(head[3:]) + 1)

    def _next_method(self):
        method = frame.unmarshal(self._next_frame())[2]
        if isinstance(method, Channel.Close):
            self._send(Channel.CloseOk())
            self._open_channel()
        if isinstance(method, Channel.Close | Connection.Close):
            raise Refused(method.reply_text)
        return method

    def _content(self):
        header = self._next_frame()[7:-1]
        body = bytearray()
        while len(body) < int.from_bytes(header[4:12]):
            body += self._next_frame()[7:-1]
        return header[12:], bytes(body)
