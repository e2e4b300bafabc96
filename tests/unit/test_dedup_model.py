"""The rules for references, against a model of a broker, workers and the data that they copy.

A run reads its key's version as it begins and writes it as it ends, which is the worst order.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole
from twopool.policy import dedup, moves
from twopool.policy.admission import admit
from twopool.policy.dedup import Claim, Covered, Record, Rules, Stamp, Ticket
from twopool.policy.moves import Move
from twopool.wire.properties import Properties

KEYS = st.sampled_from([b"a", b"a", b"a", b"b"])
POOLS = st.sampled_from([QueueRole.PRIMARY, QueueRole.SECONDARY])
SKEWS = st.sampled_from([0, 7, 10**6, 10**9])
PICKS = st.integers(0, 5)
LEASE = 10**6


@dataclass(eq=False)
class Copy:
    key: bytes
    pool: QueueRole
    headers: Headers
    returns: int = 0


@dataclass
class Store:
    clock: str
    skew: int
    records: dict = field(default_factory=lambda: defaultdict(Record))


@dataclass(eq=False)
class Job:
    copy: Copy
    worker: int
    claim: Claim
    ticket: Ticket | None = None
    read: int = 0

    @property
    def lane(self):
        return self.worker, self.copy.pool, self.copy.key


class Fleet(RuleBasedStateMachine):
    """Two workers that share a store, or one whose store dies with it. One step is 1 ms."""

    @initialize(shared=st.booleans(), window=st.sampled_from([0, 5]), skew=SKEWS)
    def start(self, shared, window, skew):
        self.now, self.shared, self.window = 1, shared, window
        self.store = Store("first", skew)
        self.skews = [0, 10**8]
        self.queued, self.waiting, self.running = [], [], []
        self.changes = defaultdict(list)  # when each key changes
        self.written = Counter()
        self.copies, self.outcomes = [], Counter()

    @rule(key=KEYS, pool=POOLS, worker=PICKS)
    def change_and_try_at_once(self, key, pool, worker):
        self.change(key, pool, delay=0)
        self.deliver(-1, worker)
        if self.waiting:
            self.begin(-1)

    @rule(key=KEYS, pool=POOLS, delay=st.sampled_from([0, 0, 6]))
    def change(self, key, pool, delay):
        self.now += 1
        self.changes[key].append(self.now + delay)
        self.send(key, pool, Headers(due=self.now + delay if delay else None))

    @precondition(lambda self: self.queued)
    @rule(pick=PICKS, worker=PICKS)
    def deliver(self, pick, worker):
        self.now += 1
        copy, worker = self.queued.pop(pick % len(self.queued)), worker % 2 if self.shared else 0
        envelope = Envelope(Properties(), b"", copy.headers, returns=copy.returns)
        headers = admit(envelope, copy.pool, self.now)
        if isinstance(headers, Move):
            self.move(copy, headers)
            return
        stamp = Stamp.read(headers.stamp, self.store.clock)
        claim = Claim(copy.key, self.now + self.skews[worker], stamp, patient=bool(headers.again))
        self.line_up(Job(copy, worker, claim))

    @precondition(lambda self: self.waiting)
    @rule(pick=PICKS)
    def begin(self, pick):
        self.now += 1
        job = self.waiting.pop(pick % len(self.waiting))
        claim, now = job.claim, self.now + self.store.skew
        claim.behind = any(other.lane == job.lane for other in self.running)
        age = self.now + self.skews[job.worker] - claim.arrived
        stamp = claim.stamp_on(self.store.clock) or now - age
        verdict = self.store.records[claim.key].begin(claim, stamp, self.rules_of(job), now)
        if isinstance(verdict, Ticket):
            job.ticket, job.read = verdict, self.version(claim.key)
            self.running.append(job)
        elif isinstance(verdict, Covered):
            self.outcomes[job.copy] += 1
        else:
            self.line_up(job)

    @precondition(lambda self: self.running)
    @rule(pick=PICKS, succeeds=st.booleans(), writes=st.booleans())
    def end(self, pick, succeeds, writes):
        self.now += 1
        job = self.running.pop(pick % len(self.running))
        copy, rules, now = job.copy, self.rules_of(job), self.now + self.store.skew
        if succeeds or writes:
            self.written[copy.key] = job.read
        overtaken = self.store.records[copy.key].finish(job.ticket, succeeds, rules, now)
        if not succeeds:
            headers = copy.headers.replace(stamp=str(Stamp(self.store.clock, now)), again=None)
            self.move(copy, moves.schedule(headers, self.now))
        elif not dedup.must_run_again(overtaken, rules):
            self.outcomes[copy] += 1
        elif overtaken is None and copy.headers.again:
            self.move(copy, moves.rerun_later(copy.headers, self.now))
        else:
            self.move(copy, moves.rerun(copy.headers, copy.pool))

    @precondition(lambda self: self.running)
    @rule(worker=PICKS, writes=st.booleans(), skew=SKEWS)
    def crash(self, worker, writes, skew):
        self.now += 1
        worker = worker % 2 if self.shared else 0
        for jobs in (self.waiting, self.running):
            for job in [job for job in jobs if job.worker == worker]:
                jobs.remove(job)
                if job.ticket and writes:
                    self.written[job.copy.key] = job.read
                job.copy.returns = 1
                self.queued.append(job.copy)
        self.skews[worker] = skew
        if not self.shared:
            self.store = Store(f"store-{self.now}", skew)

    @precondition(lambda self: self.running)
    @rule(key=KEYS)
    def forget(self, key):
        self.store.records.pop(key, None)

    def teardown(self):
        if not hasattr(self, "now"):
            return
        for _ in range(1000):
            if self.running:
                self.end(-1, succeeds=True, writes=True)
                continue
            self.now += LEASE
            if self.queued:
                self.deliver(0, 0)
            elif self.waiting:
                self.begin(0)
            else:
                break
        assert self.outcomes == Counter(self.copies), "not exactly one outcome each"
        assert self.written == Counter({k: self.version(k) for k in self.changes}), "stale"

    def version(self, key):
        return sum(at <= self.now for at in self.changes[key])

    def rules_of(self, job):
        return Rules(False, job.copy.pool is QueueRole.SECONDARY, self.window, LEASE)

    def send(self, key, pool, headers):
        self.copies.append(Copy(key, pool, headers))
        self.queued.append(self.copies[-1])

    def move(self, copy, move):
        self.send(copy.key, move.role, move.headers)
        self.outcomes[copy] += 1

    def line_up(self, job):
        survivor = next((other for other in self.waiting if other.lane == job.lane), None)
        if survivor is None:
            self.waiting.append(job)
            return
        if survivor.claim.absorb(job.claim):
            survivor.copy, job.copy = job.copy, survivor.copy
        self.outcomes[job.copy] += 1


def explore(examples, **more):
    chosen = settings(max_examples=examples, stateful_step_count=25, **more)
    run_state_machine_as_test(Fleet, settings=chosen)


def test_every_copy_has_one_outcome_and_the_last_write_is_the_newest():
    explore(1000)


def test_a_store_that_forgets_every_run_causes_ever_fewer_reruns():
    headers, waits = moves.rerun(Headers(), QueueRole.PRIMARY).headers, []
    for _ in range(15):
        _, _, headers, delay_ms, _ = moves.rerun_later(headers, now_ms=5)
        waits.append(delay_ms / 1000)
    assert waits == [2**n for n in range(13)] + [4096] * 2


def cover_by_end_time(patch):
    finish = Record.finish

    def broken(self, ticket, succeeded, rules, now):
        self.covers = now if succeeded else self.covers
        return finish(self, ticket, succeeded, rules, now)

    patch(Record, "finish", broken)


def never_run_again(patch):
    patch(dedup, "must_run_again", lambda *_: False)


def trust_a_store_that_forgot(patch):
    patch(dedup, "must_run_again", lambda overtaken, rules: bool(overtaken))


def keep_the_earlier_stamp(patch):
    patch(Claim, "absorb", lambda *_: False)


@pytest.mark.parametrize(
    "break_a_rule",
    [
        cover_by_end_time,
        never_run_again,
        trust_a_store_that_forgot,
        keep_the_earlier_stamp,
    ],
)
def test_the_model_notices_a_broken_rule(break_a_rule, monkeypatch):
    break_a_rule(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="stale"):
        explore(3000, phases=[Phase.generate], report_multiple_bugs=False)
