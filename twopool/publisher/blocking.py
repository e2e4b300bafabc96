"""Blocking calls: the code of the async ones, on a sender that blocks where they would wait."""

import os
import socket
from collections.abc import Callable, Coroutine
from typing import TypeVar

from twopool.broker.blocking_sender import BlockingSender, open_calls
from twopool.errors import Unavailable

T = TypeVar("T")

MOST_NESTED = 3


def finish(work: Coroutine[None, None, T]) -> T:
    """Run a coroutine that never yields."""
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call tried to wait for an event loop")


class BlockingSenders:
    """A publisher's blocking connection, which a fork or gevent's `patch_all` makes it replace."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, type, int], BlockingSender] = {}

    def get(self, make: Callable[[], BlockingSender]) -> BlockingSender:
        # A signal handler cannot wait for the call that it interrupted, so it has its own.
        key = (os.getpid(), socket.socket, outer := open_calls.get())
        if (sender := self._open.get(key)) is None:
            if outer >= MOST_NESTED:
                raise Unavailable(
                    "a signal handler or a log handler keeps publishing within itself"
                )
            made = make()
            if (sender := self._open.setdefault(key, made)) is not made:
                made.close()  # another thread was faster
        return sender

    def close(self) -> None:
        while self._open:
            (pid, *_), sender = self._open.popitem()
            sender.close(inherited=pid != os.getpid())
