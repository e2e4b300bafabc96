"""Staying subscribed to one queue, at the prefetch that its pool asks for."""

import asyncio
import logging
import random
from collections.abc import Callable

from twopool.broker.backoff import keep_trying
from twopool.broker.port import Subscription
from twopool.headers import QueueRole
from twopool.runtime.site import Site
from twopool.wire.frames import Delivery

log = logging.getLogger("twopool.worker")


class Feed:
    def __init__(
        self,
        site: Site,
        role: QueueRole,
        on_deliveries: Callable[[QueueRole, Subscription, list[Delivery]], None],
        on_loss: Callable[[], None],
    ) -> None:
        self.prefetch = 0  # as the broker has it; 0 while there is no consumer
        self.is_attached = False  # consuming, or able to and not asked to
        self._wanted = 0
        self._site = site
        self._role = role
        self._queue = site.shared.names.queue(site.name, role)
        self._on_deliveries = on_deliveries
        self._on_loss = on_loss
        self._subscription: Subscription | None = None
        self._changed = asyncio.Event()

    @property
    def held(self) -> int:
        return self._subscription.held if self._subscription else 0

    def want(self, prefetch: int) -> None:
        if prefetch != self._wanted:
            self._wanted = prefetch
            self._changed.set()

    async def run(self) -> None:
        while True:
            await keep_trying(f"consume {self._queue}")(self._consume)
            await asyncio.sleep(random.uniform(0.1, 0.3))

    async def _consume(self) -> None:
        def receive(deliveries: list[Delivery]) -> None:
            self._on_deliveries(self._role, subscription, deliveries)

        await self._site.shared.upkeep.check_may_consume(self._site.name)
        subscription = await self._site.session.subscribe(
            self._queue,
            receive,
            longest_hold=self._site.route.timeout + 2 * self._site.hold_limit,
            at_least=self._site.concurrency + 1,
        )
        subscription.ended.add_done_callback(self._ended)
        self._subscription = subscription
        try:
            while not subscription.ended.done():
                self._changed.clear()
                if (wanted := self._wanted) != self.prefetch:
                    await subscription.set_prefetch(wanted)
                    self.prefetch = wanted
                else:
                    self.is_attached = True
                    await self._changed.wait()
            log.warning("lost queue %s: %s", self._queue, subscription.ended.result())
        finally:
            self._subscription, self.prefetch, self.is_attached = None, 0, False
            await subscription.close()

    def _ended(self, _: object) -> None:
        self._changed.set()
        self._on_loss()
        # A deleted queue takes its bindings with it, even if someone else makes it again.
        self._site.shared.upkeep.request(self._site.name)
