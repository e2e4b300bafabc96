"""Cancels in memory, for publishers and workers alike."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence


class MemoryCancels:
    """`after_add` must move the wall clock, or a message sent next would count as sent before."""

    is_remote = False

    def __init__(self, now_ms: Callable[[], int], after_add: Callable[[str], None]) -> None:
        self._now_ms = now_ms
        self._after_add = after_add
        self._routes: dict[str, dict[bytes, tuple[int, int]]] = defaultdict(dict)

    def add(self, route: str, message_id: bytes, at_ms: int, remember_ms: int) -> float:
        _, forgotten = self._routes[route].get(message_id, (0, 0))
        self._routes[route][message_id] = at_ms, max(forgotten, at_ms + remember_ms)
        self._after_add(route)
        return 0

    def time(self, route: str, message_id: bytes) -> int | None:
        at_ms, forgotten = self._routes.get(route, {}).get(message_id, (0, 0))
        return at_ms if forgotten > self._now_ms() else None

    async def in_use(self, routes: Collection[str]) -> tuple[None, set[str]]:
        return None, self._routes.keys() & routes

    async def times(self, route: str, message_ids: Sequence[bytes]) -> list[int | None]:
        return [self.time(route, each) for each in message_ids]

    async def close(self) -> None:
        """They outlive a worker."""
