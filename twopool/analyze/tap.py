"""Listening in on an exchange, through a queue that cannot grow, block or outlive us."""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any

from twopool.analyze.recorder import Recorder
from twopool.analyze.trace import MOST_MESSAGES, Trace
from twopool.broker import admin
from twopool.broker.management import Management, Record
from twopool.broker.port import Binding, Subscription
from twopool.broker.session import RabbitSession
from twopool.config import Bind, format_duration
from twopool.errors import ConfigError, Unavailable
from twopool.operate.live import Progress
from twopool.wire.frames import Delivery

PREFETCH = 2000
POLL_SECONDS = 0.1

# The oldest message makes room, so the broker never refuses a producer on our account.
_DROPS = {"x-queue-type": "classic", "x-overflow": "drop-head"}
_BOUNDS = {"x-max-length": 100_000, "x-max-length-bytes": 64 << 20, "x-message-ttl": 5000}
_COPYING_TYPES = ("direct", "topic", "fanout", "headers")


class Tap:
    def __init__(self, session: RabbitSession, recorder: Recorder, progress: Progress) -> None:
        self.stop = asyncio.Event()
        self._session = session
        self._recorder = recorder
        self._progress = progress

    async def listen(self, binds: Sequence[Bind], seconds: float) -> Trace:
        """Until the time is up, `stop` is set, or the trace is full."""
        # Whatever the queue drops lands in a second one, where the last stays as proof.
        dropped = await self._queue({"x-max-length": 1})
        to_dropped = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dropped}
        queue = await self._queue(_BOUNDS | to_dropped)
        bindings = [Binding(bind.exchange, queue, bind.key) for bind in dict.fromkeys(binds)]
        began = time.monotonic()

        def receive(deliveries: list[Delivery]) -> None:
            self._recorder.add(deliveries, time.monotonic() - began)
            for delivery in deliveries:
                source.ack(delivery.tag)

        source = await self._session.subscribe(queue, receive)
        await source.set_prefetch(PREFETCH)
        for binding in bindings:
            await self._session.declare(binding)
        await self._wait(source, seconds)
        for binding in bindings:
            await admin.unbind(self._session, binding)
        while (await self._session.count(queue))[0]:
            await asyncio.sleep(POLL_SECONDS)
        await source.set_prefetch(0)
        missed, _ = await self._session.count(dropped)
        return self._recorder.finish(time.monotonic() - began, bool(missed))

    async def _queue(self, arguments: dict[str, Any]) -> str:
        async with self._session.channel() as channel:
            reply = await channel.queue_declare(exclusive=True, arguments=_DROPS | arguments)
        return str(reply.queue)

    async def _wait(self, source: Subscription, seconds: float) -> None:
        self._progress.step(f"listening for {format_duration(seconds)}; Ctrl-C ends it early")
        began, shown = time.monotonic(), 0
        with self._progress.bar("seconds", math.ceil(seconds)) as advance:
            while (spent := time.monotonic() - began) < seconds and not self.stop.is_set():
                if source.ended.done():
                    raise Unavailable(f"lost the broker while listening: {source.ended.result()}")
                if len(self._recorder) >= MOST_MESSAGES:
                    return
                advance(int(spent) - shown)
                shown = int(spent)
                await asyncio.sleep(min(POLL_SECONDS, seconds - spent))


def refuse_if_it_diverts(management: Management, bind: Bind) -> None:
    """On some exchanges, one more binding takes messages away from another queue."""
    found = [each for each in management.exchanges() if each["name"] == bind.exchange]
    for exchange in found:
        if exchange["type"] not in _COPYING_TYPES:
            raise ConfigError(
                f"exchange {bind.exchange} is of type {exchange['type']}, "
                "on which a listener might take messages from other queues"
            )
        if _has_alternate(management, exchange) and not _is_bound(management, bind):
            raise ConfigError(
                f"exchange {bind.exchange} has an alternate exchange, which would miss what only "
                "this listener matches; give --key the key of a binding that exists"
            )


def _has_alternate(management: Management, exchange: Record) -> bool:
    policies = [
        p["definition"] for p in management.policies() if p["name"] == exchange.get("policy")
    ]
    return any("alternate-exchange" in settings for settings in (exchange["arguments"], *policies))


def _is_bound(management: Management, bind: Bind) -> bool:
    wanted: tuple[object, ...] = (bind.exchange, bind.key, {})
    return any(
        (b["source"], b["routing_key"], b["arguments"]) == wanted for b in management.bindings()
    )
