"""What one pool of one route is, in settings."""

from dataclasses import dataclass

from twopool.config import BufferSettings, Config, Route
from twopool.executors.base import HandlerInfo
from twopool.headers import QueueRole
from twopool.policy.buffer import buffer_for
from twopool.topology.names import Names


@dataclass(frozen=True)
class PoolSpec:
    """`processes` is the worker's count of them, by which slots and rates are multiplied."""

    config: Config
    name: str
    role: QueueRole
    handler: HandlerInfo
    vhost: str
    processes: int = 1

    @property
    def route(self) -> Route:
        return self.config.routes[self.name]

    @property
    def names(self) -> Names:
        return Names(self.config.namespace)

    @property
    def slots(self) -> int:
        return self.route.slots(self.role) * self.processes

    @property
    def is_secondary(self) -> bool:
        return self.role is QueueRole.SECONDARY

    @property
    def buffer(self) -> BufferSettings | None:
        return buffer_for(self.route, secondary=self.is_secondary, batch=self.handler.batch)

    @property
    def scope(self) -> str:
        """The start of the route's keys in a store. It is a stored format."""
        return f"twopool:{self.vhost}:{self.config.namespace}:{self.name}"

    def __str__(self) -> str:
        return f"the {self.role} pool of route {self.name}"
