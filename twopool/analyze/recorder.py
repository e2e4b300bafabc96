"""From deliveries to a trace, with keys read as a worker reads them."""

import os
import random
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from twopool.analyze.trace import MOST_MESSAGES, NO_KEY, Heading, Trace
from twopool.celery_format.calls import read_call
from twopool.config import Route
from twopool.envelope import Envelope, is_plain
from twopool.errors import InvalidBody
from twopool.message import Message, raw_properties
from twopool.operate.messages.message import readable
from twopool.policy.keys import key_reader, source_reader
from twopool.policy.labels import label_reader
from twopool.wire.frames import Delivery

SAMPLES = 2000  # a key that has one message in 200 is all but certain to be among them
LONGEST_LABEL = 60


class Recorder:
    """As in a worker, messages of two groups, or calls of two tasks, are never duplicates."""

    def __init__(self, heading: Heading, route: Route | None = None) -> None:
        self._route = route
        self._read_group = label_reader(route.group.key) if route and route.group else None
        self._trace = Trace(heading)
        self._read_key = key_reader(heading.key_kind, heading.by)
        self._parts = list(map(source_reader, heading.key))
        self._salt = os.urandom(16)  # never saved, so that no one can test a guess at a key
        self._samples: dict[int, tuple[int, str]] = {}

    def __len__(self) -> int:
        return len(self._trace)

    def add(self, deliveries: list[Delivery], seconds: float) -> None:
        time, trace = int(seconds * 1e6), self._trace
        for delivery in deliveries[: MOST_MESSAGES - len(trace)]:
            message: Message[Any]
            message = Message(delivery, None if is_plain(delivery) else Envelope.open(delivery))
            key = NO_KEY
            if (digest := self._read_key(message)) is not None:
                if scope := self._scope(message):
                    digest += repr(scope).encode()
                key = int.from_bytes(blake2b(digest, key=self._salt, digest_size=8).digest())
                self._sample(key, message)
            trace.add(time, key, len(message.body))

    def finish(self, seconds: float, missed: bool) -> Trace:
        trace = self._trace
        trace.heading.seconds, trace.heading.missed = seconds, missed
        trace.heading.messages = len(trace)
        trace.labels = dict(self._samples.values())
        return trace

    def _scope(self, message: Message[Any]) -> list[str]:
        """Its group and its task, where it has them."""
        names = [self._read_group(message)] if self._read_group else []
        route = self._route
        if route.format == "celery" if route else b"task" in raw_properties(message):
            with suppress(InvalidBody):
                names.append(read_call(message).name)
        return [name for name in names if name is not None]

    def _sample(self, key: int, message: Message[Any]) -> None:
        """A reservoir: every message has the same chance that its key is named."""
        seen = len(self._trace)
        place = seen if seen < SAMPLES else int(random.random() * seen)
        if place < SAMPLES:
            self._samples[place] = (key, self._label(message))

    def _label(self, message: Message[Any]) -> str:
        if message.key is not None and not self._trace.heading.by:
            values: list[object] = [message.key]
        else:
            values = [part(message) for part in self._parts]
        label = " ".join(str(readable(value)) for value in (*self._scope(message), *values))
        return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 3] + "..."
