"""Dedup records in Redis or Valkey, shared by a fleet. All calls of one turn travel together."""

import asyncio
import struct
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from twopool.clock import Clock
from twopool.errors import ConfigError
from twopool.policy import dedup
from twopool.policy.dedup import Claim, Covered, Ending, Rules, Stamp, Ticket, Verdict, Wait, micros
from twopool.stores.base import Finished, StoreDown

TIMEOUT = 1
KEEP_MS = 3_600_000  # beyond a window: how long a success can still retire older copies

_CALL = struct.Struct(">BBBBddddd")
_REPLY = struct.Struct(">Bdd")
_COVERED, _WAIT = 0, 1
_OVERTAKEN = {3: False, 4: True, 5: None}

_Reply = tuple[int, float, float]


class RedisStore:
    lapses = 0

    def __init__(self, url: str, time: Clock) -> None:
        try:
            # A script that is sent twice would count two runs, so the client must not retry.
            self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=None)
        except ValueError:
            raise ConfigError("TWOPOOL_DEDUP_URL is not a redis:// or rediss:// URL") from None
        where = self._redis.connection_pool.connection_kwargs
        server = repr([where.get(part) for part in ("host", "port", "path")])
        self.clock = f"redis-{sha256(server.encode()).hexdigest()[:12]}"
        self._monotonic = time.monotonic
        self._script = self._redis.register_script((files(__package__) / "dedup.lua").read_text())
        self._keys: list[bytes] = []
        self._calls: list[bytes] = []
        self._callers: list[tuple[asyncio.Future[list[_Reply]], int, int]] = []
        self._pump: asyncio.Task[None] | None = None

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        # An age needs no agreement between clocks, and the trip only makes its stamp later.
        now = micros(self._monotonic())
        calls = [
            (c.key, c.patient + 2 * c.hurried, c.stamp_on(self.clock) or 0, now - c.arrived)
            for c in claims
        ]
        return [_verdict(*reply) for reply in await self._ask(calls, rules, finishing=False)]

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        calls = [(key, int(succeeded), *ticket) for key, ticket, succeeded in runs]
        replies = await self._ask(calls, rules, finishing=True)
        return [Ending(Stamp(self.clock, int(now)), _OVERTAKEN[kind]) for kind, now, _ in replies]

    async def close(self) -> None:
        if self._pump is not None:
            self._pump.cancel()
        await self._redis.aclose()

    def _ask(
        self, calls: Sequence[tuple[bytes, int, int, int]], rules: Rules, finishing: bool
    ) -> asyncio.Future[list[_Reply]]:
        payload, pool, window, lease = rules
        keep = (window + lease) // 1000 + KEEP_MS
        future = asyncio.get_running_loop().create_future()
        self._callers.append((future, len(self._keys), len(self._keys) + len(calls)))
        for key, flags, x, y in calls:
            self._keys.append(key)
            self._calls.append(
                _CALL.pack(finishing, payload, pool, flags, window, lease, keep, x, y)
            )
        self._pump = self._pump or asyncio.create_task(self._send_all())
        return future

    async def _send_all(self) -> None:
        while self._callers:
            keys, calls, callers = self._keys, self._calls, self._callers
            self._keys, self._calls, self._callers = [], [], []
            try:
                async with asyncio.timeout(TIMEOUT):
                    answer = await self._script(keys, [b"".join(calls), dedup.POLL])
            except (RedisError, OSError) as error:
                for future, _, _ in callers:
                    if not future.done():
                        future.set_exception(StoreDown(str(error) or "no answer in time"))
                continue
            replies = list(_REPLY.iter_unpack(answer))
            for future, start, end in callers:
                if not future.done():
                    future.set_result(replies[start:end])
        self._pump = None


def _verdict(kind: int, a: float, b: float) -> Verdict:
    if kind == _COVERED:
        return Covered()
    return Wait(int(a)) if kind == _WAIT else Ticket(int(a), int(b))
