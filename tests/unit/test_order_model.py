"""The sequencer, against a model of a broker and of owners that crash at any step.

In the model a publish may land without its confirm, acks are lost from the end of each channel,
and overflow queues and the ladder give their messages in any order. Acks and records may stall for
long, so that one crash finds what another has left behind.
"""

import json
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tests.faults.ledger import in_order
from twopool.envelope import Envelope
from twopool.headers import Headers, QueueRole
from twopool.pipeline.job import Job
from twopool.pipeline.order.journal import Entry, replay
from twopool.pipeline.schedule.order import Sequencer
from twopool.policy.moves import Move, Outcome
from twopool.wire.properties import Properties

KEYS, MESSAGES = "abc", 8


class Model:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.queues = defaultdict(list)  # by "primary", "ladder", or an overflow queue's number
        self.journal, self.done, self.terms = [], defaultdict(list), 0
        names = self.chance.sample(list(KEYS) * MESSAGES, len(KEYS) * MESSAGES)
        for index, name in enumerate(names):
            self.put("primary", name, names[:index].count(name), Headers())
        self.crash()

    def put(self, queue, name, number, headers):
        stored = SimpleNamespace(queue=queue, name=name, number=number, headers=headers)
        self.queues[queue].append(SimpleNamespace(**vars(stored), body=b"", is_held=False))

    def crash(self):
        for queue in self.queues.values():
            for stored in queue:
                stored.is_held = False
        state = replay([Entry(*json.loads(each)) for each in self.journal])
        self.terms += 1
        self.sequencer = Sequencer(state.generation, self.terms, state.keys)
        self.running, self.copies, self.acks = [], [], defaultdict(list)
        self.record, self.number = None, 0
        self.journal.append(json.dumps([self.terms, 0, True, state.generation, state.keys]))

    def collect(self):
        sequencer = self.sequencer
        self.running += sequencer.ready
        self.copies += [[job, move, False] for job, move in sequencer.copies]
        self.ack(sequencer.settled)
        sequencer.ready, sequencer.copies, sequencer.settled = [], [], []

    def ack(self, jobs):
        for job in jobs:
            self.acks[job.delivery.queue].append(job.delivery)

    def pick(self, items):
        return items.pop(self.chance.randrange(len(items))) if items else None

    def deliver(self):
        name = self.chance.choice(["primary", "ladder", 0, 1])
        if ready := [stored for stored in self.queues[name] if not stored.is_held]:
            stored = ready[0] if name == "primary" else self.pick(ready)
            stored.is_held = True
            job = Job(
                stored, None, QueueRole.SECONDARY if name == "ladder" else QueueRole.PRIMARY, 0
            )
            job.envelope = Envelope(Properties(), b"", stored.headers)
            job.overflow = name if name in (0, 1) else None
            self.sequencer.add([job], [stored.name])

    def succeed(self):
        if job := self.pick(self.running):
            self.done[job.delivery.name].append(job.delivery.number)
            self.ack(self.sequencer.finish([job]))

    def fail(self):
        if job := self.pick(self.running):
            self.retry(job)

    def retry(self, job):
        move = Move(Outcome.RETRIED, QueueRole.SECONDARY, job.headers, 1000)
        self.copies.append([job, self.sequencer.carry(job, move), False])

    def give_back(self):
        if (job := self.pick(self.running)) and not self.sequencer.give_back(job, 1):
            self.retry(job)

    def store(self):
        if key := self.pick(list(self.sequencer.followed)):
            self.sequencer.store(key, self.chance.randrange(2))

    def pass_over(self):
        self.sequencer.pass_over(self.sequencer.stuck(self.chance.randrange(2))[:2])

    def publish(self):
        if copy := self.pick(self.copies):
            job, move, has_landed = copy
            if has_landed and self.chance.random() < 0.9:
                self.ack(self.sequencer.finish([job]))
            else:  # for the first time, or again after a lost confirm
                queue = "ladder" if move.overflow is None else move.overflow
                self.put(queue, job.delivery.name, job.delivery.number, move.headers)
                self.copies.append([job, move, True])

    def write(self):
        if self.record == "landed":
            self.record = None
            self.sequencer.confirm_record()
        elif self.record is not None:
            self.journal.append(self.record)
            self.record = "landed"
        elif (changes := self.sequencer.take_record()) is not None:
            self.number += 1
            entry = [self.terms, self.number, False, self.sequencer.generation, changes]
            self.record = json.dumps(entry)

    def apply_ack(self):
        if acks := self.pick([each for each in self.acks.values() if each]):
            stored = acks.pop(0)
            self.queues[stored.queue] = [s for s in self.queues[stored.queue] if s is not stored]

    def play(self):
        progress = [self.deliver, self.succeed, self.publish, self.write, self.apply_ack]
        trouble = [self.fail, self.give_back, self.store, self.pass_over]
        steps = [*progress, *trouble, self.crash]
        weights = [self.chance.uniform(2, 20) for _ in steps[:-1]] + [self.chance.uniform(0.2, 2)]
        weights[0] *= 3
        for _ in range(10):
            stalls = {self.apply_ack: 0.6, self.write: 0.3, self.fail: 0.6, self.crash: 0.5}
            stalled = [step for step, odds in stalls.items() if self.chance.random() < odds]
            for step in self.chance.choices(steps, weights, k=100):
                if step not in stalled:
                    step()
                self.collect()
                assert len({job.delivery.name for job in self.running}) == len(self.running)
        for _ in range(20_000):
            if not any(self.queues.values()):
                break
            self.chance.choice(progress)()
            self.collect()
        assert not any(self.queues.values()), "stranded"
        for name in KEYS:
            assert in_order(range(MESSAGES), self.done[name]), f"out of order: {self.done[name]}"


def explore(seeds):
    for seed in range(seeds):
        Model(seed).play()


def test_a_key_never_skips_ahead_and_ends_with_its_last_message():
    explore(1000)


def ack_before_the_record(patch):
    take = Sequencer.take_record

    def broken(self):
        self.settled += self._deferred
        self._deferred = []
        return take(self)

    patch(Sequencer, "take_record", broken)


def run_leftover_copies(patch):
    patch(Sequencer, "generation", property(lambda _: str(random.random()), lambda *_: None), False)


def go_back_before_the_record(patch):
    patch(Sequencer, "_may_go_back_after", lambda *_: False)


@pytest.mark.parametrize(
    "break_a_rule", [ack_before_the_record, run_leftover_copies, go_back_before_the_record]
)
def test_the_model_notices_a_broken_rule(break_a_rule, monkeypatch):
    break_a_rule(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=r"out of order|stranded"):
        explore(1000)
