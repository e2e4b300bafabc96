"""The messages of groups that are paused or have an open breaker, beside those in the ladder.

Workers leave their queue alone until a group may go on. They never let go of the other overflow
queues, and an ordered route's owner would take a follower that a reader holds for lost.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property

from msgspec.structs import replace

from twopool.broker.port import Sender
from twopool.config import Route
from twopool.headers import QueueRole
from twopool.operate.messages.base import Reader
from twopool.operate.messages.message import StoredMessage
from twopool.operate.waiting.ladder import Waiting
from twopool.operate.waiting.message import WaitingMessage
from twopool.reading.scan import Scan
from twopool.topology import names, plan
from twopool.wire.frames import Delivery

STOPPED = "stopped"


class StoppedMessage(WaitingMessage):
    __slots__ = ()

    def __init__(self, route: str, delivery: Delivery) -> None:
        super().__init__(delivery)
        self.facts = replace(self.facts, route=route, reason=STOPPED, due=None)


class WaitingOrStopped(Waiting):
    """For looking and purging. A stopped group's message would only be set aside again if run."""

    REASONS = (*Waiting.REASONS, STOPPED)

    @cached_property
    def _routes(self) -> dict[str, Route]:
        """Those whose messages that wait for no time may be chosen."""
        chosen, routes = self._selection, self._live.config.routes
        if chosen.reason not in (None, STOPPED) or chosen.due_before is not None:
            return {}
        return {name: route for name, route in routes.items() if chosen.route in (None, name)}

    @cached_property
    def _stopped(self) -> dict[str, str]:
        """Each such queue, and its route."""
        return {
            self._live.names.queue(_stopped_name(name), QueueRole.SECONDARY): name
            for name, route in self._routes.items()
            if route.group and not route.order
        }

    def _queues(self) -> list[str]:
        levels = [] if self._selection.reason == STOPPED else super()._queues()
        return [*levels, *self._stopped]

    def _is_optional(self, queue: str) -> bool:
        return queue in self._stopped and self._selection.reason is None

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[None]:
        async with super()._reading():
            yield
        for name, route in self._routes.items():
            await self._tell_of_the_rest(name, route)

    async def _tell_of_the_rest(self, name: str, route: Route) -> None:
        others = set(plan.further_queues(name, route)) & set(plan.overflow_queues(name))
        others.discard((_stopped_name(name), QueueRole.SECONDARY))
        if count := sum([await self._depth(self._live.names.queue(*each)) for each in others]):
            advice = f"`twopool pause {name} --group GROUP` brings a group's within reach"
            self._live.progress.step(
                f"not included: {count:,} message(s) of route {name} that wait for their turn"
                + (" in its order" if route.order else f"; {advice}")
            )

    def _open(self, route: str, delivery: Delivery) -> StoredMessage:
        if delivery.routing_key == self._live.names.key(_stopped_name(route), QueueRole.SECONDARY):
            return StoppedMessage(route, delivery)
        return super()._open(route, delivery)

    def _scan(self, queue: str, sender: Sender | None) -> tuple[Scan, Reader]:
        if (route := self._stopped.get(queue)) is None:
            return super()._scan(queue, sender)
        scan = Scan(self._live.session, sender, queue, self._live.progress.step)
        return scan, lambda deliveries: [StoppedMessage(route, each) for each in deliveries]

    def _first_sight(self) -> Callable[[StoredMessage], bool]:
        is_new = super()._first_sight()
        return lambda message: message.facts.reason == STOPPED or is_new(message)


def _stopped_name(route: str) -> str:
    return names.overflow(route, names.STOPPED)
