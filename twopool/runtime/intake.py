"""From deliveries to jobs in line. What may not run here and now is sent on."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from twopool.bodies.decode import Decoder
from twopool.broker.port import Subscription
from twopool.config import Kind
from twopool.envelope import Envelope, is_plain
from twopool.headers import QueueRole
from twopool.message import Message
from twopool.policy import dedup, ladder
from twopool.policy.admission import admit, with_absolute_times
from twopool.policy.dedup import Claim, Stamp
from twopool.policy.keys import key_reader
from twopool.policy.moves import Move, Outcome
from twopool.runtime.job import Job
from twopool.runtime.line import Line
from twopool.runtime.settle import Settler
from twopool.runtime.site import Site
from twopool.runtime.turn import Turn
from twopool.wire.frames import Delivery

log = logging.getLogger("twopool.worker")

LONGEST_PAUSE = 1.0
_TURN_MS = 2000  # how long a suspect waits in the ladder while another route tries one
_BETWEEN_CHECKS = 16  # jobs admitted between two looks at the clock


class Intake:
    def __init__(
        self, site: Site, line: Line, settler: Settler, turn: Turn, decode: Decoder
    ) -> None:
        self.paused: dict[Job, asyncio.TimerHandle] = {}
        self._loop = asyncio.get_running_loop()
        self._site = site
        self._clock = site.shared.clock
        self._line = line
        self._settler = settler
        self._turn = turn
        self._decode = decode
        self._inbox: deque[Job] = deque()
        self._draining = False
        self._primary_queue = site.shared.names.queue(site.name, QueueRole.PRIMARY)
        self._warned = False
        route = site.route
        self._read_key = None
        if dedup.folds(route):
            sources = route.dedup.key if route.dedup else ()
            home = (site.shared.names.exchange, site.name)
            self._read_key = key_reader(route.kind, sources, site.handler.key, home=home)
        self._scope = f"twopool:{site.shared.scope}:{site.name}:{route.kind}:".encode()

    def receive(self, role: QueueRole, source: Subscription, deliveries: list[Delivery]) -> None:
        now = self._clock.monotonic()
        self._inbox.extend([Job(delivery, source, role, now) for delivery in deliveries])
        if not self._draining:
            self._drain()

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        removed = [job for job in (*self._inbox, *self.paused) if unwanted(job)]
        self._inbox = deque(job for job in self._inbox if not unwanted(job))
        for job in removed:
            self._open(job)  # its release may need a copy
            if timer := self.paused.pop(job, None):
                timer.cancel()
        return removed

    def _drain(self) -> None:
        inbox = self._inbox
        while inbox and not self._turn.is_spent(self._clock.monotonic()):
            for _ in range(min(len(inbox), _BETWEEN_CHECKS)):
                job = inbox.popleft()
                if job.role is QueueRole.PRIMARY and is_plain(job.delivery):
                    self._accept(job)
                else:
                    self._examine(job, first_look=True)
        self._draining = bool(inbox)
        if inbox:
            self._turn.then(self._drain)
        self._line.on_ready()

    def _open(self, job: Job) -> Envelope:
        if job.envelope is None:
            demotable = job.role is QueueRole.SECONDARY
            envelope = Envelope.open(job.delivery, self._primary_queue if demotable else None)
            demote_after = self._site.shared.upkeep.demote_after[self._site.name]
            envelope.headers = with_absolute_times(envelope, self._clock.unix_ms(), demote_after)
            job.envelope = envelope
        return job.envelope

    def _examine(self, job: Job, *, first_look: bool) -> None:
        envelope = self._open(job)
        verdict = admit(envelope, job.role, self._clock.unix_ms())
        if isinstance(verdict, Move):
            self._send_on(job, verdict, first_look)
        elif verdict.crashes and not self._site.shared.quarantine.enter(job):
            self._settler.move(job, Move(Outcome.SUSPECTED, QueueRole.SECONDARY, verdict, _TURN_MS))
        else:
            envelope.headers = verdict
            if verdict.key is not None and self._read_key is None:
                self._warn_once("gets messages with a twopool-key, but does not fold")
            self._accept(job)

    def _send_on(self, job: Job, move: Move, first_look: bool) -> None:
        shared = self._site.shared
        if move.outcome is Outcome.SUSPECTED and not move.headers.crashes:
            shared.quarantine.stir()
        has_waited = (
            job.role is QueueRole.SECONDARY and job.delivery.exchange != shared.names.exchange
        )
        if move.delay_ms and has_waited and first_look:
            # Early: clocks differ, or a level is missing. Going straight back could be a hot loop.
            if move.delay_ms > ladder.TICK_MS:
                shared.upkeep.request(self._site.name)
            seconds = min(move.delay_ms / 1000, LONGEST_PAUSE) + 0.002
            self.paused[job] = self._loop.call_later(seconds, self._look_again, job)
        else:
            self._settler.move(job, move)

    def _look_again(self, job: Job) -> None:
        del self.paused[job]
        self._examine(job, first_look=False)
        self._line.on_ready()

    def _accept(self, job: Job) -> None:
        if self._read_key is not None:
            site, envelope = self._site, job.envelope
            message: Message[Any]
            message = Message(job.delivery, envelope, site.pool, site.shared.state, self._decode)
            if (key := self._read_key(message)) is not None:
                job.claim = self._claim(job, self._scope + key)
            elif message.failure is None:
                self._warn_once("cannot read the key of a message: such messages run unfolded")
        self._line.add(job)

    def _claim(self, job: Job, key: bytes) -> Claim:
        # Now, and not when it arrived: it may have paused since, until it was due.
        claim = Claim(key, dedup.micros(self._clock.monotonic()))
        if job.envelope is None:
            return claim
        if self._site.route.kind is Kind.PAYLOAD:
            claim.hurried = job.delivery.redelivered  # the run that it would wait for is its own
        else:
            claim.stamp = Stamp.read(job.headers.stamp, self._site.shared.store.clock)
            claim.patient = bool(job.headers.again)
        claim.hurried |= job.role is QueueRole.SUSPECT
        return claim

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("route %s %s", self._site.name, text)
