"""What the other workers have lately said of the routes that need one view."""

import asyncio
import math
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from twopool.fleet.peers import Peers

OWNER_PERIOD, OTHER_PERIOD = 0.3, 2.0  # seconds between a worker's announcements
MISSED = 3.5  # periods of silence, after which it is taken for gone
_KIND = "standing"


class Standing(NamedTuple):
    """Each field lists routes."""

    owns: list[str]
    may_own: list[str]
    shares: list[str]  # it runs them through Redis
    drains: list[str]  # it has lost them, and still has runs

    @property
    def period(self) -> float:
        return OWNER_PERIOD if self.owns or self.drains else OTHER_PERIOD


class Roster:
    """It announces this worker's standing, and keeps each other's until that falls silent."""

    def __init__(self, peers: Peers | None) -> None:
        self._now = asyncio.get_running_loop().time
        self._peers = peers
        self._others: dict[str, tuple[Standing, float]] = {}  # and until when it counts
        self._announced: Standing | None = None
        self._announced_at = -math.inf
        if peers is not None:
            peers.on(_KIND, self._hear)

    def announce(self, standing: Standing) -> None:
        now = self._now()
        if standing != self._announced or now - self._announced_at >= standing.period:
            self._announced, self._announced_at = standing, now
            self._send()
            self._others = {peer: each for peer, each in self._others.items() if each[1] > now}

    def is_owned(self, route: str) -> bool:
        return any(route in standing.owns for _, standing in self._live())

    def is_run_apart(self, route: str, *, as_owner: bool) -> bool:
        """Whether another worker has runs of it that this worker's store would not know of."""
        return any(
            route in standing.drains or (as_owner and route in standing.shares)
            for _, standing in self._live()
        )

    def fewest_owned(self, route: str) -> float:
        """By any other worker that could take this route."""
        counts = [len(each.owns) for _, each in self._live() if route in each.may_own]
        return min(counts, default=math.inf)

    def is_first_for(self, route: str, own: Standing) -> bool:
        def rank(peer: str, standing: Standing) -> tuple[int, bytes]:
            return len(standing.owns), sha256(f"{peer} {route}".encode()).digest()

        mine = rank(self._peers.id if self._peers else "", own)
        return all(mine < rank(*each) for each in self._live() if route in each[1].may_own)

    def _live(self) -> Iterator[tuple[str, Standing]]:
        now = self._now()
        return ((peer, each) for peer, (each, until) in self._others.items() if until > now)

    def _send(self) -> None:
        if self._peers is not None and self._announced is not None:
            self._peers.send(_KIND, self._announced._asdict())

    def _hear(self, peer: str, data: Any) -> None:
        standing = Standing(*(list(data[name]) for name in Standing._fields))
        is_new = peer not in self._others
        self._others[peer] = (standing, self._now() + standing.period * MISSED)
        if is_new:
            self._send()
