"""The only place that spells the name of an exchange or a queue. Names are a stored format."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from twopool.headers import QueueRole
from twopool.policy import ladder

OVERFLOW_QUEUES = 8  # for each pool
STOPPED = OVERFLOW_QUEUES  # one more, in the secondary pool, for groups that may not run at all


class Target(NamedTuple):
    """Where to publish, and the ladder levels that the message must be marked for."""

    exchange: str
    key: str
    levels: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Names:
    namespace: str

    @property
    def exchange(self) -> str:
        return self.namespace

    @property
    def dlx(self) -> str:
        return f"{self.namespace}.dlx"

    @property
    def stray(self) -> str:
        """Both the queue, and the fanout exchange in front of it."""
        return f"{self.namespace}.stray"

    def level(self, level: int) -> str:
        """Both a ladder level's queue, and the headers exchange in front of it."""
        return f"{self.namespace}.delay.{level:02}"

    def queue(self, route: str, role: QueueRole) -> str:
        return f"{self.namespace}.{route}.{role}"

    def marker(self, route: str) -> str:
        """An exchange that exists only while the route's queues are being replaced."""
        return f"{self.namespace}.{route}.migrating"

    def holding(self, queue: str) -> str:
        """The queue that stands in for one that is being replaced."""
        return f"{queue}.holding"

    @property
    def lock(self) -> str:
        """An exclusive queue, held by the one command that may change the namespace."""
        return f"{self.namespace}.lock"

    @property
    def fleet(self) -> str:
        """The fanout exchange through which workers and commands hear of each other."""
        return f"{self.namespace}.fleet"

    def inbox(self, peer: str) -> str:
        """An exclusive queue, bound to that exchange."""
        return f"{self.fleet}:inbox:{peer}"

    @property
    def answers(self) -> str:
        """The direct exchange through which workers answer a command, in its inbox."""
        return f"{self.fleet}:answers"

    @property
    def workers(self) -> str:
        """A queue that stays empty. Every worker consumes it, and so is counted."""
        return f"{self.fleet}:workers"

    @property
    def pauses(self) -> str:
        """Both the queue that keeps them, and the fanout exchange in front of it."""
        return f"{self.fleet}:pauses"

    @property
    def schedules(self) -> str:
        """Both the queue that keeps which ticks are sent, and the fanout exchange in front."""
        return f"{self.fleet}:schedules"

    @property
    def looks(self) -> str:
        """Both the queue with a note for each look at the ladder, and the exchange in front."""
        return f"{self.fleet}:looks"

    @property
    def cancels(self) -> str:
        """The queue that keeps which routes have cancels, and in which Redis."""
        return f"{self.fleet}:cancels"

    @property
    def to_cancels(self) -> tuple[str, str]:
        """The exchange and key that lead there. A producer may write to no other exchange."""
        return self.exchange, "fleet:cancels"

    def owner(self, route: str) -> str:
        """An exclusive queue, held by the one worker that runs the route."""
        return f"{self.fleet}:owner:{route}"

    def route_of(self, name: str) -> str | None:
        """The route that a queue, a holding queue or a marker is named for."""
        roles = "|".join(QueueRole)
        shape = rf"{self.namespace}\.([^.:]+)(?::[^.]+)?\.(?:(?:{roles})(?:\.holding)?|migrating)"
        found = re.fullmatch(shape, name)
        return found[1] if found else None

    def key(self, route: str, role: QueueRole) -> str:
        """The routing key that takes a message from the namespace's exchange to a queue."""
        return route if role is QueueRole.PRIMARY else f"{route}.{role}"

    def target(self, route: str, role: QueueRole, delay_ms: int = 0) -> Target:
        """A delay leads through the ladder, which always ends in the secondary queue."""
        return _target(self.namespace, route, role, ladder.ticks(delay_ms))


def overflow(route: str, number: int) -> str:
    """A route's further queues are named like routes, so that the same permissions fit them."""
    return f"{route}:stopped" if number == STOPPED else f"{route}:overflow-{number}"


def journal(route: str) -> str:
    return f"{route}:journal"


@lru_cache(maxsize=4096)
def _target(namespace: str, route: str, role: QueueRole, ticks: int) -> Target:
    names = Names(namespace)
    if ticks <= 0:
        return Target(names.exchange, names.key(route, role))
    levels = ladder.levels(ticks * ladder.TICK_MS)
    return Target(names.level(levels[0]), route, tuple(levels))
