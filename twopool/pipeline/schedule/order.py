"""Order per key: which job of each key may run, and what must be recorded before an ack.

A failed message waits in the ladder, and its followers, numbered, in overflow queues. A journal
says which retry and which followers each key waits for, and is the truth: a copy is published,
then recorded, and only then is its original acknowledged. So a copy that the journal does not name
is left over from a crash, and its original runs instead.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from twopool.headers import Headers, QueueRole
from twopool.pipeline.job import Job
from twopool.pipeline.schedule.sequence import Retry, Segment, Sequence, Storing
from twopool.policy.moves import Move, Outcome
from twopool.topology.names import OVERFLOW_QUEUES

MOST_RECORDED = 200_000  # keys; past this, new keys wait in the primary queue


class Sequencer:
    """The keys of one owner's term. The caller empties `ready`, `copies` and `settled`.

    `generation` names a journal that has never given up on a copy. An unknown copy of another
    generation may be the only one, so it joins its key and runs.
    """

    def __init__(self, generation: str, term: int, records: Mapping[str, Any]) -> None:
        self.ready: list[Job] = []  # for the pools
        self.copies: list[tuple[Job, Move]] = []  # to publish
        self.settled: list[Job] = []  # to acknowledge
        self.generation = generation
        self.keys = {name: Sequence.from_record(name, each) for name, each in records.items()}
        self.recorded = dict(records)  # as of the last record that was taken
        self.followed: dict[Sequence, None] = {}  # with jobs `waiting`
        self.waiting = 0  # how many such jobs
        self.needy: list[dict[Sequence, None]] = [{} for _ in range(OVERFLOW_QUEUES)]
        self.loaded: list[dict[Job, tuple[Segment, int]]] = [{} for _ in range(OVERFLOW_QUEUES)]
        self.stored = [0] * OVERFLOW_QUEUES
        self.strangers = [0] * OVERFLOW_QUEUES  # deliveries so far that no record names
        self.held_groups: dict[str | None, dict[Sequence, None]] = {}
        self.now_ms = 0
        self._ids = (f"{term:x}.{number:x}" for number in itertools.count())
        self._retries = {key.retry.position: key for key in self.keys.values() if key.retry}
        self._segments = {s.id: s for key in self.keys.values() for s in key.segments}
        self._own_segments: set[Segment] = set()
        self._storing: dict[Job, Storing] = {}
        self._changed: dict[Sequence, None] = {}
        self._deferred: list[Job] = []  # until the next record is confirmed
        self._writing: tuple[list[Sequence], list[Job]] | None = None
        self._confirmed = 0  # records
        self._over_limit: dict[Sequence, None] = {}
        for segment in self._segments.values():
            self.stored[segment.queue] += segment.end - segment.next
        for key in list(self.keys.values()):
            self._advance(key)

    @property
    def is_recorded(self) -> bool:
        return not (self._changed or self._writing or self._storing)

    def add(self, jobs: list[Job], names: Iterable[str]) -> None:
        keys = self.keys
        for job, name in zip(jobs, names, strict=True):
            if job.envelope is not None and self._is_placed(job, job.envelope.headers.position):
                continue
            if job.overflow is not None:
                self.strangers[job.overflow % OVERFLOW_QUEUES] += 1
            if (key := keys.get(name)) is None:
                keys[name] = key = Sequence(name, job.group)
                if len(self.recorded) < MOST_RECORDED:
                    key.current, job.sequence = job, key
                    self.ready.append(job)
                    continue
                self._over_limit[key] = None
            key.waiting.append(job)
            self.followed[key] = None
            self.waiting += 1

    def carry(self, job: Job, move: Move) -> Move:
        """The move to make of a key's current job. One that it comes back from blocks the key."""
        key = self._key_of(job)
        if key is None or move.role not in (QueueRole.SECONDARY, QueueRole.SUSPECT):
            return move._replace(headers=move.headers.replace(position=None))
        if key.next_retry is None:  # or else this move is being tried again
            key.next_retry = Retry(
                f"{self.generation}.{next(self._ids)}", self.now_ms + move.delay_ms
            )
            self._retries[key.next_retry.position] = key
        return move._replace(headers=move.headers.replace(position=key.next_retry.position))

    def finish(self, jobs: list[Job]) -> list[Job]:
        """Each has succeeded, or has a confirmed copy. Returns those to acknowledge at once."""
        at_once = []
        for job in jobs:
            if job.sequence is None:
                if not self._confirm_stored(job):
                    at_once.append(job)
            elif (key := self._key_of(job)) is not None:
                key.current = job.sequence = None
                if key.retry or key.next_retry or key.current_segment:
                    self._finish_recorded(key, job)
                else:
                    at_once.append(job)
                self._advance(key)
        return at_once

    def give_back(self, job: Job, queue: int, *, holds_group: bool = False) -> bool:
        """A current job leaves its pool unrun. False for a retry, which needs a copy instead."""
        if (key := self._key_of(job)) is None:
            return True
        if key.retry is not None:
            return False
        if key.is_unstored:
            self.store(key, queue)
        elif key.current_segment and not holds_group:
            self.pass_over([job])
        if holds_group:
            self.held_groups.setdefault(key.group, {})
        key.current = key.current_segment = job.sequence = None
        self._advance(key)
        return True

    def resume_group(self, group: str | None) -> None:
        for key in self.held_groups.pop(group, ()):
            self._advance(key)

    def store(self, key: Sequence, queue: int) -> None:
        """Copy its waiting jobs to an overflow queue. A running one goes too, to stay first."""
        jobs = list(key.waiting)
        self.waiting -= len(jobs)
        key.waiting.clear()
        self.followed.pop(key, None)
        segment = self._segment_for(key, queue)
        if key.current is not None and key.is_unstored:
            jobs.insert(0, key.current.twin())
            key.current_segment = segment
        for number, job in enumerate(jobs, segment.reserved):
            pool = None if job.role is QueueRole.PRIMARY else QueueRole.SECONDARY.value
            headers = job.headers.replace(position=f"{segment.id}/{number}", pool=pool)
            self.copies.append((job, _to_overflow(headers, queue)))
        segment.reserved += len(jobs)
        self.stored[queue] += len(jobs)
        storing = Storing(segment, segment.reserved, jobs, len(jobs))
        self._storing |= dict.fromkeys(jobs, storing)
        key.storing += (storing,)

    def pass_over(self, jobs: list[Job]) -> None:
        """Move loaded followers to the back of their queue."""
        for job in jobs:
            if job.overflow is not None and job in self.loaded[job.overflow]:
                segment, number = self.loaded[job.overflow].pop(job)
                del segment.loaded[number]
                segment.lowest_passed = min(segment.lowest_passed, number)
                self.copies.append((job, _to_overflow(job.headers, job.overflow)))

    def stuck(self, queue: int) -> list[Job]:
        """The loaded followers that cannot run until something else happens."""
        return [
            job
            for job, (segment, _) in self.loaded[queue].items()
            if segment.key.current is None or segment.key.retry is not None
        ]

    def unload(self, queue: int) -> None:
        """Its subscription is closing. None of its jobs is in a pool."""
        for segment, _ in self.loaded[queue].values():
            segment.loaded.clear()
        self.loaded[queue].clear()

    def give_up(self, key: Sequence, generation: str) -> None:
        """What it waits for is gone, as after a purge. Should that come after all, it runs."""
        self.generation = generation
        if key.retry is not None:
            self._retries.pop(key.retry.position, None)
            key.retry = None
        elif key.segments:
            segment = key.segments[0]
            seen = [n for n in (*segment.loaded, segment.lowest_passed) if n > segment.next]
            skipped = int(min([*seen, segment.end])) - segment.next
            self.stored[segment.queue] -= skipped
            segment.next += skipped
            self.needy[segment.queue].pop(key, None)
        self._change(key)
        self._advance(key)

    def take_record(self) -> dict[str, Any] | None:
        """The keys that have changed, unless a record is being written."""
        if self._writing or not self._changed:
            return None
        self._writing = (list(self._changed), self._deferred)
        changes = {key.name: key.record() for key in self._changed}
        self._changed, self._deferred = {}, []
        for name, record in changes.items():
            if record is None:
                self.recorded.pop(name, None)
            else:
                self.recorded[name] = record
        return changes

    def confirm_record(self) -> None:
        assert self._writing is not None
        (keys, jobs), self._writing = self._writing, None
        self._confirmed += 1
        self.settled += jobs
        if len(self.recorded) < MOST_RECORDED:
            keys += self._over_limit
            self._over_limit = {}
        for key in keys:
            if self.keys.get(key.name) is key:
                self._advance(key)

    def _key_of(self, job: Job) -> Sequence | None:
        key = job.sequence
        return key if key and key.current is job and self.keys.get(key.name) is key else None

    def _is_placed(self, job: Job, position: str | None) -> bool:
        """Whether it is a copy of ours: one that a key waits for, or one to drop."""
        if position is None:
            return False
        if key := self._retries.pop(position, None):
            key.arrived_retry = job
            self._advance(key)
            return True
        id, _, text = position.partition("/")
        segment, number = self._segments.get(id), int(text) if text.isdecimal() else -1
        if segment and segment.next <= number < segment.reserved and job.overflow == segment.queue:
            if segment.loaded.setdefault(number, job) is job:
                self.loaded[segment.queue][job] = (segment, number)
                self._advance(segment.key)
                return True
        elif position.partition(".")[0] != self.generation:
            return False
        if job.overflow is not None:
            self.strangers[job.overflow % OVERFLOW_QUEUES] += 1
        self._defer(job)
        return True

    def _finish_recorded(self, key: Sequence, job: Job) -> None:
        if (segment := key.current_segment) is None:
            self._deferred.append(job)
        else:
            if (copy := segment.loaded.pop(segment.next, None)) is not None:
                del self.loaded[segment.queue][copy]
                self._deferred.append(copy)
            segment.next += 1
            self.stored[segment.queue] -= 1
        if key.next_retry and not key.retry:
            key.since_ms = self.now_ms
        self._change(key)
        # After a retry, a crash in the key's next run would count against this one.
        if key.retry or key.next_retry or (segment and self._may_go_back_after(segment)):
            key.held_until = key.changed_in
        key.retry, key.next_retry, key.current_segment = key.next_retry, None, None

    def _may_go_back_after(self, segment: Segment) -> bool:
        """An earlier term's followers may come again next, if their acks were lost.

        Once one of those has run, a crash that led back into `segment` would skip ahead.
        """
        return segment.next >= segment.reserved and segment not in self._own_segments

    def _confirm_stored(self, job: Job) -> bool:
        if (storing := self._storing.pop(job, None)) is None:
            return False
        storing.unconfirmed -= 1
        key = storing.segment.key
        while key.storing and not (first := key.storing[0]).unconfirmed:
            key.storing = key.storing[1:]
            first.segment.end = first.end
            self._deferred += first.originals
            self._change(key)
            self._advance(key)
        return True

    def _advance(self, key: Sequence) -> None:
        if key.current is not None or key.held_until > self._confirmed:
            return
        if key.retry is not None:
            job, key.arrived_retry = key.arrived_retry, None
        elif key.segments and self._has_stored(key):
            job = self._next_stored(key)
        elif key.storing or key.changed_in > self._confirmed or key in self._over_limit:
            job = None  # after a crash, what it has left behind would run again, and last
        elif key.waiting:
            job = key.waiting.popleft()
            self.waiting -= 1
            if not key.waiting:
                del self.followed[key]
        else:
            del self.keys[key.name]
            return
        if job is not None:
            key.current, job.sequence = job, key
            self.ready.append(job)

    def _has_stored(self, key: Sequence) -> bool:
        while key.segments and (first := key.segments[0]).next >= first.reserved:
            key.segments = key.segments[1:]
            del self._segments[first.id]
            self._own_segments.discard(first)
        return bool(key.segments)

    def _next_stored(self, key: Sequence) -> Job | None:
        segment = key.segments[0]
        needy = self.needy[segment.queue]
        if key.group in self.held_groups:
            needy.pop(key, None)
            self.held_groups[key.group][key] = None
        elif segment.next >= segment.end:
            return None
        elif segment.next in segment.loaded:
            needy.pop(key, None)
            key.current_segment = segment
            return segment.loaded[segment.next]
        elif key not in needy:
            needy[key] = None
            segment.lowest_passed = segment.reserved
        return None

    def _segment_for(self, key: Sequence, queue: int) -> Segment:
        """An earlier term may have sent numbers that it never recorded, so its own end there."""
        last = key.segments[-1] if key.segments else None
        if last is not None and last.queue == queue and last in self._own_segments:
            return last
        segment = Segment(f"{self.generation}.{next(self._ids)}", key, queue)
        key.segments += (segment,)
        self._segments[segment.id] = segment
        self._own_segments.add(segment)
        return segment

    def _change(self, key: Sequence) -> None:
        key.changed_in = self._confirmed + 1 + (self._writing is not None)
        self._changed[key] = None

    def _defer(self, job: Job) -> None:
        """Acknowledge it once the journal knows all that is known now."""
        if self._changed:
            self._deferred.append(job)
        else:
            (self._writing[1] if self._writing else self.settled).append(job)


def _to_overflow(headers: Headers, queue: int) -> Move:
    return Move(Outcome.OVERFLOWED, QueueRole.PRIMARY, headers, overflow=queue)
