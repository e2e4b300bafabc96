"""Keeping a flood of like events out of the log: the first are told, and the rest counted."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

PERIOD = 60
MOST_KINDS = 20


class LogLimit:
    """Lets through the first `shown` events of each kind, until that kind rests for a minute.

    With a `subject`, the others are logged as a count each minute. Without one, a kind that goes
    on is let through again each minute.
    """

    def __init__(
        self,
        log: logging.Logger,
        subject: str | None = None,
        extra: Mapping[str, object] | None = None,
        shown: int = 1,
        most_kinds: int = MOST_KINDS,
    ) -> None:
        self._log = log
        self._subject = subject
        self._extra = extra or {}
        self._shown = shown
        self._most_kinds = most_kinds
        self._seen: Counter[str] = Counter()
        self._untold: Counter[str] = Counter()
        self._period_ends: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def warning(self, text: str) -> None:
        if self.is_news(text):
            self._log.warning("%s", text, extra=self._extra)

    def is_news(self, kind: str) -> bool:
        """Count an event, and say whether to log it in full."""
        self._keep_time()
        if kind not in self._seen and len(self._seen) >= self._most_kinds:
            self._untold["other kinds"] += 1
            return False
        if self._seen[kind] < self._shown:
            self._seen[kind] += 1
            return True
        self._untold[kind] += 1
        return False

    def flush(self) -> None:
        """Log the counts. A kind is news again unless it is still being counted."""
        untold = self._untold if self._subject else Counter[str]()
        for kind, count in untold.items():
            extra = {**self._extra, "count": count}
            self._log.warning("%s %d more times: %s", self._subject, count, kind, extra=extra)
        self._seen = Counter({kind: n for kind, n in self._seen.items() if kind in untold})
        self._untold.clear()
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._period_ends = None

    def _keep_time(self) -> None:
        now = time.monotonic()
        if self._period_ends is not None and now > self._period_ends:
            self.flush()
        if self._period_ends is None:
            self._period_ends = now + PERIOD
            if self._subject is None:
                return
            with suppress(RuntimeError):  # blocking code has no loop, and waits for its next event
                self._timer = asyncio.get_running_loop().call_later(PERIOD, self.flush)


def kind_of(error: BaseException) -> str:
    """Its type and where it was raised. Its text may differ with each message."""
    name, last = type(error).__qualname__, error.__traceback__
    if last is None:
        return name
    while last.tb_next is not None:
        last = last.tb_next
    return f"{name} at {last.tb_frame.f_code.co_filename}:{last.tb_lineno}"


def enable_loggers() -> None:
    """By default, `logging.config` turns off every logger that exists, and so twopool's."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "twopool" and isinstance(logger, logging.Logger):
            logger.disabled = False
