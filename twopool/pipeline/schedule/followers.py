"""When an ordered route's followers leave the worker, and for which overflow queue."""

from twopool.pipeline.schedule.order import MOST_RECORDED, Sequencer
from twopool.pipeline.schedule.sequence import Sequence
from twopool.topology.names import OVERFLOW_QUEUES

CROWDED = 500  # followers in the worker, at which they could soon fill its prefetch
FEW = 32  # followers of one key
# For how long followers stay in a crowded worker: many of one key, or a few beside free slots.
MANY_STAY, FEW_STAY = 0.05, 0.25
BLOCKED_STAY = 2.0  # and in any worker, behind a retry
_MOST_GROUPS = 1000


class Placement:
    """Reading past followers costs a copy of each, so a key with many gets a queue of its own.

    Queue 0 is for keys with few. A noisy group's keys share one of the others.
    """

    def __init__(self, sequencer: Sequencer, hold_limit: float) -> None:
        self._sequencer = sequencer
        self._longest_stay = hold_limit / 2
        self._group_queues: dict[str | None, int] = {}

    @property
    def has_room(self) -> bool:
        """For keys that wait by choice. The rest of the journal is kept for those that fail."""
        return len(self._sequencer.recorded) < MOST_RECORDED / 2

    def review(self, now: float, is_crowded: bool, has_free_slots: bool) -> None:
        is_crowded |= self._sequencer.waiting >= CROWDED
        for key in list(self._sequencer.followed):
            waited = now - key.waiting[0].arrived
            is_due = waited > self._stay(key, is_crowded, has_free_slots)
            if is_due and (
                self.has_room or key.retry or key.segments or waited > self._longest_stay
            ):
                self._sequencer.store(key, self.queue_for(key))

    def queue_for(self, key: Sequence) -> int:
        if key.segments and key.segments[-1].queue:
            return key.segments[-1].queue
        return self._emptiest() if key.stored + len(key.waiting) > FEW else 0

    def queue_for_group(self, group: str | None) -> int:
        if group not in self._group_queues:
            if len(self._group_queues) >= _MOST_GROUPS:
                self._group_queues.clear()
            self._group_queues[group] = self._emptiest()
        return self._group_queues[group]

    def _stay(self, key: Sequence, is_crowded: bool, has_free_slots: bool) -> float:
        if key.retry is not None:
            return -1 if is_crowded else min(BLOCKED_STAY, self._longest_stay)
        if is_crowded and len(key.waiting) + key.stored > FEW:
            return -1 if key.stored > CROWDED else MANY_STAY
        return FEW_STAY if is_crowded and has_free_slots else self._longest_stay

    def _emptiest(self) -> int:
        return min(range(1, OVERFLOW_QUEUES), key=self._sequencer.stored.__getitem__)
