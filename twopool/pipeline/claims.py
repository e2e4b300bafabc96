"""The end of admission on a route that folds: which key each job claims a run of."""

import itertools
import logging
from collections import deque
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from twopool.bodies.decode import decode_bytes, decode_json
from twopool.clock import Clock
from twopool.config import Kind
from twopool.executors.base import KEY_SLOTS, Executors, RunnerId
from twopool.fleet.store import Store
from twopool.headers import QueueRole
from twopool.log_limit import LogLimit
from twopool.message import Message, PoolContext
from twopool.pipeline.execute import Execution
from twopool.pipeline.job import Job, Run, Token
from twopool.pipeline.spec import PoolSpec
from twopool.policy.dedup import Claim, Stamp, micros
from twopool.policy.keys import key_includes_body, plain_key_reader, route_key_reader
from twopool.wire.tables import raw_text

log = logging.getLogger("twopool.worker")


class Claims:
    """Most keys are read here. One that needs the user's code is read by an executor, as a run.

    A validator is such code: a body that is not valid must not stand for a duplicate that is.
    """

    def __init__(
        self,
        spec: PoolSpec,
        executors: Executors,
        store: Store,
        clock: Clock,
        on_jobs: Callable[[list[Job]], None],
        on_failed: Callable[[list[Run]], None],
    ) -> None:
        route, handler = spec.route, spec.handler
        self._spec = spec
        self._store = store
        self._now = clock.monotonic
        self._on_jobs = on_jobs
        self._on_failed = on_failed
        self._read = route_key_reader(spec.config, spec.name)
        self._read_plain = (
            None if handler.has_key_function else plain_key_reader(spec.config, spec.name)
        )
        self._sources = route.dedup.key if route.dedup else ()
        self._context = PoolContext(decode=decode_bytes if handler.body == "bytes" else decode_json)
        self._needs_code = handler.has_key_function or handler.body == "typed"
        self._is_payload = route.kind is Kind.PAYLOAD
        self._prefix = f"{spec.scope}:{route.kind}:".encode()
        self._waiting: deque[Run] = deque()
        self._tokens = itertools.count()
        self._forgotten: list[int] = []
        self._warnings = LogLimit(log)
        runner = RunnerId(spec.name, spec.role, reads_keys=True)
        self.execution = Execution(executors, runner, KEY_SLOTS, route.timeout, clock)
        self.execution.on_runs_ended = self._ended
        self.execution.on_runs_returned = self._returned
        self.execution.on_change = self._start

    def add(self, jobs: list[Job]) -> None:
        ready, now = [], micros(self._now())  # not when it arrived: it may have waited until due
        read_plain, prefix = self._read_plain, self._prefix
        for job in jobs:
            is_plain = job.envelope is None and job.group is None
            if is_plain and read_plain and (key := read_plain(job.delivery)):
                job.claim = Claim(prefix + key, now)
                ready.append(job)
                continue
            job.claim = self._claim(job, now)
            message = job.message(self._context)
            if self._needs_code and self._needs_executor(message):
                job.token = Token(next(self._tokens), self._forgotten)
                self._waiting.append(run := Run([job]))
                run.is_isolated = job.role is QueueRole.SUSPECT
            else:
                self._set_key(job, self._read(message))
                ready.append(job)
        self._on_jobs(ready)
        self._start()

    def remove(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        removed = [run.jobs[0] for run in self._waiting if unwanted(run.jobs[0])]
        self._waiting = deque(run for run in self._waiting if not unwanted(run.jobs[0]))
        return removed

    def tick(self, now: float) -> None:
        self.execution.tick(now)
        self._start()
        if self._forgotten:
            self.execution.executor.forget(self._forgotten[:])
            self._forgotten.clear()

    def _needs_executor(self, message: Message[Any]) -> bool:
        is_as_valid = key_includes_body(self._spec.route.kind, self._sources, message.key)
        return self._spec.handler.has_key_function or not is_as_valid

    def _claim(self, job: Job, now: int) -> Claim:
        claim = Claim(b"", now)
        if job.envelope is None:
            return claim
        if self._is_payload:
            claim.hurried = job.delivery.redelivered  # the run that it would wait for is its own
        else:
            claim.stamp = Stamp.read(job.envelope.headers.stamp, self._store.clock)
            claim.patient = bool(job.envelope.headers.again)
        claim.hurried |= job.role is QueueRole.SUSPECT
        return claim

    def _set_key(self, job: Job, key: bytes | None) -> None:
        if key is not None and job.claim is not None:
            if job.group is not None:  # two customers may use one id
                key = sha256(raw_text(job.group) + key).digest()[:16]
            job.claim.key = self._prefix + key
        else:
            job.claim = None
            name = self._spec.name
            self._warnings.warning(f"route {name} cannot read the key of a message, so runs it")

    def _start(self) -> None:
        if self._waiting:
            count = min(self.execution.room(ahead=True), len(self._waiting))
            self.execution.start([self._waiting.popleft() for _ in range(count)])

    def _ended(self, runs: list[Run]) -> None:
        read = [run for run in runs if not run.failures]
        for run in read:
            self._set_key(run.jobs[0], run.report)
        self._on_failed([run for run in runs if run.failures])
        self._on_jobs([run.jobs[0] for run in read])
        self._start()

    def _returned(self, runs: list[Run]) -> None:
        self._waiting.extendleft(run.again() for run in reversed(runs))
        self._start()
