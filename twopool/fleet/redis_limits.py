"""Fleet-wide limits in Redis. A run's lease is short and renewed, so a dead worker's soon ends."""

import itertools
import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis

from twopool.config import Limit
from twopool.fleet.batching import Batcher
from twopool.policy.limits import HEAD_START, POLL, Grant, Health, Limits, Refusal, Released
from twopool.policy.throttle import Bucket
from twopool.wire.tables import raw_text

LEASE = 5  # seconds
RECOVERY_MS = 1200  # every worker renews its leases within this time
KEEP_MS = 3_600_000  # beyond a cooldown: how long a group's failures are remembered
CLOCK_KEY = b"twopool:clock"
OFFSET_KEY = b"twopool:offset"
_RECOVERING_KEY = b"twopool:recovering"

_Call = tuple[str, Limits, list[tuple[Any, ...]]]  # an action, and for each run its group first


class RedisLimits:
    """`clock` gives the number that named the server's clock when it was last heard from."""

    def __init__(self, redis: Redis, clock: Callable[[], int]) -> None:
        self.batcher = Batcher(self._send)
        self._script = redis.register_script((files(__package__) / "limits.lua").read_text())
        self._clock = clock
        self._caller = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._held: dict[str, tuple[Limits, str | None]] = {}

    async def acquire(self, groups: Sequence[str | None], limits: Limits) -> list[Grant | Refusal]:
        runs = [(group, f"{self._caller}:{next(self._numbers)}") for group in groups]
        (replies,) = await self.batcher.ask([("acquire", limits, list(runs))])
        answers: list[Grant | Refusal] = []
        for (group, id), (is_granted, time, is_for_route, is_open) in zip(
            runs, replies, strict=True
        ):
            if is_granted:
                self._held[id] = (limits, group)
                answers.append(Grant(id, group, time, is_open))
            else:
                answers.append(Refusal(time, is_for_route, is_open))
        return answers

    async def release(self, runs: Sequence[tuple[Grant, Health]], limits: Limits) -> list[Released]:
        for grant, _ in runs:
            self._held.pop(grant.id, None)
        ended = [(each.group, each.id, each.at, each.is_probe, health) for each, health in runs]
        (replies,) = await self.batcher.ask([("release", limits, list(ended))])
        return [Released(*reply) for reply in replies]

    async def renew(self) -> None:
        by_limits = defaultdict(list)
        for id, (limits, group) in self._held.items():
            by_limits[limits].append((group, id))
        await self.batcher.ask([("renew", each, list(runs)) for each, runs in by_limits.items()])

    def forget(self) -> None:
        """The server was given up on, so these leases are left to end."""
        self._held.clear()

    async def _send(self, calls: list[_Call]) -> list[list[Any]]:
        indexes: dict[str, int] = {}
        keys: list[bytes] = [CLOCK_KEY, _RECOVERING_KEY, OFFSET_KEY]

        def index_of(name: str) -> int:
            if name not in indexes:
                indexes[name] = len(keys) + 1
                keys.extend([raw_text(name), raw_text(f"{name}:runs")])
            return indexes[name]

        def group_index(scope: str, group: str | None) -> int:
            digest = group and sha256(raw_text(group)).hexdigest()[:32]
            return 0 if group is None else index_of(f"{scope}:group:{digest}")

        written = [
            _terms(limits)
            | {
                "action": action,
                "key": index_of(f"{limits.scope}:limit"),
                "runs": [(group_index(limits.scope, group), *rest) for group, *rest in runs],
            }
            for action, limits, runs in calls
        ]
        terms = {"caller": self._caller, "clock": self._clock(), "recovery_ms": RECOVERY_MS}
        terms |= {"lease": LEASE, "poll": POLL, "head_start": HEAD_START}
        answer = await self._script(keys, [json.dumps(terms), json.dumps(written)])
        replies = iter(json.loads(answer))
        return [list(itertools.islice(replies, len(runs))) for _, _, runs in calls]


def _terms(limits: Limits) -> dict[str, object]:
    breaker = limits.breaker
    remembered = round(breaker.cooldown * 1000) + KEEP_MS if breaker else 0
    return {
        "is_primary": limits.is_primary,
        "route": _cap(limits.route, 0),
        "group": _cap(limits.group, remembered),
        "breaker": {"failures": breaker.failures, "cooldown": breaker.cooldown}
        if breaker
        else False,
    }


def _cap(limit: Limit, remembered_ms: int) -> Mapping[str, float]:
    cap = {"concurrency": limit.concurrency or False, "keep_ms": remembered_ms + 1000}
    if limit.rate is None:
        return cap
    bucket = Bucket(limit.rate)
    return cap | {
        "per_second": bucket.per_second,
        "depth": bucket.depth,
        "count": bucket.count,
        "margin": bucket.margin,
        "keep_ms": cap["keep_ms"] + round(limit.rate.period * 2000),
    }
