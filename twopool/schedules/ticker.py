"""Sending ticks. Every worker tries, and a record in the broker says which are sent."""

import asyncio
import logging
import math
import random
from collections import Counter

from twopool.broker.port import Sender
from twopool.clock import Clock
from twopool.config import Config
from twopool.errors import AccessRefused, BrokerError
from twopool.fleet.peers import Peers
from twopool.fleet.records import Records
from twopool.fleet.trouble import PAUSE, Trouble
from twopool.log_limit import LogLimit
from twopool.schedules import progress, times
from twopool.schedules.progress import Progress
from twopool.schedules.tick import tick_message

log = logging.getLogger("twopool.worker")

NEWS = "ticks"
STANDBY_MS = (400, 800)  # for news that another worker has sent a tick
_PURPOSE = "send the ticks of schedules"


class Ticker:
    """A tick is recorded only once it is confirmed, so a crash may repeat one but misses none.

    The worker that sent a schedule's last tick goes first, and the rest seldom need a turn.
    """

    def __init__(
        self,
        config: Config,
        records: Records,
        sender: Sender,
        peers: Peers,
        clock: Clock,
        trouble: Trouble,
    ) -> None:
        self.sent: Counter[str] = Counter(dict.fromkeys(config.schedules, 0))
        self._config = config
        self._records = records
        self._sender = sender
        self._peers = peers
        self._clock = clock
        self._trouble = trouble
        self._started = clock.unix_ms()
        self._next = dict.fromkeys(config.schedules, 0)
        self._standby_ms = dict.fromkeys(config.schedules, 0)
        self._unrecorded: set[tuple[str, int]] = set()  # confirmed, in a turn that then failed
        self._errors = LogLimit(log)
        peers.on(NEWS, self._heard)

    async def run(self, longest_sleep: float = math.inf) -> None:
        """It wakes that often, in case the wall clock was set."""
        while self._next:
            now = self._clock.unix_ms()
            wakes = {name: tick + self._standby_ms[name] for name, tick in self._next.items()}
            if due := [name for name, wake in wakes.items() if wake <= now]:
                await self._try(due)
            else:
                await asyncio.sleep(min((min(wakes.values()) - now) / 1000, longest_sleep))

    async def _try(self, due: list[str]) -> None:
        try:
            await self._take_turn(due)
        except BrokerError as fault:
            await asyncio.sleep(self._trouble.handle(_PURPOSE, fault))
        else:
            self._trouble.is_over(_PURPOSE)

    async def _take_turn(self, due: list[str]) -> None:
        async with self._records.turn() as turn:
            known, now = progress.merged(turn.records.values()), self._clock.unix_ms()
            steps = {name: self._step(name, known.get(name), now) for name in due}
            sending = (self._send(name, ticks) for name, (ticks, _) in steps.items())
            done = {name: steps[name] for name in await asyncio.gather(*sending) if name}
            if changed := {
                name: reached
                for name, (ticks, reached) in done.items()
                if ticks or name not in known or known[name].next != reached.next
            }:
                await turn.add(known | changed)
                for number in turn.records:
                    turn.remove(number)
        self._unrecorded = {each for each in self._unrecorded if each[0] not in done}
        for name, (ticks, reached) in done.items():
            is_first = bool(ticks) or not self._next[name]
            self._standby_ms[name] = 0 if is_first else random.randint(*STANDBY_MS)
            self._next[name] = reached.next
        if news := {name: ticks for name, (ticks, _) in done.items() if ticks}:
            self._peers.send(NEWS, news)

    def _step(self, name: str, known: Progress | None, now: int) -> tuple[list[int], Progress]:
        """What this worker has seen sent is not sent again, even if the record was purged."""
        ticks, reached = progress.advance(self._config.schedules[name], known, self._started, now)
        return [tick for tick in ticks if tick >= self._next[name]], reached

    async def _send(self, name: str, ticks: list[int]) -> str | None:
        """Its name, if all were confirmed. A route that takes no messages holds up no other."""
        try:
            for tick in ticks:
                if (name, tick) not in self._unrecorded:
                    await self._sender.send(*tick_message(self._config, name, tick))
                    self._unrecorded.add((name, tick))
                    self.sent[name] += 1
        except AccessRefused:
            raise
        except BrokerError as fault:
            self._errors.warning(f"cannot send a tick of schedule {name}: {fault}")
            self._standby_ms[name] = self._clock.unix_ms() - self._next[name] + PAUSE * 1000
            return None
        return name

    def _heard(self, _: str, sent: dict[str, list[int]]) -> None:
        for name, ticks in sent.items():
            while name in self._next and self._next[name] in ticks:
                self._next[name] = times.next_after(self._config.schedules[name], self._next[name])
                self._standby_ms[name] = random.randint(*STANDBY_MS)
