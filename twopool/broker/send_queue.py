"""The rules of publishing, for the async sender and the blocking one. Nothing here waits."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from yarl import URL

from twopool.broker.backoff import log
from twopool.broker.confirms import Callbacks, Channel, Confirms, Outcome, Outgoing
from twopool.errors import (
    AccessRefused,
    BrokerError,
    OutcomeUnknown,
    Rejected,
    Unavailable,
    Unroutable,
)
from twopool.log_limit import LogLimit
from twopool.wire import frames
from twopool.wire.frames import Closed

PAUSE = 0.2  # before a nacked message is sent again, or a lost connection replaced
TICK = 0.1
FOUND_FOR = 60

_SILENT = "the broker did not answer"
_NACKED = "the queue is full or has no leader"
_CHECK_THE_ROUTE = "check the route's name, and run `twopool declare`"


class Nacked(Unavailable):
    """A queue would not take a message, and the caller has asked to hear of that at once."""


class SendQueue:
    """Messages on their way to a confirm: what to write next, to send again and to give up.

    Its owner opens channels, calls `flush` after `changed`, and calls `tick` every `TICK` seconds.
    Any thread may `add`, while one at a time does the rest.
    """

    def __init__(
        self,
        timeout: float | None,
        changed: Callable[[], None],
        later: Callable[[float, Callable[[], None]], object],
        *,
        resend_nacked: bool = True,
    ) -> None:
        self.confirms: Confirms | None = None
        self.pending: deque[Outgoing] = deque()  # all that has a deadline, oldest first
        self.trouble = _SILENT
        self.url: URL | None = None  # of the node that was used last
        self.reopen_at = -math.inf
        self._patience = math.inf if timeout is None else 1 + timeout / TICK  # in ticks
        self._changed = changed
        self._later = later
        self._resend_nacked = resend_nacked
        self._waiting: deque[Outgoing] = deque()
        self._ticks = 0.0
        self._blocked: str | None = None
        self._nacks = LogLimit(log)

    def add(
        self,
        exchange: str,
        key: str,
        properties: bytes,
        body: bytes,
        future: Outcome,
        written_on: Confirms | None = None,
    ) -> None:
        """One that was just `written_on` an idle channel only waits for its answer."""
        deadline = self._ticks + self._patience
        message = Outgoing(frames.address(exchange, key), properties, body, future, deadline)
        if deadline < math.inf:
            self.pending.append(message)
        if written_on is None:
            self._waiting.append(message)
        else:
            written_on.frame(deque([message]))

    def has_waiting(self) -> bool:
        """Whether a message is yet to be written. It forgets those that are done."""
        for messages in (self.pending, self._waiting):
            while messages and messages[0].future.done():
                messages.popleft()
        return bool(self._waiting)

    def flush(self) -> None:
        """Write all that the channel has room for, at once."""
        if (confirms := self.confirms) is not None:
            if confirms.blocked != self._blocked:
                self._report_block(confirms.blocked)
            if data := confirms.frame(self._waiting):
                confirms.channel.transport.write(data)

    def tick(self) -> None:
        """Deadlines count ticks, so time in which the caller holds things up fails nothing."""
        self._ticks += 1
        while self.pending and self.pending[0].deadline <= self._ticks:
            self._give_up(self.pending.popleft())

    def opened(self, channel: Channel) -> None:
        self.trouble, self.url = _SILENT, channel.url
        on = Callbacks(_oversized, self._returned, self._nacked, self._closed, self._changed)
        self.confirms = Confirms(channel, on)

    def could_not_open(self, fault: BrokerError) -> bool:
        """Whether it is worth trying again for the messages that wait."""
        self.trouble = str(fault)
        if not isinstance(fault, AccessRefused):
            return True
        for message in list(self._waiting):
            self._give_up(message, AccessRefused)
        return False

    def lost(self, closed: Closed, *, pause: bool) -> None:
        """The pause keeps a message that kills connections from doing so in a tight loop."""
        self.trouble = closed.text
        if pause:
            self.reopen_at = time.monotonic() + PAUSE

    def _report_block(self, reason: str | None) -> None:
        self._blocked = reason
        if reason is not None:
            self.trouble = f"the broker blocks publishing: {reason}"
            log.warning("%s", self.trouble)
        else:
            self.trouble = _SILENT
            log.info("the broker takes messages again")

    def _returned(self, message: Outgoing) -> None:
        exchange, key = frames.read_address(message.address)
        text = f"exchange {exchange!r} has no queue for {key!r}"
        _fail(message, Unroutable(f"{text}: {_CHECK_THE_ROUTE}"))

    def _nacked(self, confirms: Confirms, message: Outgoing) -> None:
        message.writes -= 1
        message.nacked = True
        if not confirms.has_nacked:
            confirms.has_nacked = True
            self._later(1, partial(self._replace, confirms))
        if not self._resend_nacked:
            _fail(message, Nacked(_NACKED))
            return
        self._later(PAUSE, partial(self._send_again, message))
        self._nacks.warning(f"the broker does not take a message, which is sent again: {_NACKED}")

    def _send_again(self, message: Outgoing) -> None:
        self._waiting.append(message)
        self._changed()

    def _replace(self, confirms: Confirms) -> None:
        """On RabbitMQ 3, a channel that first meets a queue without its leader nacks for ever."""
        if self.confirms is confirms:
            self.confirms = None
            self._changed()
            confirms.retire()

    def _closed(self, confirms: Confirms, closed: Closed, unconfirmed: list[Outgoing]) -> None:
        if self.confirms is confirms:
            self.confirms = None
        refused = confirms.channel.transport.closed is None
        one_missing_exchange = closed.code == 404 and len({m.address for m in unconfirmed}) == 1
        if refused and (len(unconfirmed) == 1 or one_missing_exchange):
            for message in unconfirmed:
                _fail(message, _refusal(closed))
            return
        if not refused:
            self.lost(closed, pause=bool(unconfirmed))
        for message in unconfirmed:
            message.alone = refused  # the broker does not say which one it refused
        self._waiting.extendleft(reversed(unconfirmed))

    def _give_up(self, message: Outgoing, unsent: type[Unavailable] = Unavailable) -> None:
        if not message.future.done():
            why = _NACKED if message.nacked else self.trouble
            unknown = OutcomeUnknown(f"sent, but not confirmed: {why}")
            _fail(message, unknown if message.writes else unsent(why))


class KnownQueues:
    """The queues that were found lately, so that few scheduled messages cost a look."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def __contains__(self, queue: str) -> bool:
        return self._until.get(queue, -math.inf) > time.monotonic()

    @staticmethod
    def may_exist(refusal: Rejected) -> bool:
        """From RabbitMQ 4.2.6, a user who may only publish is not told whether a queue exists."""
        if refusal.code not in (403, 404):
            raise refusal
        return refusal.code == 403

    def note(self, queue: str, found: bool) -> None:
        if not found:
            raise Unroutable(f"there is no queue {queue}: {_CHECK_THE_ROUTE}")
        self._until[queue] = time.monotonic() + FOUND_FOR


def _oversized(message: Outgoing, room: int) -> None:
    _fail(message, Rejected(f"the headers are over the broker's limit of {room} bytes"))


def _refusal(closed: Closed) -> BrokerError:
    if closed.code == 404:
        missing = closed.text.removeprefix("NOT_FOUND - ")
        return Unroutable(f"{missing}: check the namespace, and run `twopool declare`")
    return Rejected(closed.text, closed.code)


def _fail(message: Outgoing, error: BrokerError) -> None:
    if not message.future.done():
        message.future.set_exception(error)
