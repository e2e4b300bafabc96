"""RabbitMQ, behind the runtime's `Broker` interface."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from yarl import URL

from twopool.broker.sender import RabbitSender
from twopool.broker.session import RabbitSession


@dataclass(frozen=True)
class Rabbit:
    """Each session and each sender has a connection of its own, opened when first needed."""

    urls: Sequence[URL] = field(repr=False)

    def session(self, name: str, *, patient: bool = False, gathers: bool = False) -> RabbitSession:
        return RabbitSession(self.urls, name, patient=patient, gathers=gathers)

    def sender(self, name: str, timeout: float | None = None) -> RabbitSender:
        return RabbitSender(self.session(name), timeout)
