"""The bare socket on twopool's own queues, behind an `await` for each message, on uvloop. A call
encodes its JSON, makes twopool's message with a new id, and waits for its own confirm. It checks
nothing, has no timeout and would not survive a lost connection: the least that a call can cost."""

import asyncio
import os
import time
from collections import deque

import uvloop
from pydantic_core import to_json

from bench.bare import BareClient
from bench.contestants.twopool import sample
from bench.job import Payload, payload
from bench.work import IN_FLIGHT, job, keep_publishing_async
from twopool.clock import Clock
from twopool.publisher.draft import Draft
from twopool.topology.names import Names
from twopool.wire import frames

__all__ = ["publish", "sample"]

A_WRITE = IN_FLIGHT // 4


class Calls(asyncio.Protocol):
    """The broker confirms one queue's messages in order."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        draft = Draft(Names("bench"), job.route_names[0], {}, Clock())
        made, (exchange, key, properties, body) = draft.message(payload(job.size))
        model = frames.publish(1, frames.address(exchange, key), properties, body, frames.FRAME_MAX)
        start, name, rest = model.partition(b"twopool-sentl")
        self._start = start + name
        self._middle, self._end = rest[8:].partition(body)[0].split(made.encode())
        self._loop = asyncio.get_running_loop()
        self._splitter = frames.Splitter()
        self._unwritten: list[bytes] = []
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._confirmed = 0

    def send(self, data: Payload) -> asyncio.Future[None]:
        now, made = int(time.time() * 1000).to_bytes(8), os.urandom(16).hex().encode()
        parts = (self._start, now, self._middle, made, self._end, to_json(data), b"\xce")
        self._unwritten.append(b"".join(parts))
        if len(self._unwritten) == 1:
            self._loop.call_soon(self._write)
        elif len(self._unwritten) == A_WRITE:
            self._write()
        self._waiting.append(future := self._loop.create_future())
        return future

    def _write(self) -> None:
        self.transport.write(b"".join(self._unwritten))
        self._unwritten.clear()

    def data_received(self, data: bytes) -> None:
        for _, signal in self._splitter.feed(data).signals:
            assert isinstance(signal, frames.Confirm)
            assert signal.taken
            for _ in range(signal.number - self._confirmed):
                self._waiting.popleft().set_result(None)
            self._confirmed = signal.number


async def _publish() -> None:
    client, calls, loop = BareClient(job.url), Calls(), asyncio.get_running_loop()
    calls.transport, _ = await loop.create_connection(lambda: calls, sock=client.socket)
    await keep_publishing_async(calls.send)


def publish() -> None:
    uvloop.run(_publish())
