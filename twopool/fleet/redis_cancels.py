"""Cancels in Redis or Valkey: one key for each id, and one that marks its route."""

import asyncio
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import redis

from twopool.errors import ConfigError, Unavailable
from twopool.fleet.batching import TIMEOUT
from twopool.fleet.cancels import TRUSTED_FOR, Announce
from twopool.fleet.redis import new_client
from twopool.fleet.store import StoreDown

WRITE_TIMEOUT = 5
STORE_ID = b"twopool-cancel-store"  # a key that never expires

# Each key keeps its longest life. The answer is the age of the route's mark, in milliseconds.
# A route gets its mark only once it is announced: until then, the answer is the store's id.
_ADD = """
if redis.call('EXISTS', KEYS[1]) == 0 and redis.call('GET', KEYS[3]) ~= ARGV[4] then
    local id = redis.call('GET', KEYS[3]) or ARGV[3]
    redis.call('SET', KEYS[3], id)
    return id
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local marked = tonumber(redis.call('GET', KEYS[1]) or now)
local at = math.max(tonumber(redis.call('GET', KEYS[2]) or 0), ARGV[1])
for index, value in ipairs({marked, at}) do
    local life = math.max(redis.call('PTTL', KEYS[index]), ARGV[2])
    redis.call('SET', KEYS[index], string.format('%d', value), 'PX', string.format('%d', life))
end
return now - marked
"""


class _Keys(NamedTuple):
    """They are a stored format."""

    vhost: str
    namespace: str

    def mark(self, route: str) -> bytes:
        return f"twopool-cancel:{self.vhost}:{self.namespace}:{route}".encode()

    def of(self, route: str, message_id: bytes) -> bytes:
        return b"%s:%s" % (self.mark(route), message_id)


class RedisCancelWriter:
    """It is safe in any thread, and after a fork."""

    def __init__(self, url: str, vhost: str, namespace: str, announce: Announce) -> None:
        new_client(url)  # which says what is wrong with a URL
        self._announce = announce
        self._keys = _Keys(vhost, namespace)
        self._redis: Any = redis.Redis.from_url(
            url, socket_timeout=WRITE_TIMEOUT, socket_connect_timeout=WRITE_TIMEOUT
        )
        self._script = self._redis.register_script(_ADD)
        self._is_checked = False

    def add(self, route: str, message_id: bytes, at_ms: int, remember_ms: int) -> float:
        keys = [self._keys.mark(route), self._keys.of(route, message_id), STORE_ID]
        arguments = [at_ms, remember_ms, secrets.randbits(63)]  # an id, if the store has none
        try:
            if not self._is_checked:
                self._refuse_if_forgetful()
                self._is_checked = True
            answer: int | bytes = self._script(keys, [*arguments, ""])
            while isinstance(answer, bytes):
                self._announce(route, answer.decode())
                answer = self._script(keys, [*arguments, answer])
        except redis.RedisError as error:
            raise Unavailable(f"Redis did not confirm the cancel, so try again: {error}") from None
        return min(max(TRUSTED_FOR - answer / 1000, 0), TRUSTED_FOR)

    def _refuse_if_forgetful(self) -> None:
        """A managed server may hide its settings, and is then trusted."""
        facts: dict[str, Any] = {}
        with suppress(redis.ResponseError):
            facts |= self._redis.info()
            facts |= self._redis.config_get("save")
        has_copy = facts.get("aof_enabled") or facts.get("connected_slaves")
        if facts.get("save") == "" and not has_copy:
            raise ConfigError(
                "the Redis of TWOPOOL_DEDUP_URL keeps nothing on disk, so a restart would undo "
                "this cancel: set appendonly yes"
            )
        if facts.get("maxmemory") and facts.get("maxmemory_policy", "noeviction") != "noeviction":
            raise ConfigError(
                "the Redis of TWOPOOL_DEDUP_URL evicts keys when it is full, which would undo "
                "this cancel: set maxmemory-policy noeviction"
            )


class RedisCancelReader:
    """A worker's side. It keeps no id."""

    is_remote = True

    def __init__(self, url: str, vhost: str, namespace: str) -> None:
        self._keys = _Keys(vhost, namespace)
        self._redis = new_client(url)

    async def in_use(self, routes: Collection[str]) -> tuple[str | None, set[str]]:
        store_id, *marks = await self._get([STORE_ID, *map(self._keys.mark, routes)])
        marked = {route for route, mark in zip(routes, marks, strict=True) if mark is not None}
        return None if store_id is None else str(store_id), marked

    async def times(self, route: str, message_ids: Sequence[bytes]) -> list[int | None]:
        return await self._get([self._keys.of(route, each) for each in message_ids])

    async def close(self) -> None:
        await self._redis.aclose()

    async def _get(self, keys: list[bytes]) -> list[int | None]:
        try:
            async with asyncio.timeout(TIMEOUT):
                return [int(value) if value else None for value in await self._redis.mget(keys)]
        except (redis.RedisError, OSError, ValueError) as error:
            raise StoreDown(str(error) or "no answer in time") from None
