"""The future of a blocking sender's message."""

import threading
from collections.abc import Callable, Generator
from contextlib import suppress

from msgspec import Struct


class BlockingFuture(Struct, eq=False):
    """Awaiting it blocks, and never yields. So async code can run on it with no event loop."""

    _wait: Callable[["BlockingFuture"], None]
    is_done: bool = False
    sleeper: "threading.Lock | None" = None  # released to wake its caller
    _error: BaseException | None = None

    def __await__(self) -> Generator[None, None, None]:
        self.result()
        yield from ()

    def result(self) -> None:
        if not self.is_done:
            self._wait(self)
        if self._error is not None:
            error, self._error = self._error, None  # its traceback would hold this in a cycle
            raise error

    def done(self) -> bool:
        return self.is_done

    def exception(self) -> BaseException | None:
        return self._error

    def cancel(self) -> bool:
        was_done, self.is_done = self.is_done, True
        return not was_done

    def cancelled(self) -> bool:
        return False

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def set_result(self, result: None) -> None:
        self.is_done = True
        if self.sleeper is not None:
            self.wake()

    def wake(self) -> None:
        if sleeper := self.sleeper:
            with suppress(RuntimeError):  # it is awake
                sleeper.release()
