"""Dedup records in Redis or Valkey, shared by a fleet. All calls of one turn travel together."""

import asyncio
import secrets
import struct
from collections.abc import Sequence
from importlib.resources import files
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from twopool.clock import Clock
from twopool.errors import ConfigError
from twopool.fleet.store import Finished, StoreDown
from twopool.policy import dedup
from twopool.policy.dedup import Claim, Covered, Ending, Rules, Stamp, Ticket, Verdict, Wait, micros

TIMEOUT = 1
KEEP_MS = 3_600_000  # beyond a window: how long a success can still retire older references

# Not the server's address: every machine's "localhost" has a clock of its own.
_CLOCK_KEY = b"twopool:clock"
_PROBE = Claim(b"twopool:probe", arrived=0, hurried=True)

_CALL = struct.Struct(">BBBBdddddd")
_REPLY = struct.Struct(">Bdd")
_COVERED, _WAIT = 0, 1
_OVERTAKEN = {3: False, 4: True, 5: None}

_Reply = tuple[int, float, float]


class RedisStore:
    is_remote = True
    lapses = 0

    def __init__(self, url: str, time: Clock) -> None:
        self._name_clock(0)
        self._redis = _client(url)
        self._monotonic = time.monotonic
        self._script = self._redis.register_script((files(__package__) / "dedup.lua").read_text())
        self._keys: list[bytes] = []
        self._calls: list[bytes] = []
        self._callers: list[tuple[asyncio.Future[list[_Reply]], int, int]] = []
        self._pump: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        await self.begin([_PROBE], Rules(False, 0, 0, 0))  # it writes, so a full server refuses

    async def begin(self, claims: Sequence[Claim], rules: Rules) -> list[Verdict]:
        # An age needs no agreement between clocks, and the trip only makes its stamp later.
        now = micros(self._monotonic())
        calls = [(c.key, _flags(c), c.stamp_on(self.clock) or 0, now - c.arrived) for c in claims]
        return [_verdict(*reply) for reply in await self._ask(calls, rules, finishing=False)]

    async def finish(self, runs: Sequence[Finished], rules: Rules) -> list[Ending]:
        calls = [(key, int(succeeded), *ticket) for key, ticket, succeeded in runs]
        replies = await self._ask(calls, rules, finishing=True)
        return [Ending(Stamp(self.clock, int(now)), _OVERTAKEN[kind]) for kind, now, _ in replies]

    async def close(self) -> None:
        if self._pump is not None:
            self._pump.cancel()
        await self._redis.aclose()

    def _name_clock(self, number: int) -> None:
        self.clock, self._clock_number = f"redis-{number}", number

    async def _ask(
        self, calls: Sequence[tuple[bytes, int, int, int]], rules: Rules, finishing: bool
    ) -> list[_Reply]:
        if not calls:
            return []
        payload, pool, window, lease = rules
        keep = (window + lease) // 1000 + (1 if payload else KEEP_MS)
        clock = self._clock_number
        future: asyncio.Future[list[_Reply]] = asyncio.get_running_loop().create_future()
        self._callers.append((future, len(self._keys), len(self._keys) + len(calls)))
        for key, flags, x, y in calls:
            self._keys.append(key)
            self._calls.append(
                _CALL.pack(finishing, payload, pool, flags, window, lease, keep, clock, x, y)
            )
        self._pump = self._pump or asyncio.create_task(self._send_all())
        return await future

    async def _send_all(self) -> None:
        while self._callers:
            keys, calls, callers = self._keys, self._calls, self._callers
            self._keys, self._calls, self._callers = [], [], []
            try:
                replies = await self._send(keys, calls)
            except Exception as error:  # whatever it is, no caller may be left waiting
                for future, _, _ in callers:
                    if not future.done():
                        future.set_exception(StoreDown(str(error) or "no answer in time"))
            else:
                for future, start, end in callers:
                    if not future.done():
                        future.set_result(replies[start:end])
        self._pump = None

    async def _send(self, keys: list[bytes], calls: list[bytes]) -> list[_Reply]:
        arguments: list[bytes | int] = [b"".join(calls), dedup.POLL, secrets.randbits(46) + 1]
        async with asyncio.timeout(TIMEOUT):
            clock, answer = await self._script([*keys, _CLOCK_KEY], arguments)
        self._name_clock(clock)
        return list(_REPLY.iter_unpack(answer))


def _client(url: str) -> Redis:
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


def _flags(claim: Claim) -> int:
    return claim.patient + 2 * claim.hurried + 4 * claim.behind


def _verdict(kind: int, a: float, b: float) -> Verdict:
    if kind == _COVERED:
        return Covered()
    return Wait(int(a)) if kind == _WAIT else Ticket(int(a), int(b))
