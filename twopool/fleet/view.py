"""One route's window on the store, which is shut while this worker may not run the route."""

import logging
from collections.abc import Callable, Sequence

from twopool.fleet.store import Store
from twopool.log_limit import LogLimit

log = logging.getLogger("twopool.worker")

MOST_REMEMBERED = 1000  # open breakers


class View:
    """Its `epoch` changes whenever runs may have begun that this worker's store does not know of.

    A route that needs no single view has one that is always open.
    """

    def __init__(self, route: str, store: Store, *, is_guarded: bool) -> None:
        self.store = store
        self.is_guarded = is_guarded
        self.open_breakers: dict[str, None] = {}  # groups, as last heard
        self.on_released: list[Callable[[Sequence[str], Sequence[str]], None]] = []
        self._is_valid: Callable[[], bool] | None = None
        self._lapses = self._terms = 0
        self._route = route
        self._changes = LogLimit(log, f"{route} opened or closed a group's breaker", shown=20)

    @property
    def is_open(self) -> bool:
        if self._is_valid and not (self._is_valid() and self._lapses == self.store.lapses):
            self.shut()
        return not self.is_guarded or self._is_valid is not None

    @property
    def epoch(self) -> tuple[int, int, bool]:
        is_open = self.is_open
        return self.store.lapses, self._terms, is_open

    def open(self, is_valid: Callable[[], bool]) -> None:
        """`is_valid` is asked before each use: a paused process hears of its loss too late."""
        self._is_valid, self._lapses = is_valid, self.store.lapses

    def shut(self) -> None:
        if self._is_valid is not None:
            self._is_valid = None
            self._terms += 1

    def hear_of_breaker(self, group: str, is_open: bool) -> bool:
        """Returns whether it has closed."""
        if is_open == (group in self.open_breakers):
            return False
        if not is_open:
            del self.open_breakers[group]
        elif len(self.open_breakers) < MOST_REMEMBERED:
            self.open_breakers[group] = None
        if self._changes.is_news(change := "opened" if is_open else "closed"):
            level, extra = logging.WARNING if is_open else logging.INFO, {"route": self._route}
            log.log(
                level, "the breaker of group %r %s", group, change, extra=extra | {"group": group}
            )
        return not is_open
