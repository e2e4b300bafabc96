"""A namespace on a running broker, as an operator's commands see it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from twopool.broker.management import Management
from twopool.broker.port import Binding, Sender
from twopool.broker.rabbit import Rabbit
from twopool.broker.session import RabbitSession
from twopool.clock import Clock
from twopool.config import Config, Settings
from twopool.envelope import Envelope
from twopool.errors import TopologyError
from twopool.headers import QueueRole
from twopool.policy.admission import with_absolute_times
from twopool.reading.scan import Copy, Scan
from twopool.reading.turns import settled_count
from twopool.topology.drift import Drift
from twopool.topology.names import Names, Target
from twopool.topology.survey import queue_bindings, survey
from twopool.wire.frames import Delivery

CONFIRM_SECONDS = 60
SWITCH_SECONDS = 0.05  # longer than a worker is without a consumer when it changes its prefetch


class Destination(NamedTuple):
    route: str
    target: Target


class Progress(Protocol):
    def step(self, text: str) -> None: ...

    def bar(self, text: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """The value takes each further count of messages."""


@dataclass(frozen=True)
class LiveNamespace:
    config: Config
    session: RabbitSession
    sender: Sender
    management: Management
    progress: Progress

    @property
    def names(self) -> Names:
        return Names(self.config.namespace)

    async def survey(self) -> Drift:
        return await survey(self.session, self.management, self.config)

    def secondary(self, route: str) -> Destination:
        return Destination(route, self.names.target(route, QueueRole.SECONDARY))

    async def bindings(self, queue: str) -> list[Binding]:
        every = await asyncio.to_thread(queue_bindings, self.management)
        return [binding for binding in every if binding.queue == queue]

    async def refuse_if_consumed(self, queue: str) -> int:
        """Otherwise, how many messages are ready."""
        for pause in (0, SWITCH_SECONDS):
            await asyncio.sleep(pause)
            ready, consumers = await settled_count(self.session, queue)
            if consumers:
                raise TopologyError(f"queue {queue} has {consumers} consumer(s): stop them first")
        return ready

    async def move(self, queue: str, where: Callable[[Delivery], Destination | None]) -> int:
        """Move what is in a queue now. A message with no destination stays."""

        def copy(delivery: Delivery) -> Copy | None:
            if (to := where(delivery)) is None:
                return None
            envelope = self.open(delivery, to.route)
            return Copy(to.target.exchange, to.target.key, *envelope.seal(envelope.headers))

        return await self.replace(queue, copy)

    async def replace(self, queue: str, copy: Callable[[Delivery], Copy | None]) -> int:
        """Remove each message that is in a queue now, once its copy is confirmed."""
        ready, _ = await self.session.count(queue)
        if not ready:
            return 0

        scan = Scan(self.session, self.sender, queue, self.progress.step)

        async def move(deliveries: list[Delivery]) -> None:
            await scan.move({d.tag: made for d in deliveries if (made := copy(d))})
            advance(len(deliveries))

        self.progress.step(f"going through {ready:,} message(s) in {queue}")
        with self.progress.bar(queue, ready) as advance:
            await scan.run(move)
        return scan.removed

    def open(self, delivery: Delivery, route: str) -> Envelope:
        """It keeps its history, and its deadline, which a copy cannot carry as an expiration."""
        envelope = Envelope.open(delivery, self.names.queue(route, QueueRole.PRIMARY))
        demote_after = self.config.routes[route].primary.demote_after
        envelope.headers = with_absolute_times(envelope, Clock().unix_ms(), demote_after)
        return envelope


@asynccontextmanager
async def open_namespace(
    settings: Settings, config: Config, progress: Progress
) -> AsyncIterator[LiveNamespace]:
    broker, management = Rabbit(settings.urls), Management.of(settings)
    async with broker.session("operator") as session:
        sender = broker.sender("operator", CONFIRM_SECONDS)
        try:
            yield LiveNamespace(config, session, sender, management, progress)
        finally:
            await sender.close()
