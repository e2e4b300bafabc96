"""Accounts for every message that the broker confirmed: handled, parked or still waiting."""

import json
import re
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from tests.support.runs import most_overlapping

# A body may begin with packed properties, so the id is searched for.
ID = re.compile(rb'\{"id": (\d+)')


class Entry(NamedTuple):
    """A line of the workers' journal."""

    event: str
    id: int
    key: str | None
    attempt: int
    pool: str
    began: float
    at: float
    group: str | None
    pid: int
    worker: int  # the id of its main process


class Sent(NamedTuple):
    key: str | None
    at: float
    order: object


def in_order(sent, done):
    """After a crash a key may go back, and go on in order from there."""
    numbers = {id: number for number, id in enumerate(sent)}
    steps = [-1, *(numbers[id] for id in done)]
    return steps[-1] == len(sent) - 1 and all(b <= a + 1 for a, b in pairwise(steps))


def most_at_once(successes):
    return most_overlapping((run.began, run.at) for run in successes)


class Ledger:
    def __init__(self, journal):
        self.sent = {}
        self.parked = {}
        self.waiting = {}
        self._journal = journal
        self._partial = b""
        self._runs = defaultdict(list)
        self._successes = Counter()
        self._done = []
        self._latest_success = defaultdict(float)  # by key

    def runs(self, id):
        self._catch_up()
        return list(self._runs.get(id, ()))

    def done(self):
        """Every success, in the order of the journal."""
        self._catch_up()
        return list(self._done)

    def out_of_order(self):
        """The `order` keys that skipped ahead, or whose last success is not their last message."""
        sent, done = defaultdict(list), defaultdict(list)
        for id, each in self.sent.items():
            if each.order is not None and id not in self.parked:
                sent[each.order].append(id)
        for run in self.done():
            if run.id in self.sent and run.id in sent.get(order := self.sent[run.id].order, ()):
                done[order].append(run.id)
        return {order: done[order] for order, ids in sent.items() if not in_order(ids, done[order])}

    def attempts(self, id):
        return [run.attempt for run in self.runs(id)]

    def successes(self, id):
        self._catch_up()
        return self._successes[id]

    def started(self, ids):
        self._catch_up()
        return all(id in self._runs for id in ids)

    def handled(self, ids):
        self._catch_up()
        return all(map(self._is_handled, ids))

    @property
    def duplicates(self):
        self._catch_up()
        return self._successes.total() - len(self._successes)

    def found(self, raws, *, parked):
        for raw in raws:
            (self.parked if parked else self.waiting)[int(ID.search(raw.body)[1])] = raw

    def gap(self):
        self._catch_up()
        absent = self.sent.keys() - self._successes.keys() - self.parked.keys()
        return sorted(id for id in absent - self.waiting.keys() if not self._is_handled(id))

    def _is_handled(self, id):
        """A reference is also covered by a success for its key that began after it was sent."""
        key, at, _ = self.sent[id]
        return id in self._successes or (key is not None and self._latest_success[key] > at)

    def _catch_up(self):
        *lines, self._partial = (self._partial + self._journal.read()).split(b"\n")
        for line in lines:
            entry = Entry(**json.loads(line))
            if entry.event == "run":
                self._runs[entry.id].append(entry)
            else:
                self._successes[entry.id] += 1
                self._done.append(entry)
                self._latest_success[entry.key] = max(self._latest_success[entry.key], entry.began)
