"""An ordered route's record of the keys that wait, kept in a queue for its next owner.

Each message is zlib-compressed JSON: a snapshot of all keys, or the changes since the last message.
"""

import asyncio
import json
import secrets
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from twopool.broker.port import Sender, Session, Subscription
from twopool.errors import Unavailable
from twopool.headers import QueueRole
from twopool.pipeline.settle import ack_superseded
from twopool.pipeline.spec import PoolSpec
from twopool.topology.names import journal
from twopool.wire.frames import Delivery
from twopool.wire.properties import ONLY_PERSISTENT

PREFETCH = 20_000
FEWEST_CHANGES, MOST_CHANGES = 500, 10_000  # between two snapshots, by the number of keys
LARGEST = 256 << 20  # bytes of JSON
END_TAKES = 0.5  # seconds, at most


class Entry(NamedTuple):
    """One message. A term is one owner's time, and each begins with a snapshot."""

    term: int
    number: int
    is_snapshot: bool
    generation: str
    keys: dict[str, Any]
    is_last: bool = False  # its term ended in order, and not by a crash or a lost connection


def new_generation() -> str:
    return secrets.token_hex(4)


def replay(entries: list[Entry]) -> Entry:
    """The state that they lead to. What an earlier owner wrote late is left out."""
    entries = sorted(entries, key=lambda entry: entry[:2])
    snapshots = [entry for entry in entries if entry.is_snapshot]
    state = snapshots[-1] if snapshots else Entry(0, 0, True, new_generation(), {})
    for entry in entries:
        if entry.term == state.term and entry.number > state.number:
            state.keys.update(entry.keys)
            state = entry._replace(keys=state.keys)
    return state._replace(keys={name: each for name, each in state.keys.items() if each})


def _encode(*entry: object) -> bytes:
    return zlib.compress(json.dumps(entry).encode(), 1)


class Journal:
    """It holds the queue's messages unacknowledged, until a later snapshot is confirmed."""

    subscription: Subscription

    def __init__(
        self, spec: PoolSpec, session: Session, sender: Sender, now: Callable[[], float]
    ) -> None:
        self.queue = spec.names.queue(journal(spec.name), QueueRole.PRIMARY)
        self.term = 0
        self.renew_at = 0.0  # before the broker would take back what it holds
        self._spec = spec
        self._session = session
        self._sender = sender
        self._now = now
        self._number = self._snapshot_number = 0
        self._tags: list[int] = []
        self._read: list[Entry] | None = []
        self._awaited: tuple[bytes, asyncio.Future[int]] | None = None

    async def open(self, now_ms: int) -> Entry:
        """Read it to its end, and begin a new term."""
        longest_hold = self._spec.config.longest_hold(self._spec.route)
        self.subscription = await self._session.subscribe(
            self.queue, self._receive, longest_hold=longest_hold
        )
        await self.subscription.set_prefetch(PREFETCH)
        await self._round_trip(secrets.token_bytes(16))
        state, self._read = replay(self._read or []), None
        self.term = max(state.term + 1, now_ms)
        await self.write(state.generation, {}, state.keys)
        return state

    async def write(
        self, generation: str, changes: Mapping[str, Any], everything: Mapping[str, Any]
    ) -> None:
        self._number += 1
        due_after = min(max(len(everything) // 10, FEWEST_CHANGES), MOST_CHANGES)
        is_snapshot = (
            self._now() >= self.renew_at or self._number > self._snapshot_number + due_after
        )
        keys = everything if is_snapshot else changes
        body = _encode(self.term, self._number, is_snapshot, generation, keys, False)
        if not is_snapshot:
            await self._send(body)
            return
        self._snapshot_number = self._number
        self.renew_at = self._now() + self._spec.config.hold_limit(self._spec.route)
        tag = await self._round_trip(body)
        ack_superseded(self.subscription, [each for each in self._tags if each < tag])
        self._tags = [each for each in self._tags if each >= tag]

    async def end(self, generation: str) -> None:
        """Tell the next owner that no crash ended this term. A blocked broker is not waited for."""
        self._number += 1
        with suppress(TimeoutError):
            async with asyncio.timeout(END_TAKES):
                await self._send(_encode(self.term, self._number, False, generation, {}, True))

    async def close(self) -> None:
        if hasattr(self, "subscription"):
            await self.subscription.close()

    def _send(self, body: bytes) -> asyncio.Future[None]:
        target = self._spec.names.target(journal(self._spec.name), QueueRole.PRIMARY)
        return self._sender.send(target.exchange, target.key, ONLY_PERSISTENT, body)

    async def _round_trip(self, body: bytes) -> int:
        """Publish it, and wait until it is delivered, and so all before it. Returns its tag."""
        delivered: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._awaited = (body, delivered)
        await self._send(body)
        either: list[asyncio.Future[Any]] = [delivered, self.subscription.ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not delivered.done():
            raise Unavailable(f"lost queue {self.queue}: {self.subscription.ended.result()}")
        return delivered.result()

    def _receive(self, deliveries: list[Delivery]) -> None:
        tags = [delivery.tag for delivery in deliveries]
        self._tags += tags
        asyncio.get_running_loop().call_soon(self.subscription.forget, tags)
        for delivery in deliveries:
            if self._awaited and delivery.body == self._awaited[0]:
                self._awaited[1].set_result(delivery.tag)
                self._awaited = None
            elif self._read is not None:
                with suppress(zlib.error, ValueError, TypeError):  # such as an earlier round trip
                    text = zlib.decompressobj().decompress(delivery.body, LARGEST)
                    self._read.append(Entry(*json.loads(text)))
