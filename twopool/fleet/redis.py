"""A store in Redis or Valkey, shared by a fleet."""

import asyncio
import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any
from urllib.parse import urlsplit

import hiredis
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from twopool.clock import Clock
from twopool.errors import ConfigError
from twopool.fleet.batching import Batcher
from twopool.fleet.redis_limits import CLOCK_KEY, OFFSET_KEY, RedisLimits
from twopool.fleet.store import Finished, StoreDown
from twopool.policy import dedup
from twopool.policy.dedup import Claim, Covered, Ending, Rules, Stamp, Ticket, Verdict, Wait, micros
from twopool.policy.limits import Grant, Health, Limits, Refusal, Released

RENEW_EVERY = 1  # seconds
KEEP_MS = 3_600_000  # beyond a window: how long a success can still retire older references

_DRIFT = 0.999  # the server's clock is taken to run at least this fast
_PROBE = Claim(b"twopool:probe", arrived=0, hurried=True)

_CALL = struct.Struct(">IBBBBdddddd")
_REPLY = struct.Struct(">IBdd")
_COVERED, _WAIT = 0, 1
_OVERTAKEN = {3: False, 4: True, 5: None}

_TERMS = attrgetter("patient", "hurried", "behind", "stamp", "arrived")
_RESULT = itemgetter(1, 2)

# Messages that come together are alike, so a call and a reply each start with a count of keys.
_Call = tuple[int, int, int, int]
_Reply = tuple[int, int, float, float]


class RedisStore:
    """The server names its own clock, since every machine's "localhost" has another."""

    is_shared = True
    lapses = 0

    def __init__(self, url: str, time: Clock) -> None:
        self._name_clock(0)
        self._redis = new_client(url)
        pool = self._redis.connection_pool
        pool.connection_class = _packing_scripts_in_c(pool.connection_class)
        self._monotonic = time.monotonic
        self._script = self._redis.register_script((files(__package__) / "dedup.lua").read_text())
        self._batcher = Batcher(self._send)
        self._limits = RedisLimits(self._redis, lambda: self._clock_number)
        self._heard = (0, 0.0)  # the server's time in its last answer, and when that came
        self._renewing: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        self._limits.forget()
        await self._redis.connection_pool.disconnect()  # the address may lead elsewhere by now
        await self.begin([_PROBE], Rules(False, 0, 0, 0))  # it writes, so a full server refuses

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        # An age needs no agreement between clocks, and the trip only makes its stamp later.
        now = micros(self._monotonic())
        calls = [
            (len(others) + 1, _flags(first), first.stamp_on(self.clock) or 0, now - first.arrived)
            for _, (first, *others) in groupby(claims, _TERMS)
        ]
        keys = [claim.key for claim in claims]
        verdicts: list[Verdict] = []
        for count, kind, a, b in await self._ask(keys, calls, rules, finishing=False):
            verdicts += [_verdict(kind, a, b)] * count
        return verdicts

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        calls = [
            (len(list(alike)), int(succeeded), ticket.number, ticket.began)
            for (ticket, succeeded), alike in groupby(runs, _RESULT)
        ]
        keys = [key for key, _, _ in runs]
        endings: list[Ending] = []
        for count, kind, now, _ in await self._ask(keys, calls, rules, finishing=True):
            endings += [Ending(Stamp(self.clock, int(now)), _OVERTAKEN[kind])] * count
        return endings

    async def acquire(self, groups: Sequence[str | None], limits: Limits) -> list[Grant | Refusal]:
        self._renewing = self._renewing or asyncio.create_task(self._renew())
        return await self._limits.acquire(groups, limits)

    async def release(self, runs: Sequence[tuple[Grant, Health]], limits: Limits) -> list[Released]:
        return await self._limits.release(runs, limits)

    async def close(self) -> None:
        if self._renewing is not None:
            self._renewing.cancel()
        self._batcher.close()
        self._limits.batcher.close()
        await self._redis.aclose()

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY)
            with suppress(StoreDown):  # the next run's call finds that out too
                await self._limits.renew()
                await self.begin([_PROBE], Rules(False, 0, 0, 0))  # to learn of a new clock

    def _name_clock(self, number: int) -> None:
        self.clock, self._clock_number = f"redis-{number}", number

    async def _ask(
        self, keys: list[bytes], calls: list[_Call], rules: Rules, finishing: bool
    ) -> list[_Reply]:
        if not keys:
            return []
        payload, pool, window, lease = rules
        keep = (window + lease) // 1000 + (1 if payload else KEEP_MS)
        terms = (window, lease, keep, self._clock_number)
        packed = [_CALL.pack(n, finishing, payload, pool, f, *terms, x, y) for n, f, x, y in calls]
        (replies,) = await self._batcher.ask([(keys, b"".join(packed))])
        return replies

    async def _send(self, asked: list[tuple[list[bytes], bytes]]) -> list[list[_Reply]]:
        keys = [key for own, _ in asked for key in own]
        packed = [calls for _, calls in asked]
        then, heard_at = self._heard
        earliest = then and then + micros((self._monotonic() - heard_at) * _DRIFT)
        names = (secrets.randbits(46) + 1, self._clock_number)  # a new one, and the known one
        arguments: list[bytes | int] = [b"".join(packed), dedup.POLL, *names, earliest]
        clock, answer, now = await self._script([*keys, OFFSET_KEY, CLOCK_KEY], arguments)
        self._name_clock(clock)
        self._heard = (now, self._monotonic())
        replies = _REPLY.iter_unpack(answer)
        return [_replies_for(len(own), replies) for own, _ in asked]


def new_client(url: str) -> Redis:
    try:
        # A script that is sent twice would count two runs, so the client must not retry.
        client: Redis = Redis.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=None)
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError):
        raise ConfigError(
            "TWOPOOL_DEDUP_URL is not a redis://, rediss:// or unix:// URL with known options"
        ) from None
    parts = urlsplit(url)
    if parts.hostname and "@" in parts.path + parts.query + parts.fragment:
        raise ConfigError("TWOPOOL_DEDUP_URL: percent-encode any / ? or # in the password")
    return client


def _packing_scripts_in_c(base: Any) -> Any:
    """The client's own packing looks at each of a script's thousands of keys in Python."""

    class Connection(base):  # type: ignore[misc]
        def pack_command(self, *arguments: Any) -> Any:
            if arguments[0] == "EVALSHA":
                return [hiredis.pack_command(arguments)]
            return super().pack_command(*arguments)

    return Connection


def _replies_for(keys: int, replies: Iterator[_Reply]) -> list[_Reply]:
    own = []
    while keys:
        own.append(reply := next(replies))
        keys -= reply[0]
    return own


def _flags(claim: Claim) -> int:
    return claim.patient + 2 * claim.hurried + 4 * claim.behind


def _verdict(kind: int, a: float, b: float) -> Verdict:
    if kind == _COVERED:
        return Covered()
    return Wait(int(a)) if kind == _WAIT else Ticket(int(a), int(b))
