"""Which delivery tags of a channel are open, and the fewest frames that settle the finished."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain

from twopool.wire import frames


class Acks:
    """A collection of the open tags. Those that are settled in order are never listed."""

    def __init__(self, channel: int) -> None:
        self.newest = 0  # a channel numbers its deliveries 1, 2, 3 and so on
        self._channel = channel
        self._next = 1  # it is open, and so are all later ones
        self._skipped: dict[int, None] = {}  # the open ones before that, oldest first

    def __len__(self) -> int:
        return len(self._skipped) + self.newest + 1 - self._next

    def __iter__(self) -> Iterator[int]:
        return chain(self._skipped, range(self._next, self.newest + 1))

    @property
    def oldest(self) -> int:
        """With none open, it is the next that will come."""
        return next(iter(self._skipped), self._next)

    def ack(self, tags: list[int]) -> list[bytes]:
        """`multiple` covers every tag up to its own, so it stops below the oldest open one."""
        done = self._settle(tags)
        count = bisect_left(done, self.oldest)
        together = [frames.ack(self._channel, done[count - 1], multiple=True)] if count else []
        return together + [frames.ack(self._channel, tag) for tag in done[count:]]

    def nack(self, tag: int, *, requeue: bool) -> bytes:
        return frames.nack(self._channel, tag, requeue=requeue) if self._settle([tag]) else b""

    def _settle(self, tags: list[int]) -> list[int]:
        """Those that were open, in order. A tag settled twice would close the channel."""
        after = min(max(tags, default=0), self.newest) + 1
        reached = range(self._next, after)
        self._next = max(self._next, after)
        if len(tags) == len(reached) and tags == list(reached):
            return tags
        self._skipped.update(dict.fromkeys(reached))
        done = sorted(self._skipped.keys() & tags)
        for tag in done:
            del self._skipped[tag]
        return done
