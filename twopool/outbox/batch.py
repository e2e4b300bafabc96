"""Sending one batch of rows, and what then becomes of each."""

import time
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from twopool.broker.send_queue import Nacked
from twopool.config import Config
from twopool.envelope import Envelope
from twopool.errors import BrokerError, OutcomeUnknown, Rejected, Unroutable
from twopool.headers import QueueRole
from twopool.message import Message
from twopool.outbox.rows import Row, State
from twopool.policy.labels import label_reader
from twopool.policy.volume import Volume
from twopool.publisher import stand_in
from twopool.publisher.bulk import AnySender
from twopool.topology.names import Names

LONGEST_TURN = 1  # seconds, after which no further wave is sent
STALE_AFTER = 20  # a relay that stood still for so long may have lost its turn to another

Route = tuple[str, str]  # a row's namespace and route


@dataclass
class Outcomes:
    """A row that is in none of these stays as it is."""

    published: list[Row] = field(default_factory=list)
    refused: list[tuple[Row, BrokerError]] = field(default_factory=list)
    blocked: dict[Route, tuple[Row, BrokerError]] = field(default_factory=dict)
    behind: list[Row] = field(default_factory=list)
    fault: BrokerError | None = None  # of the whole broker


class BatchSender:
    """`config` names the routes that keep order, and the namespace of rows that have none."""

    def __init__(self, sender: AnySender, config: Config | None) -> None:
        self._sender = sender
        self._volume = Volume()
        self._namespace = config.namespace if config else ""
        self._order_keys = {
            name: label_reader(route.order.key)
            for name, route in (config.routes if config else {}).items()
            if route.order
        }

    def can_address(self, rows: list[Row]) -> bool:
        return bool(self._namespace) or all(row.namespace for row in rows)

    async def send(self, rows: list[Row], blocked: Collection[Route], began: float) -> Outcomes:
        """Of a route that is `blocked`, only the blocked row is sent."""
        outcomes = Outcomes()
        free: list[Row] = []
        for row in rows:
            must_wait = row.state == State.READY and (row.namespace, row.route) in blocked
            (outcomes.behind if must_wait else free).append(row)
        for number, wave in enumerate(self._waves(free)):
            outcomes.behind += [r for r in wave if (r.namespace, r.route) in outcomes.blocked]
            limit = LONGEST_TURN if number else STALE_AFTER
            if outcomes.fault is None and time.monotonic() - began < limit:
                wave = [r for r in wave if (r.namespace, r.route) not in outcomes.blocked]
                await self._send_wave(wave, outcomes)
        return outcomes

    def _waves(self, rows: list[Row]) -> list[list[Row]]:
        """The broker may refuse a message and take the next, so a key has one in flight."""
        if not self._order_keys:
            return [rows]
        waves: list[list[Row]] = [[]]
        seen: Counter[Hashable] = Counter()
        for row in rows:
            place = 0
            if (key := self._order_key(row)) is not None:
                place = seen[key]
                seen[key] += 1
            if place == len(waves):
                waves.append([])
            waves[place].append(row)
        return waves

    def _order_key(self, row: Row) -> Hashable:
        if row.route not in self._order_keys or row.namespace not in ("", self._namespace):
            return None
        delivery = row.delivery(self._names(row))
        message: Message = Message(delivery, Envelope.open(delivery))
        key = self._order_keys[row.route](message)
        return None if key is None else (row.route, key)

    async def _send_wave(self, rows: list[Row], outcomes: Outcomes) -> None:
        missing = await self._missing_queues(rows, outcomes)
        if outcomes.fault:
            return
        now_ms, send = stand_in.clock().unix_ms(), self._sender.send
        names = {
            namespace: Names(namespace or self._namespace)
            for namespace in {row.namespace for row in rows}
        }
        confirms = [
            None
            if missing and (row.namespace, row.route) in missing
            else send(*row.seal(names[row.namespace], now_ms, self._volume))
            for row in rows
        ]
        for row, confirm in zip(rows, confirms, strict=True):
            try:
                if confirm is None:
                    _failed(row, missing[row.namespace, row.route], outcomes)
                else:
                    await confirm
                    outcomes.published.append(row)
            except BrokerError as error:
                _failed(row, error, outcomes)

    async def _missing_queues(self, rows: list[Row], outcomes: Outcomes) -> dict[Route, Unroutable]:
        """The ladder takes a scheduled message for any route, so the route is looked up first."""
        missing = {}
        secondary = {(r.namespace, r.route): r for r in rows if r.pool != QueueRole.PRIMARY}
        for route, row in secondary.items():
            try:
                await self._sender.require(self._names(row).queue(row.route, QueueRole.SECONDARY))
            except Unroutable as error:
                missing[route] = error
            except BrokerError as error:
                outcomes.fault = error
                break
        return missing

    def _names(self, row: Row) -> Names:
        return Names(row.namespace or self._namespace)


def _failed(row: Row, error: BrokerError, outcomes: Outcomes) -> None:
    """Is the fault in this message, in its route, or in the broker?"""
    if isinstance(error, Rejected) and error.code != 403:
        outcomes.refused.append((row, error))
    elif not isinstance(error, Rejected | Unroutable | Nacked | OutcomeUnknown):
        outcomes.fault = error
    elif outcomes.blocked.setdefault((row.namespace, row.route), (row, error))[0] is not row:
        outcomes.behind.append(row)
