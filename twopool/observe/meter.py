"""What one pool of one route tells the outside. Nothing here changes an outcome."""

import logging
from collections import Counter
from typing import Any

from twopool.message import Message
from twopool.notes import Place
from twopool.policy.buffer import Trigger
from twopool.policy.moves import Move, Outcome

log = logging.getLogger("twopool.worker")


class Meter:
    def __init__(self, route: str, pool: Place) -> None:
        self.route = route
        self.pool = pool
        self.outcomes: Counter[Outcome] = Counter()
        self.flushes: Counter[Trigger] = Counter()
        self._seen: set[type] = set()

    def ran(self, messages: list[Message[Any]], arrived: float, began: float, ended: float) -> None:
        """A handler was called with these, the first of which reached the worker at `arrived`."""

    def failed(self, message: Message[Any], error: BaseException, move: Move) -> None:
        if type(error) not in self._seen:
            self._seen.add(type(error))
            log.error("%s failed in the %s pool", self.route, self.pool, exc_info=error)

    def moved(self, message: Message[Any], move: Move) -> None:
        """The broker confirmed this copy."""
