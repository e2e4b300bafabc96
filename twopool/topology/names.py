"""The only place that spells the name of an exchange or a queue. Names are a stored format."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from twopool.headers import Mark, QueueRole, level_marks
from twopool.policy import ladder

OVERFLOW_QUEUES = 8  # for each pool
STOPPED = OVERFLOW_QUEUES  # one more, in the secondary pool, for groups that may not run at all

_ENDINGS = {Mark.REGULAR: "", Mark.BULK: ".bulk", Mark.LAST: ".last", Mark.OTHER_LAST: ".last-2"}


class Target(NamedTuple):
    """Where to publish, and the headers that lead the message through the ladder."""

    exchange: str
    key: str
    marks: bytes = b""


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
        """Both a ladder level's headers exchange, and its regular queue."""
        return f"{self.namespace}.delay.{level:02}"

    def level_queues(self, level: int) -> dict[Mark, str]:
        """By the mark that leads to each."""
        return {mark: self.level(level) + _ENDINGS[mark] for mark in ladder.queues(level)}

    @property
    def ladder_queues(self) -> dict[str, int]:
        """Each with its level, the lowest first."""
        levels = range(ladder.LEVELS)
        return {queue: level for level in levels for queue in self.level_queues(level).values()}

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

    def target(
        self, route: str, role: QueueRole, delay_ms: int = 0, last: Mark = Mark.REGULAR
    ) -> Target:
        """A delay leads through the ladder, which always ends in the secondary queue.

        `last` is the queue that is wanted for its last hop there.
        """
        return _target(self.namespace, route, role, ladder.ticks(delay_ms), last)


def overflow(route: str, number: int) -> str:
    """A route's further queues are named like routes, so that the same permissions fit them."""
    return f"{route}:stopped" if number == STOPPED else f"{route}:overflow-{number}"


def regular_queue(queue: str) -> str:
    """For a bulk queue, the regular one of its level. Any other name stays as it is."""
    regular, _, ending = queue.rpartition(".")
    return regular if f".{ending}" in _ENDINGS.values() else queue


def journal(route: str) -> str:
    return f"{route}:journal"


@lru_cache(maxsize=4096)
def _target(namespace: str, route: str, role: QueueRole, ticks: int, last: Mark) -> Target:
    names = Names(namespace)
    if ticks <= 0:
        return Target(names.exchange, names.key(route, role))
    marks = ladder.marks(ticks * ladder.TICK_MS, last)
    return Target(names.level(max(marks)), route, level_marks(marks))
