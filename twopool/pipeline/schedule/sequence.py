"""What an ordered route knows of one key, and the part of that which its journal records."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twopool.pipeline.job import Job


class Retry(NamedTuple):
    """The copy in the ladder that a key waits for."""

    position: str
    due_ms: int


@dataclass(eq=False, slots=True)
class Segment:
    """Numbered followers of one key, in one overflow queue. They may lie there in any order."""

    id: str
    key: "Sequence"
    queue: int
    next: int = 0  # the first that has not run
    end: int = 0  # all before this are confirmed
    reserved: int = 0  # all before this are sent
    loaded: dict[int, Job] = field(default_factory=dict)  # delivered, by number
    lowest_passed: float = math.inf  # of those that were moved to the back while it was needed


@dataclass(eq=False, slots=True)
class Storing:
    """Followers whose copies are on their way to an overflow queue."""

    segment: Segment
    end: int
    originals: list[Job]
    unconfirmed: int


class Sequence:
    """One key. Its messages run in this order: `current`, its retry, `segments`, and `waiting`."""

    current: Job | None = None  # it is in a pool
    current_segment: Segment | None = None  # if that has a copy of it
    retry: Retry | None = None
    next_retry: Retry | None = None  # until its copy is confirmed
    arrived_retry: Job | None = None
    segments: tuple[Segment, ...] = ()
    storing: tuple[Storing, ...] = ()
    changed_in = 0  # the number of the record that has its last change
    held_until = 0  # the number of a record that must be confirmed before it goes on
    since_ms = 0  # when its present wait for retries began

    def __init__(self, name: str, group: str | None) -> None:
        self.name = name
        self.group = group
        self.waiting: deque[Job] = deque()  # unacknowledged in the queues that they came from

    @property
    def stored(self) -> int:
        return sum(segment.reserved - segment.next for segment in self.segments)

    @property
    def is_unstored(self) -> bool:
        """Whether `current` has only its place in the primary queue to keep it first."""
        return self.current is not None and not (self.current_segment or self.retry)

    def record(self) -> Any:
        """None for a key that needs no record. It is a stored format."""
        segments = [[s.id, s.queue, s.next, s.end] for s in self.segments if s.next < s.end]
        return [self.group, self.since_ms, self.retry, segments] if segments or self.retry else None

    @classmethod
    def from_record(cls, name: str, record: Any) -> "Sequence":
        group, since_ms, retry, segments = record
        key = cls(name, group)
        key.since_ms, key.retry = since_ms, retry and Retry(*retry)
        key.segments = tuple(
            Segment(id, key, queue, next, end, reserved=end) for id, queue, next, end in segments
        )
        return key
