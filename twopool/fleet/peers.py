"""How a namespace's workers, and operators' commands, hear of each other."""

import asyncio
import json
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twopool.broker.port import Binding, Sender, Session
from twopool.errors import AccessRefused, BrokerError, Rejected
from twopool.log_limit import LogLimit
from twopool.topology.names import Names
from twopool.wire.frames import Delivery
from twopool.wire.properties import NO_PROPERTIES

log = logging.getLogger("twopool.worker")

MOST_UNCONFIRMED = 100  # past this the broker is not taking messages, and news is dropped
PAUSE, PAUSE_IF_REFUSED = 0.2, 30

Callback = Callable[[str, Any], None]  # takes the sender's id, and its data


def grant(names: Names) -> str:
    pattern = rf"^{names.namespace}\.fleet(:.+)?$"
    return f"grant its user configure, write and read on {pattern}"


def news(names: Names, kind: str, sender: str, data: object) -> tuple[str, str, bytes, bytes]:
    """What to publish for all who listen to hear of it."""
    body = json.dumps({"kind": kind, "from": sender, "data": data}).encode()
    return names.fleet, "", NO_PROPERTIES, body


class Peers:
    """News goes to all who listen now, at most once. Nothing that must last may rest on it."""

    def __init__(self, session: Session, sender: Sender, names: Names) -> None:
        self.id = secrets.token_hex(6)
        self.is_connected = False
        self.is_settled = asyncio.Event()  # it has connected once, or was refused
        self.on_connect: list[Callable[[], None]] = []
        self._session = session
        self._sender = sender
        self._names = names
        self._callbacks: defaultdict[str, list[Callback]] = defaultdict(list)
        self._unconfirmed: set[asyncio.Future[None]] = set()
        self._warnings = LogLimit(log)
        self._was_refused = False

    def on(self, kind: str, callback: Callback) -> None:
        self._callbacks[kind].append(callback)

    def send(self, kind: str, data: object) -> None:
        """To all others. It is dropped while this one is not connected."""
        if self.is_connected and len(self._unconfirmed) < MOST_UNCONFIRMED:
            confirm = self._sender.send(*news(self._names, kind, self.id, data))
            self._unconfirmed.add(confirm)
            confirm.add_done_callback(self._confirmed)

    async def flush(self, seconds: float) -> None:
        if self._unconfirmed:
            await asyncio.wait(self._unconfirmed, timeout=seconds)

    async def run(self) -> None:
        while True:
            pause = PAUSE
            try:
                await self._listen()
            except AccessRefused:
                raise
            except Rejected as refusal:
                pause = self._refused(refusal)
            except BrokerError:
                pass
            finally:
                self.is_connected = False
            await asyncio.sleep(pause)

    async def _listen(self) -> None:
        name = self._names.inbox(self.id)
        if (inbox := await self._session.try_lock(name)) is not None:
            inbox.receiver = self._receive
            await self._session.declare(Binding(self._names.fleet, name))
            self.is_connected = True
            for callback in self.on_connect:
                callback()
            self.is_settled.set()
            await asyncio.wait([inbox.lost])

    def _refused(self, refusal: Rejected) -> float:
        self.is_settled.set()
        if not self._was_refused:
            advice = grant(self._names) if refusal.code == 403 else "run `twopool declare`"
            log.warning("this worker cannot hear other workers or operators: %s", advice)
        self._was_refused = True
        return PAUSE_IF_REFUSED

    def _confirmed(self, confirm: asyncio.Future[None]) -> None:
        self._unconfirmed.discard(confirm)
        fault = None if confirm.cancelled() else confirm.exception()
        if isinstance(fault, Rejected) and fault.code == 403:
            self.is_connected = False  # each try would close the channel that retries use
            self._refused(fault)

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            with suppress(ValueError, RecursionError):
                match json.loads(delivery.body):
                    case {"kind": str(kind), "from": str(peer), "data": data} if peer != self.id:
                        self._tell(kind, peer, data)

    def _tell(self, kind: str, peer: str, data: object) -> None:
        for callback in self._callbacks.get(kind, ()):
            try:
                callback(peer, data)
            except (LookupError, TypeError, ValueError, AttributeError):
                self._warnings.warning(f"ignored news of kind {kind!r} that it cannot read")
