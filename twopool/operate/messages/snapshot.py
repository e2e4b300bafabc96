"""A copy of what one look found, so that paging and searching do not go back to the broker."""

import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Self

from twopool.operate.messages.message import Facts, StoredMessage
from twopool.operate.messages.selection import Selection
from twopool.operate.messages.summary import Summary, Tally
from twopool.wire.frames import Delivery

MOST_MESSAGES = 1_000_000
MOST_BYTES = 2 << 30


@dataclass(frozen=True)
class Page:
    total: int  # how many the selection chooses, on all pages
    messages: list[StoredMessage]


class Snapshot:
    """Facts are in memory and the rest is in a temporary file, which `close` removes.

    Its methods block. A selection that reads content goes through the file, once.
    """

    def __init__(self, reopen: Callable[[str, Delivery], StoredMessage], taken_ms: int) -> None:
        self.taken_ms = taken_ms
        self.left_out = 0  # messages past the limits
        self._reopen = reopen
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._facts: list[Facts] = []
        self._ends = array("q", [0])  # of each message's address, properties and body
        self._chosen = lru_cache(maxsize=8)(self._choose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def add(self, messages: list[StoredMessage]) -> None:
        ends = self._ends
        for message in messages:
            if len(self._facts) >= MOST_MESSAGES or ends[-1] >= MOST_BYTES:
                self.left_out += 1
                continue
            self._facts.append(message.facts)
            delivery = message.delivery
            for part in (delivery.address, delivery.properties, delivery.body):
                ends.append(ends[-1] + self._file.write(part))
        self._file.flush()

    def summary(self, selection: Selection, by: Sequence[str]) -> Summary:
        tally = Tally(by)
        for index in self._chosen(selection):
            tally.add(self._facts[index], self._message(index) if tally.reads_content else None)
        return tally.summary(selection)

    def page(self, selection: Selection, start: int = 0, size: int = 50) -> Page:
        """Parked messages come oldest first, and waiting ones soonest first."""
        chosen = self._chosen(selection)
        return Page(len(chosen), list(map(self._message, chosen[start : start + size])))

    def __iter__(self) -> Iterator[StoredMessage]:
        return map(self._message, self._chosen(Selection()))

    def _choose(self, selection: Selection) -> Sequence[int]:
        every = self._facts
        chosen = [index for index, facts in enumerate(every) if selection.takes_facts(facts)]
        chosen.sort(key=lambda index: every[index].due or every[index].since or 0)
        found = iter(chosen)
        if selection.reads_content:
            found = (index for index in chosen if selection.takes_content(self._message(index)))
        return array("l", islice(found, selection.limit))

    def _message(self, index: int) -> StoredMessage:
        start, *ends = self._ends[3 * index : 3 * index + 4]
        raw = os.pread(self._file.fileno(), ends[2] - start, start)
        first, second = ends[0] - start, ends[1] - start
        delivery = Delivery(0, False, raw[:first], raw[first:second], raw[second:])
        return self._reopen(self._facts[index].route, delivery)
