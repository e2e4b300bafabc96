"""Which worker runs a route that needs one view of its keys: all that share Redis, or its owner.

The lock in the broker decides who owns. What workers tell each other only says when to try for it,
and when an earlier worker's runs are over.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from twopool.broker.port import Lock, Session
from twopool.errors import AccessRefused, BrokerError, Rejected
from twopool.fleet.peers import Peers, grant
from twopool.fleet.roster import Roster, Standing
from twopool.fleet.store import Store
from twopool.fleet.view import View
from twopool.topology.names import Names

log = logging.getLogger("twopool.worker")

STEP = 0.1
SILENCE = 10  # seconds without a heartbeat from the broker, after which a lock may have lapsed
TURN = 0.5  # for which the worker with the fewest routes has the lock to itself
RETRY, RETRY_IF_REFUSED = 0.5, 30
DRAIN = 0.5  # for its runs to end, when it gives a route up of its own accord
LONGEST_OVERLAP_WAIT = 10  # for the runs of a worker that has lost the route
NEXT_HAND_OVER = 30


class Guarded(Protocol):
    """A route, as ownership steers it."""

    view: View
    needs_owner: bool  # even with Redis
    is_capped: bool  # its runs must not overlap those of another view

    @property
    def is_running(self) -> bool: ...

    @property
    def is_empty(self) -> bool: ...

    def stand_by(self, stands_by: bool) -> None: ...

    def lost(self) -> None:
        """Another worker may have begun to run it."""


class _Claim:
    """This worker's standing on one route."""

    def __init__(self, name: str, route: Guarded) -> None:
        self.name = name
        self.route = route
        self.lock: Lock | None = None
        self.is_active = False
        self.leaving_since: float | None = None
        self.free_since = self.waiting_since = math.inf
        self.try_at = self.hand_over_at = -math.inf
        self.has_tried = False


class Ownership:
    """It opens and shuts each guarded route's view, and spreads owned routes over the workers."""

    def __init__(
        self,
        routes: Mapping[str, Guarded],
        session: Session,
        store: Store,
        peers: Peers | None,
        names: Names,
        now: Callable[[], float],
        may_own: bool,
    ) -> None:
        self.unready: dict[str, str] = {}
        self.is_stopping = False
        self._now = now
        self._claims = [_Claim(name, route) for name, route in routes.items()]
        self._session = session
        self._store = store
        self._peers = peers
        self._names = names
        self._may_own = may_own
        self._roster = Roster(peers)

    @property
    def is_settled(self) -> bool:
        """Each route is running here, or was found to be another worker's."""
        return all(claim.is_active or claim.has_tried for claim in self._claims)

    @property
    def holds_locks(self) -> bool:
        return any(claim.lock for claim in self._claims)

    def role(self, name: str) -> str | None:
        for claim in self._claims:
            if claim.name == name:
                return "owner" if claim.lock else "shared" if claim.is_active else "standby"
        return None

    async def run(self) -> None:
        if self._peers is not None and self._claims:
            await self._peers.is_settled.wait()
            self._roster.announce(self._standing())
            await asyncio.sleep(STEP)  # for the others to answer
        while self._claims:
            for claim in self._claims:
                await self._step(claim, self._now())
            self._roster.announce(self._standing())
            await self._pause()

    async def _pause(self) -> None:
        locks: list[asyncio.Future[Any]] = [c.lock.lost for c in self._claims if c.lock]
        is_static = self._peers is None and all(claim.is_active for claim in self._claims)
        if locks:
            timeout = None if is_static else STEP
            await asyncio.wait(locks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(STEP)

    async def _step(self, claim: _Claim, now: float) -> None:
        needs_owner = claim.route.needs_owner or not self._store.is_shared
        if claim.lock is not None and not self._holds(claim.lock):
            log.warning("lost the lock of route %s, and stands by", claim.name)
            self._deactivate(claim)
            claim.route.lost()
            await self._release(claim)
        elif claim.is_active and not claim.route.view.is_open:  # the store has changed
            self._deactivate(claim)
        if claim.lock is not None:
            await self._step_as_owner(claim, needs_owner, now)
        elif self._roster.is_owned(claim.name):
            claim.free_since, claim.has_tried = math.inf, True
            self._deactivate(claim)
        elif not needs_owner:
            self.unready.pop(claim.name, None)
            self._activate(claim, now)
        else:
            await self._try_to_own(claim, now)

    async def _step_as_owner(self, claim: _Claim, needs_owner: bool, now: float) -> None:
        route, must_leave = claim.route, self.is_stopping or not needs_owner
        if claim.leaving_since is None and (must_leave or self._should_hand_over(claim, now)):
            claim.leaving_since = now
            route.stand_by(True)
        if claim.leaving_since is None:
            self._activate(claim, now)
            return
        is_late = now - claim.leaving_since > DRAIN
        waits_for_runs = route.is_capped and (self.is_stopping or route.needs_owner)
        if route.is_empty or (is_late and must_leave and not waits_for_runs):
            self._deactivate(claim)
            await self._release(claim)
            claim.try_at = now + 2 * TURN
        elif is_late and not must_leave and route.is_running:
            claim.leaving_since, claim.hand_over_at = None, now + NEXT_HAND_OVER
            route.stand_by(not claim.is_active)

    def _should_hand_over(self, claim: _Claim, now: float) -> bool:
        if now < claim.hand_over_at or any(each.leaving_since for each in self._claims):
            return False
        owned = sum(each.lock is not None for each in self._claims)
        return self._roster.fewest_owned(claim.name) + 1 < owned

    async def _try_to_own(self, claim: _Claim, now: float) -> None:
        claim.free_since = min(claim.free_since, now)
        is_first = self._roster.is_first_for(claim.name, self._standing())
        if not self._may_own or self.is_stopping:
            claim.has_tried = True
        elif now >= claim.try_at and (is_first or now - claim.free_since > TURN):
            claim.try_at = now + RETRY
            claim.lock = await self._lock(claim)
            claim.has_tried = claim.lock is None
            if claim.lock is not None:
                log.info("owns route %s", claim.name)
                self._activate(claim, now)

    async def _lock(self, claim: _Claim) -> Lock | None:
        try:
            lock = await self._session.try_lock(self._names.owner(claim.name))
        except AccessRefused:
            raise
        except Rejected:
            reason = f"route {claim.name} needs an owner, which this worker cannot be"
            if claim.name not in self.unready:
                log.error("%s: %s", reason, grant(self._names))
            self.unready[claim.name] = f"{reason}: {grant(self._names)}"
            claim.try_at += RETRY_IF_REFUSED
        except BrokerError:
            pass
        else:
            self.unready.pop(claim.name, None)
            return lock
        return None

    def _holds(self, lock: Lock) -> bool:
        return not lock.lost.done() and self._now() - self._session.heard_at < SILENCE

    def _activate(self, claim: _Claim, now: float) -> None:
        if claim.is_active or self.is_stopping:
            return
        claim.waiting_since = min(claim.waiting_since, now)
        route, lock = claim.route, claim.lock
        is_overlapped = self._roster.is_run_apart(claim.name, as_owner=lock is not None)
        is_overlapped |= route.is_capped and route.is_running
        if not is_overlapped or now - claim.waiting_since > LONGEST_OVERLAP_WAIT:
            claim.is_active, claim.waiting_since = True, math.inf
            route.view.open(lambda: lock is None or self._holds(lock))
            route.stand_by(False)

    def _deactivate(self, claim: _Claim) -> None:
        claim.is_active, claim.waiting_since = False, math.inf
        claim.route.view.shut()
        claim.route.stand_by(True)

    async def _release(self, claim: _Claim) -> None:
        lock, claim.lock, claim.leaving_since = claim.lock, None, None
        claim.free_since = math.inf
        if lock is not None:
            with suppress(TimeoutError):  # a silent broker frees it with the connection
                async with asyncio.timeout(SILENCE):
                    await lock.release()

    def _standing(self) -> Standing:
        claims = self._claims
        is_able = self._may_own and not self.is_stopping
        return Standing(
            owns=[c.name for c in claims if c.lock],
            may_own=[c.name for c in claims if is_able and c.name not in self.unready],
            shares=[c.name for c in claims if c.is_active and not c.lock],
            drains=[
                c.name
                for c in claims
                if not c.is_active and c.route.is_capped and c.route.is_running
            ],
        )
