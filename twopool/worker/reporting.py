"""Answering `twopool workers` and `twopool status`."""

import asyncio
import json
import os
import socket
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from twopool.broker.port import Sender, Session
from twopool.clock import Clock
from twopool.errors import BrokerError
from twopool.fleet.peers import MOST_UNCONFIRMED, PAUSE, Peers
from twopool.fleet.reports import QUESTION, RouteReport, WorkerReport
from twopool.fleet.trouble import Trouble
from twopool.observe.report import Series
from twopool.pipeline.consume import Pause
from twopool.pipeline.pool import Pool
from twopool.topology.names import Names
from twopool.wire.properties import NO_PROPERTIES

_PURPOSE = "be listed by `twopool workers`"
_version = cache(version)


class Reporting:
    """An answer goes to the one who asked, and not to every worker."""

    def __init__(
        self,
        session: Session,
        sender: Sender,
        peers: Peers,
        names: Names,
        clock: Clock,
        trouble: Trouble,
    ) -> None:
        self.pools: list[Pool] = []
        self.read_series: Callable[[], Series] = dict
        self.read_facts: Callable[[], dict[str, dict[str, Any]]] = dict
        self._session = session
        self._trouble = trouble
        self._sender = sender
        self._peers = peers
        self._names = names
        self._clock = clock
        self._started = clock.unix_ms()
        self._unconfirmed: set[asyncio.Future[None]] = set()
        peers.on(QUESTION, self._answer)

    async def run(self) -> None:
        """It consumes a queue that stays empty, so that an asker knows how many should answer."""
        await self._peers.is_settled.wait()
        while True:
            pause = PAUSE
            try:
                if self._peers.is_connected:
                    await self._be_counted()
            except BrokerError as fault:
                pause = self._trouble.handle(_PURPOSE, fault)
            await asyncio.sleep(pause)

    async def _be_counted(self) -> None:
        subscription = await self._session.subscribe(self._names.workers, lambda _: None)
        try:
            await subscription.set_prefetch(1)
            self._trouble.is_over(_PURPOSE)
            await asyncio.wait([subscription.ended])
        finally:
            await subscription.close()

    def _answer(self, asker: str, question: dict[str, Any]) -> None:
        if len(self._unconfirmed) < MOST_UNCONFIRMED and asker.isalnum() and len(asker) < 60:
            body = json.dumps(self._report(bool(question.get("series"))), default=vars).encode()
            confirm = self._sender.send(self._names.answers, asker, NO_PROPERTIES, body)
            self._unconfirmed.add(confirm)
            confirm.add_done_callback(self._confirmed)

    def _confirmed(self, confirm: asyncio.Future[None]) -> None:
        self._unconfirmed.discard(confirm)
        if not confirm.cancelled():
            confirm.exception()  # the asker may have left

    def _report(self, with_series: bool) -> WorkerReport:
        by_route = defaultdict(list)
        for pool in self.pools:
            by_route[pool.spec.name].append(pool)
        facts = self.read_facts()
        routes = {name: self._route(pools, facts[name]) for name, pools in by_route.items()}
        who = (self._peers.id, socket.gethostname(), os.getpid(), _version("twopool"))
        return WorkerReport(*who, self._started, routes, self.read_series() if with_series else {})

    def _route(self, pools: list[Pool], facts: dict[str, Any]) -> RouteReport:
        executions = [pool.execution for pool in pools]
        sent = [run.sent for e in executions for run in (*e.runs.values(), *e.overdue.values())]
        active = [pool for pool in pools if Pause.STANDBY not in pool.pauses.reasons]
        return RouteReport(
            slots={p.spec.role: p.spec.slots for p in pools},
            busy={p.spec.role: p.execution.busy_slots for p in pools},
            longest_run=round(self._clock.monotonic() - min(sent), 3) if sent else None,
            serving=[p.spec.role for p in active if p.is_attached],
            paused=[p.spec.role for p in pools if Pause.OPERATOR in p.pauses.reasons],
            awaits_redis=any(Pause.NO_CANCELS in pool.pauses.reasons for pool in pools),
            owner=None if facts["role"] == "shared" else facts["role"],
            breaker_open=facts["breaker_open"],
            open_groups=facts["open_groups"],
            noisy_groups=facts["noisy_groups"],
            blocked_keys=facts.get("oldest_blocked", {}),
            open_group_count=facts["open_group_count"],
            noisy_group_count=facts["noisy_group_count"],
            blocked_key_count=facts.get("blocked_keys", 0),
        )
