"""Cancelled message ids: what publishers and workers ask of the place that keeps them."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from twopool.extras import needs_extra

# A worker asks this often which routes have cancels, and trusts a "none" for a little longer.
ASK_EVERY = 1.0
TRUSTED_FOR = 1.5

Announce = Callable[[str, str], None]  # tells the broker of a route, and of the store's id


class CancelWriter(Protocol):
    def add(self, route: str, message_id: bytes, at_ms: int, remember_ms: int) -> float:
        """It blocks. The result is the seconds until every worker looks for this route's ids."""


class CancelReader(Protocol):
    """Its calls raise `StoreDown`."""

    is_remote: bool

    async def in_use(self, routes: Collection[str]) -> tuple[str | None, set[str]]:
        """The store's id, if it has one yet, and those of the routes that have any cancel."""

    async def times(self, route: str, message_ids: Sequence[bytes]) -> list[int | None]:
        """When each was last cancelled, in Unix milliseconds."""

    async def close(self) -> None: ...


def open_writer(url: str, vhost: str, namespace: str, announce: Announce) -> CancelWriter:
    with needs_extra("redis", "cancel"):
        from twopool.fleet.redis_cancels import RedisCancelWriter
    return RedisCancelWriter(url, vhost, namespace, announce)


def open_reader(url: str, vhost: str, namespace: str) -> CancelReader:
    with needs_extra("redis", "TWOPOOL_DEDUP_URL"):
        from twopool.fleet.redis_cancels import RedisCancelReader
    return RedisCancelReader(url, vhost, namespace)
