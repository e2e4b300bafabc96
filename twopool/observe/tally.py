"""Keeping a flood of like events out of the log: the first are told, and the rest counted."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping

log = logging.getLogger("twopool.worker")

PERIOD = 60
MOST_KINDS = 20


class Tally:
    def __init__(self, subject: str, extra: Mapping[str, object], shown: int = 1) -> None:
        self._subject = subject
        self._extra = extra
        self._shown = shown
        self._seen: Counter[str] = Counter()
        self._untold: Counter[str] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    def is_news(self, kind: str) -> bool:
        """Count an event, and say whether to log it in full."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PERIOD, self.flush)
        if kind not in self._seen and len(self._seen) >= MOST_KINDS:
            self._untold["other kinds"] += 1
            return False
        self._seen[kind] += 1
        if self._seen[kind] > self._shown:
            self._untold[kind] += 1
        return self._seen[kind] <= self._shown

    def flush(self) -> None:
        """Log the counts. A kind that has stopped repeating is news again."""
        for kind, count in self._untold.items():
            extra = {**self._extra, "count": count}
            log.warning("%s %d more times: %s", self._subject, count, kind, extra=extra)
        self._seen = Counter({kind: n for kind, n in self._seen.items() if kind in self._untold})
        self._untold.clear()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def kind_of(error: BaseException) -> str:
    """Its type and where it was raised. Its text may differ with each message."""
    name, last = type(error).__qualname__, error.__traceback__
    if last is None:
        return name
    while last.tb_next is not None:
        last = last.tb_next
    return f"{name} at {last.tb_frame.f_code.co_filename}:{last.tb_lineno}"
