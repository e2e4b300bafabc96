"""Which delivery tags of a channel are open, and the fewest frames that settle the finished."""

from twopool.wire import frames


class Acks:
    def __init__(self, channel: int) -> None:
        self.open: set[int] = set()
        self._channel = channel
        self._oldest = 1  # no open tag is below this
        self.newest = 0

    def delivered(self, newest: int) -> None:
        """A channel numbers its deliveries 1, 2, 3 and so on."""
        self.open.update(range(self.newest + 1, newest + 1))
        self.newest = newest

    def ack(self, tags: list[int]) -> list[bytes]:
        """`multiple` covers every tag up to its own, so it stops below the oldest open one."""
        oldest, after = self._oldest, self._oldest + len(tags)
        if tags and tags == list(range(oldest, after)) and self.open.issuperset(tags):  # as a rule
            self.open.difference_update(tags)
            self._oldest = after
            return [frames.ack(self._channel, after - 1, multiple=True)]

        done = self.open.intersection(tags)  # a tag settled twice would close the channel
        self.open -= done
        candidates = range(self._oldest, self.newest + 1) if self.open else ()
        self._oldest = oldest = next(filter(self.open.__contains__, candidates), self.newest + 1)

        if done and (last := max(done)) < oldest:
            return [frames.ack(self._channel, last, multiple=True)]
        ahead = sorted([tag for tag in done if tag > oldest])
        behind = done.difference(ahead)
        together = [frames.ack(self._channel, max(behind), multiple=True)] if behind else []
        return together + [frames.ack(self._channel, tag) for tag in ahead]

    def nack(self, tag: int, *, requeue: bool) -> bytes:
        if tag not in self.open:
            return b""
        self.open.remove(tag)
        return frames.nack(self._channel, tag, requeue=requeue)
