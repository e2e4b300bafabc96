"""Publishing JSON Lines as they come in, with an exact account of how far it got."""

import asyncio
import codecs
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import Any

from twopool.bodies.decode import decode_json
from twopool.broker.port import Sealed, Sender
from twopool.broker.rabbit import Rabbit
from twopool.clock import Clock
from twopool.config import Settings
from twopool.errors import ConfigError, InvalidBody, OutcomeUnknown, TwopoolError
from twopool.headers import QueueRole
from twopool.operate.parked import export_line
from twopool.policy.volume import Volume
from twopool.publisher import Options, background
from twopool.publisher.bulk import send_all
from twopool.publisher.draft import Draft
from twopool.topology.names import Names

JSON = "application/json"
CONFIRM_SECONDS = 10
LARGEST_BODY = 128 << 20  # no RabbitMQ takes more by default
LONGEST_LINE = LARGEST_BODY * 3 // 2  # room for such a body in base64
_READ_BYTES = 1 << 18

Line = tuple[int, bytes]  # its number, and its bytes


@dataclass
class Account:
    """Lines before `stopped_at` are published. Of those from there on, only `in_doubt` may be."""

    published: int = 0
    stopped_at: int | None = None
    in_doubt: tuple[int, int] | None = None  # the first and the last such line
    error: str | None = None


class LinePublisher:
    """It reads in the caller's thread and sends in another, so a slow pipe holds nothing back."""

    def __init__(
        self, settings: Settings, names: Names, route: str, options: Options, *, verbatim: bool
    ) -> None:
        self._broker = Rabbit(settings.urls)
        self._names = names
        self._route = route
        self._volume = Volume()
        self._options = options
        self._verbatim = verbatim
        self._account = Account()
        self._sending = asyncio.Lock()
        self._next_line = 1  # the first that was not handed to the sender
        self._flight: list[int] = []  # the lines of this batch that were
        self._is_scheduled = self._draft(options).is_scheduled  # and bad options are refused now

    def publish(self, stream: BufferedReader) -> Account:
        sender = background.run(self._sender())
        try:
            for lines in numbered_lines(stream):
                background.run(self._send(sender, lines))
        except TwopoolError as error:
            self._stop(error)
        except KeyboardInterrupt:
            background.run(self._send(sender, []))  # it waits for the lines in hand
            self._stop(OutcomeUnknown("interrupted"))
        background.run(sender.close())
        return self._account

    async def _sender(self) -> Sender:
        return self._broker.sender("publish", CONFIRM_SECONDS)

    async def _send(self, sender: Sender, lines: list[Line]) -> None:
        async with self._sending:
            if not lines:
                return
            if self._is_scheduled:
                await sender.require(self._names.queue(self._route, QueueRole.SECONDARY))
            self._account.published += await send_all(sender, self._messages(lines))
            self._flight = []

    def _messages(self, lines: list[Line]) -> Iterator[Sealed]:
        # New drafts, so that a delay counts from when its line came in.
        fresh = self._draft(self._options | {"content_type": self._options["content_type"] or JSON})
        failed = self._draft(self._options | {"pool": self._options["pool"] or "secondary"})
        for number, line in lines:
            self._next_line = number
            if line.strip():
                try:
                    message = self._message(line, fresh, failed)
                except InvalidBody as error:
                    raise ConfigError(str(error)) from None
                self._flight.append(number)
                yield message
            self._next_line = number + 1

    def _message(self, line: bytes, fresh: Draft, failed: Draft) -> Sealed:
        value = read_json(line, "write one whole JSON value on each line, as `jq -c` does")
        if export_line.is_marked(value) and not self._verbatim:
            return failed.again(export_line.read(value))
        return fresh.message(line)[1]

    def _draft(self, options: Options) -> Draft:
        return Draft(self._names, self._route, options, Clock(), self._volume)

    def _stop(self, error: TwopoolError) -> None:
        account, unconfirmed = self._account, self._flight[error.published :]
        account.published += error.published
        account.stopped_at = unconfirmed[0] if unconfirmed else self._next_line
        account.error = str(error)
        doubtful = unconfirmed if isinstance(error, OutcomeUnknown) else unconfirmed[1:]
        account.in_doubt = (doubtful[0], doubtful[-1]) if doubtful else None


def read_json(text: bytes, advice: str) -> Any:
    """As a worker will read it."""
    try:
        text.decode()
        return decode_json(text)
    except UnicodeDecodeError:
        raise InvalidBody("the text is not UTF-8; save it with that encoding") from None
    except InvalidBody as error:
        raise InvalidBody(f"{str(error).replace('line 1 ', '')}; {advice}") from None


def numbered_lines(stream: BufferedReader) -> Iterator[list[Line]]:
    """The whole lines that each read brings."""
    numbers, rest, is_first = itertools.count(1), bytearray(), True
    while chunk := stream.read1(_READ_BYTES) or b"\n" * bool(rest):
        rest += chunk
        if b"\n" in chunk:
            *whole, rest = rest.split(b"\n")
            lines = [(next(numbers), _trimmed(line)) for line in whole]
            # The first message goes alone: if it cannot be published, no other is in doubt.
            while is_first and lines:
                is_first = not lines[0][1].strip()
                yield [lines.pop(0)]
            yield lines
        if len(rest) > LONGEST_LINE:
            raise ConfigError(f"it is longer than the limit of {LONGEST_LINE >> 20} MiB")


def _trimmed(line: bytearray) -> bytes:
    return bytes(line).removeprefix(codecs.BOM_UTF8).removesuffix(b"\r")
